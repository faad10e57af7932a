"""What the adapter needs to know of each PyTorch op, read once from its schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.backend import dtype_name
from eagerdbg.recorder.adapters.pytorch.keys import runner_for
from eagerdbg.recorder.signatures import DESTINATION, OPERAND, Labelled, by_name
from eagerdbg.recorder.tensors import Effect
from eagerdbg.vocabulary import common_name

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_BOOKKEEPING = {"profiler", "prim"}  # Namespaces whose ops touch no values.
_COLLECTIVES = {"c10d", "_c10d_functional"}
_RESIZES = {"resize_", "resize_as_", "set_"}
# They write their first argument without reading it, so it is not an operand.
_OVERWRITES = {
    "copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_",
    "normal_", "uniform_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_",
}  # fmt: skip
# In training they update the running statistics, and their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_PLAIN = {int, float, bool, str, complex, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSORS = {torch.Tensor, torch.nn.Parameter}


@dataclass(slots=True, eq=False)
class Op:
    func: Any  # Held so that its id stays its own.
    name: str
    run: Any
    effect: Effect = Effect.COMPUTES
    reads: bool = True  # False when it looks only at the shapes of its operands.
    parameters: tuple[str, ...] = ()
    writes: tuple[int, ...] = ()  # Positions among the parameters.
    writes_first: bool = False  # And nothing else, as most in-place ops do.
    destinations: frozenset[str] = frozenset()  # Parameters that are written and not read.
    training_flag: int | None = None  # If set, it writes only when this argument is true.
    resizes: bool = False
    ignored: bool = False

    def results(self, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """For an op that writes to its arguments: the tensors that it made, and those that it wrote."""
        if self.training_flag is not None and not args[self.training_flag]:
            return tensors_in(result), []
        written = tensors_in([args[i] if i < len(args) else kwargs.get(self.parameters[i]) for i in self.writes])
        if self.effect is Effect.RECEIVES:
            return written, []
        known = set(map(id, written))
        return [tensor for tensor in tensors_in(result) if id(tensor) not in known], written


class Ops:
    """The ops met so far, by the id of their overload. All threads share it."""

    def __init__(self) -> None:
        self.known: dict[int, Op] = {}
        self._complex_in_use = False

    def describe(self, func: Any) -> Op:
        return self.known.setdefault(id(func), _describe(func, self._complex_in_use))

    def expect_complex(self) -> None:
        """From the first complex tensor on, any kernel may conjugate lazily."""
        if not self._complex_in_use:
            self._complex_in_use = True
            for op in list(self.known.values()):
                op.run = _describe(op.func, True).run


def _describe(func: Any, complex_in_use: bool) -> Op:
    if not isinstance(func, torch._ops.OpOverload):
        return Op(func, f"higher_order.{func.name()}.default", func)
    short, parameters = func._opname, func._schema.arguments
    op = Op(
        func, str(func), runner_for(func, complex_in_use), parameters=tuple(parameter.name for parameter in parameters)
    )
    op.writes = tuple(i for i, each in enumerate(parameters) if each.alias_info and each.alias_info.is_write)
    op.destinations = frozenset(parameter.name for parameter in parameters if parameter.is_out)
    op.ignored = func.namespace in _BOOKKEEPING or short.startswith("sym_")
    op.resizes = short in _RESIZES or bool(op.destinations)
    if short in _OVERWRITES:
        op.destinations |= {op.parameters[0]}
    if short in _BATCH_NORMS:
        op.writes = op.parameters.index("running_mean"), op.parameters.index("running_var")
        op.training_flag = op.parameters.index("training")
    if func.namespace in _COLLECTIVES:
        _describe_collective(op, short)
    elif common_name(op.name) == "enter":
        op.effect, op.destinations = Effect.ENTERS, frozenset(op.parameters)
    elif common_name(op.name) == "empty":
        op.effect = Effect.ALLOCATES
    elif func.is_view or short in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
        op.effect, op.writes = Effect.VIEWS, ()
    op.writes_first = op.writes == (0,) and op.effect is Effect.COMPUTES and not parameters[0].kwarg_only
    op.reads = op.effect in (Effect.COMPUTES, Effect.RECEIVES) and not (
        short.endswith("_like") or short.startswith(("new_", "is_"))
    )
    return op


def _describe_collective(op: Op, name: str) -> None:
    """A collective returns before its results arrive, and the schemas of c10d do not say what it writes."""
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        op.effect = Effect.VIEWS
    elif "barrier" in name or name == "check_for_nan":
        op.effect, op.ignored = Effect.VIEWS, True
    elif "send" not in name:
        op.effect = Effect.RECEIVES
        if op.func.namespace == "c10d":
            op.writes = (0,)
            if op.parameters[0].startswith("output") or "recv" in name:
                op.destinations = frozenset(op.parameters[:1])


def split_arguments(arguments: Any, operands: list[Any], signature: list[Any]) -> None:
    """Add the tensors to `operands`, and a hashable stand-in for each argument to `signature`."""
    for argument in arguments:
        kind = type(argument)
        if kind in _TENSORS:
            operands.append(argument)
            signature.append(OPERAND)
        elif kind in _PLAIN or argument is DESTINATION:
            signature.append(argument)
        elif kind is list and argument and type(argument[0]) is int:
            signature.append(tuple(argument))
        elif isinstance(argument, (list, tuple)):
            inner: list[Any] = []
            split_arguments(argument, operands, inner)
            signature.append(tuple(inner))
        elif isinstance(argument, torch.Tensor):
            operands.append(argument)
            signature.append(OPERAND)
        else:
            signature.append(f"<{kind.__name__}>")


def without_destinations(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    named = [*zip(op.parameters, args, strict=False), *kwargs.items()]
    return [DESTINATION if name in op.destinations else argument for name, argument in named]


def name_arguments(op: Op, signature: Sequence[Any], keywords: Sequence[str]) -> dict[str, Any]:
    positional = len(signature) - len(keywords)
    names = [*(op.parameters[:positional] or map(str, range(positional))), *keywords]
    return by_name(names, map(_as_plain, signature))


def _as_plain(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_as_plain, argument))
    is_plain = argument is None or argument is OPERAND or isinstance(argument, (int, float, str, Labelled))
    return argument if is_plain else dtype_name(argument)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[Any] = []
    if type(value) in _PLAIN:
        return found
    for item in value if isinstance(value, (list, tuple)) else value.values() if isinstance(value, Mapping) else ():
        found += [item] if type(item) in _TENSORS else tensors_in(item)
    return found


def version_of(tensor: Any) -> int:
    """It changes when the tensor is written. An inference tensor has none, and raises if asked."""
    return 0 if tensor.is_inference() else int(tensor._version)
