"""Picks the tensors out of whatever the program passes around."""

from collections.abc import Mapping
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.backend import is_wrapper

PLAIN = {int, float, bool, str, complex, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
ORDINARY_TENSORS = {torch.Tensor, torch.nn.Parameter}
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor  # By `vmap` or `grad`: it has no storage.


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[Any] = []
    if type(value) in PLAIN:
        return found
    for item in value if isinstance(value, (list, tuple)) else value.values() if isinstance(value, Mapping) else ():
        found += [item] if type(item) in ORDINARY_TENSORS else tensors_in(item)
    return found


def local_tensor(tensor: Any) -> Any:
    """The ordinary tensor that holds this process's share of the elements, or None."""
    if type(tensor) not in ORDINARY_TENSORS:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or is_wrapper(tensor):
            return None
    return None if _is_transformed(tensor) else tensor


def local_tensors_in(value: Any) -> list[Any]:
    return [tensor for tensor in map(local_tensor, tensors_in(value)) if tensor is not None]


def version_of(tensor: Any) -> int:
    """It changes when the tensor is written. An inference tensor has none, and raises if asked."""
    return 0 if tensor.is_inference() else int(tensor._version)
