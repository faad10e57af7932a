"""Undoes the ways in which the mere presence of a dispatch mode changes a program. See also `keys.py`."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.guards import never_compiled, never_compiled_itself
from eagerdbg.recorder.adapters.pytorch.members import tensors_in
from eagerdbg.recorder.adapters.pytorch.opaque import make_backward_opaque, run_opaque
from eagerdbg.recorder.adapters.pytorch.presence import active_mode, mode_removed
from eagerdbg.recorder.patches import replace_attribute

Test = Callable[..., bool]
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
_TRACERS = {
    torch._C: ("_create_graph_by_tracing", "_create_function_from_trace", "_create_function_from_trace_with_dict"),
    torch._C.ScriptModule: ("_create_method_from_trace", "_create_method_from_trace_with_dict"),
}


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _is_complex(tensor: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(tensor.is_complex())


def _broadcasts_a_batch_of_one(left: Any, right: Any) -> bool:
    return bool(left.dim() == right.dim() == 3 and left.size(0) != right.size(0))  # A nested tensor has no `shape`.


# Under a mode, PyTorch takes every tensor for a subclass. For these ops it then picks code that gives other bits
# or skips a check: in the op itself, or in its derivative.
_FORWARD_DIFFERS: dict[str, Test] = {
    "linalg_svdvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_eigvals": _always,
    "matmul": _broadcasts_a_batch_of_one,
}
_BACKWARD_DIFFERS: dict[str, Test] = {
    "prod": _always,
    "prod.dim_int": _always,
    "max": _always,
    "min": _always,
    "median": _always,
    "nanmedian": _always,
    "cumprod": _is_complex,
    "masked_fill.Tensor": _always,
    "masked_fill_.Tensor": _always,
    "linalg_eig": _always,
    "_linalg_eigh": _is_complex,
}


def keep_plain_code_paths(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being overridden.
        for key in _AUTOGRAD_KEYS:
            for table, kernel in [(_FORWARD_DIFFERS, _plain_forward), (_BACKWARD_DIFFERS, _plain_backward)]:
                for name, applies in table.items():
                    original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
                    op_type = f"aten.{name}" if "." in name else f"aten.{name}.default"
                    library.impl(name, kernel(op_type, original, applies), key, with_keyset=True)


def _plain_forward(op_type: str, original: Callable[..., Any], applies: Test) -> Callable[..., Any]:
    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if applies(*args, **kwargs):
            return run_opaque(op_type, "", functools.partial(original, keys, **kwargs), args)
        return original(keys, *args, **kwargs)

    return kernel


def _plain_backward(op_type: str, original: Callable[..., Any], applies: Test) -> Callable[..., Any]:
    namespace, name, _ = op_type.split(".")

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(keys, *args, **kwargs)
        node = tensors_in(result)[0].grad_fn if torch.is_grad_enabled() and active_mode() else None
        if node is not None and applies(*args, **kwargs):
            make_backward_opaque(node, f"{namespace}.{name.strip('_')}_backward.default")
        return result

    return kernel


def stand_aside_for_tracing(undo: ExitStack) -> None:
    """`torch.jit.trace` would trace our look at each tensor, and passes sizes in a form that no mode can take."""
    for owner, names in _TRACERS.items():
        for name in names:
            replace_attribute(owner, name, _without_mode(getattr(owner, name)), undo)


def _without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @never_compiled_itself
    def call(*args: Any, **kwargs: Any) -> Any:
        with mode_removed(active_mode()):
            return function(*args, **kwargs)

    return call


def keep_subclass_constructors(undo: ExitStack) -> None:
    """`Sub([1.0])` fails if the tensor that it makes has already met Python as a plain one, in the mode."""

    def wrap(kind: Any) -> None:
        if kind.__module__.partition(".")[0] != "torch":
            replace_attribute(kind, "__new__", staticmethod(_constructor_without_mode(kind)), undo)

    def on_new_subclass(kind: Any, /, **options: Any) -> None:
        super(torch.Tensor, kind).__init_subclass__(**options)
        wrap(kind)

    # Patching `Tensor.__new__` itself would break the import of Dynamo.
    replace_attribute(torch.Tensor, "__init_subclass__", classmethod(on_new_subclass), undo)
    kinds = torch.Tensor.__subclasses__()
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
        wrap(kind)


def _constructor_without_mode(kind: Any) -> Callable[..., Any]:
    own = vars(kind).get("__new__")

    @functools.wraps(kind.__new__)
    def construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original = own.__func__ if isinstance(own, staticmethod) else own or super(kind, cls).__new__
        if torch.compiler.is_compiling():
            return original(cls, *args, **kwargs)
        with mode_removed(active_mode()):
            return original(cls, *args, **kwargs)

    return construct
