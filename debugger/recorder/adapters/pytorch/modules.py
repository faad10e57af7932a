"""Names modules and their tensors. It uses no hooks, which would turn off fast paths and disturb compilation."""

import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import Role
from eagerdbg.recorder.adapters.pytorch.guards import shielded, unobserved
from eagerdbg.recorder.adapters.pytorch.members import local_tensor, local_tensors_in
from eagerdbg.recorder.tensors import Tensors

MODULE_CALL = torch.nn.Module._call_impl.__code__
_MAX_INPUTS = 64
_COMPILED = "_orig_mod"  # Where `torch.compile` keeps the model.
_WRAPPED = ([_COMPILED], ["module"])  # The children of a mere wrapper, such as DistributedDataParallel.


@dataclass(slots=True)
class _Known:
    watcher: weakref.ref[Any]
    path: str
    prefix: str  # Of the names of its tensors.
    named_in: int = -1  # The stretch of the recording in which they were last named.


class Modules:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._recorder = tensors.recorder
        self._known: dict[int, _Known] = {}
        self._parents: dict[int, tuple[weakref.ref[Any], weakref.ref[Any]]] = {}  # With a watch on the child.
        self._roots: Counter[str] = Counter()
        self._owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # By top-level name.

    def learn_parents(self, undo: ExitStack) -> None:
        """So that a part has its full path even if the whole is never called, as with `model.encode(x)`."""

        def adopt(parent: Any, name: str, child: Any) -> None:
            key = id(child)
            if child is not None and self._parent_of(child) is None:
                self._parents[key] = weakref.ref(parent), weakref.ref(child, lambda _: self._parents.pop(key, None))

        undo.callback(register_module_module_registration_hook(shielded(self._recorder, adopt)).remove)

    def _parent_of(self, module: Any) -> Any:
        parent = self._parents[id(module)][0]() if id(module) in self._parents else None
        return parent if parent is not None and any(child is module for child in parent.children()) else None

    def _outermost(self, module: Any) -> Any:
        lineage = [module]
        while (parent := self._parent_of(lineage[-1])) is not None and not any(parent is each for each in lineage):
            lineage.append(parent)
        return lineage[-1]

    def enter(self, variables: dict[str, Any], caller: Stack) -> str:
        """Return the path of the module whose call has these locals. This runs at the first op of each call."""
        module = variables["self"]
        known = self._known.get(id(module)) or self._register(module, caller)
        if not caller.module:
            trains = getattr(module, "training", False)  # A frozen TorchScript module has no such flag.
            if trains and torch.is_grad_enabled() and (module._parameters or module._modules):
                self._recorder.steps.before_training_pass(caller)
            self._recorder.steps.before_op(caller)
        if self._recorder.recording:
            if not caller.module:
                self._mark_inputs([variables["args"], variables["kwargs"]], caller)
            if known.named_in != self._recorder.first_continuous_id:
                self._name_family(module, caller)
            if module._parameters or module._buffers:
                self._name_tensors(module, known.prefix, caller)
        return known.path

    def _mark_inputs(self, arguments: Any, caller: Stack) -> None:
        for tensor in local_tensors_in(arguments)[:_MAX_INPUTS]:
            if not tensor.requires_grad:
                value = self._tensors.operand(tensor, caller, reads=False)
                self._tensors.add_digest(tensor, value)
                self._recorder.mark(value, Role.INPUT, caller)

    def _name_family(self, root: Any, stack: Stack) -> None:
        """Some modules, such as a ParameterList, hold tensors and are never called."""
        for module in root.modules():
            if known := self._known.get(id(module)):
                known.named_in = self._recorder.first_continuous_id
                self._name_tensors(module, known.prefix, stack, rename=True)

    def _register(self, called: Any, caller: Stack) -> _Known:
        """Paths are those of `named_modules`. A top-level module, whose own would be empty, goes by its class."""
        module = called if caller.module else self._outermost(called)
        label = type(module).__name__
        # One that is first met inside another's call was made on the fly, or is held in a plain list.
        root = f"{caller.module}.{label}" if caller.module else self._distinguishing_name(module)
        for full_path, child in module.named_modules():
            path = ".".join(part for part in (root, *full_path.split(".")) if part and part != _COMPILED)
            key = id(child)
            watcher = weakref.ref(child, lambda _, key=key: self._known.pop(key, None))  # type: ignore[misc]
            self._known[key] = _Known(watcher, path or label, f"{path}." if path else "")
        return self._known[id(called)]

    def _distinguishing_name(self, root: Any) -> str:
        """An actor and a critic may both have a `0.weight`: the second's becomes `Sequential#2.0.weight`."""
        label = type(_unwrapped(root)).__name__
        self._roots[label] += 1
        names = [*root._modules.keys(), *root._parameters.keys()]
        family = {id(module) for module in root.modules()}
        if any(name in self._owners and id(self._owners[name]) not in family for name in names):
            return f"{label}#{self._roots[label]}"
        self._owners.update(dict.fromkeys(names, root))
        return ""

    def _name_tensors(self, module: Any, prefix: str, stack: Stack, rename: bool = False) -> None:
        """Look at every call, since `.to()` and assignment give a name a new storage."""
        for role, members in ((Role.PARAMETER, module._parameters), (Role.BUFFER, module._buffers)):
            for name in members.keys():  # noqa: SIM118 (a scripted module's members are no dict)
                tensor = members[name]
                if tensor is not None and (tensor := local_tensor(tensor)) is not None:
                    home = self._tensors.storages.home_of(tensor)
                    if rename or home is None or home.name is None:
                        with unobserved():
                            self._tensors.name(tensor, role, self._recorder.definitions.text(prefix + name), stack)


def _unwrapped(module: Any) -> Any:
    """The model inside any wrappers."""
    return next((each for each in module.modules() if list(each._modules.keys()) not in _WRAPPED), module)
