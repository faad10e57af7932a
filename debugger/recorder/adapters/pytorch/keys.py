"""Runs an op under the dispatch keys that it would have had without a mode.

A mode's handler runs with every key above Python turned off. That is harmless for a plain kernel, and changes one
that calls other ops and relies on those keys.
"""

from collections.abc import Callable
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.bindings import binding_for

_Key = torch._C.DispatchKey
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_included, _excluded = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
_force = torch._C._ForceDispatchKeyGuard

_LAZY_BITS = [_Key.Conjugate, _Key.Negative, _Key.ZeroTensor]
_AUTOCAST = [_Key.AutocastCPU, _Key.AutocastCUDA]
# They can make complex numbers out of real ones, and conjugate them lazily on the way.
_MAY_GO_COMPLEX = ("linalg", "fft", "complex", "polar", "stft")
_FUSED_LAYERS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def _key_set(keys: list[Any]) -> Any:
    found = torch._C.DispatchKeySet(_Key.Undefined)
    for key in keys:
        found = found.add(key)
    return found


def runner_for(func: Any, complex_in_use: bool) -> Callable[..., Any]:
    """The guard costs a microsecond, so only the ops that can need it get it."""
    name, run = func.name(), binding_for(func)
    if not torch._C._dispatch_has_kernel(name) or func.namespace == "profiler":
        return run
    composite = _has_kernel(name, _Key.CompositeImplicitAutograd)
    calls_others = composite or func.namespace != "aten" or func._opname in _FUSED_LAYERS
    keys = _LAZY_BITS if complex_in_use or calls_others or any(part in name for part in _MAY_GO_COMPLEX) else []
    # Without a kernel of its own for this key, it is the inner ops that bump versions and mark views.
    if (composite or func._schema.is_mutable) and not _has_kernel(name, _Key.ADInplaceOrView):
        keys = [*keys, _Key.ADInplaceOrView]
    if not keys:
        return run
    restored = _key_set(keys)
    autocast = _key_set([key for key in _AUTOCAST if calls_others and not _has_kernel(name, key)])

    def run_with_keys(*args: Any, **kwargs: Any) -> Any:
        with _force(_included(), _excluded() - restored):
            return run(*args, **kwargs)

    def run_with_autocast_too(*args: Any, **kwargs: Any) -> Any:
        with torch._C._RestorePythonTLSSnapshot():
            enabled = autocast - _excluded()
        with _force(_included(), _excluded() - restored - enabled):
            return run(*args, **kwargs)

    return run_with_autocast_too if calls_others else run_with_keys
