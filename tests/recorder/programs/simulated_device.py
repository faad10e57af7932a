"""Importing this gives PyTorch a device, "sim", whose memory is the CPU's and whose ops are the CPU's kernels.

To PyTorch it is an accelerator all the same: tensors have to be copied to it and back, its backward pass runs on a
thread of autograd's own, and optimizers take all its parameters in one op. It has no streams, and cannot be undone.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE, CPU = torch.device("sim", 0), torch.device("cpu")
aten = torch.ops.aten
storage_at = torch._C._construct_storage_from_data_pointer
# These only describe memory, so the CPU's own serve any device.
DESCRIBING = [aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.view_as_real.default]
SET = aten.set_.source_Storage_storage_offset


def on_host(argument):
    """A tensor's twin shares its memory."""
    if isinstance(argument, torch.device):
        return CPU
    if not isinstance(argument, torch.Tensor) or argument.is_cpu:
        return argument
    if not argument.numel():  # The op may resize it.
        return torch.empty(argument.shape, dtype=argument.dtype, device=CPU)
    storage = argument.untyped_storage()
    memory = storage_at(storage.data_ptr(), CPU, storage.nbytes())
    twin = torch.empty(0, dtype=argument.dtype, device=CPU)
    return twin.set_(memory, argument.storage_offset(), argument.shape, argument.stride())


def on_device(result):
    if not isinstance(result, torch.Tensor):
        return result
    storage = storage_at(result.untyped_storage().data_ptr(), DEVICE, result.untyped_storage().nbytes())
    storage.owner = result.untyped_storage()
    tensor = torch._C._acc.create_empty_tensor((0,), result.dtype)
    return SET._op_dk(torch._C.DispatchKey.CPU, tensor, storage, result.storage_offset(), result.shape, result.stride())


def run_on_host(op, *args, **kwargs):
    if op in DESCRIBING or op._opname == "set_":
        return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
    if op is aten._copy_from.default:
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    twins = tree_map(on_host, (args, kwargs))
    results, originals = op(*twins[0], **twins[1]), {}
    for twin, given in zip(tree_leaves(twins), tree_leaves((args, kwargs)), strict=True):
        if isinstance(given, torch.Tensor):
            originals[id(twin)] = given if given.shape == twin.shape else given.set_(on_device(twin))
    return tree_map(lambda each: originals[id(each)] if id(each) in originals else on_device(each), results)


library = torch.library.Library("aten", "IMPL")
for name in ["aten::_copy_from", *torch._C._dispatch_get_registrations_for_dispatch_key("CPU")]:
    if name.startswith("aten::"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(op, partial(run_on_host, op), "PrivateUse1")
