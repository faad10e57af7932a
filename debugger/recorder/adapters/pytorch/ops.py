"""What the adapter needs to know of each PyTorch op, read once from its schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from eagerdbg.recorder.adapters.pytorch.keys import runner_for
from eagerdbg.recorder.adapters.pytorch.members import tensors_in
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
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass(slots=True, eq=False)
class Op:
    func: Any  # Held so that its id stays its own.
    name: str
    run: Any
    effect: Effect = Effect.COMPUTES
    reads: bool = True  # False when it looks only at the shapes of its operands.
    parameters: tuple[str, ...] = ()
    writes: tuple[int, ...] = ()  # Positions among the parameters.
    only_returns: bool = True  # It leaves its arguments as they are.
    updates_first: bool = False  # It reads and writes its first argument, and no other, as most in-place ops do.
    destinations: frozenset[str] = frozenset()  # Parameters that are written and not read.
    training_flag: int | None = None  # If set, it writes only when this argument is true.
    resizes: bool = False
    ignored: bool = False
    only_tensors: tuple[int, ...] = ()  # Positions at which Python cannot pass a number for a tensor.

    def refuses_numbers_in(self, args: Sequence[Any]) -> bool:
        """PyTorch holds the 2 of `x * 2` in a tensor, and hands a mode the bare number for it.

        Only arithmetic takes that back, but TorchScript also prints, compares and saves such constants.
        """
        return any(type(argument) in _NUMBER_DTYPES for i, argument in enumerate(args) if i in self.only_tensors)

    def with_numbers_wrapped(self, args: Sequence[Any]) -> list[Any]:
        return [_wrapped(argument) if i in self.only_tensors else argument for i, argument in enumerate(args)]

    def results(self, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The tensors that it made, and those that it wrote."""
        if not self.writes or (self.training_flag is not None and not args[self.training_flag]):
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
    op.ignored = func.namespace in _BOOKKEEPING or short.startswith("sym_") or short == "record_stream"
    op.resizes = short in _RESIZES or bool(op.destinations)
    if not torch._C._should_allow_numbers_as_tensors(short):
        op.only_tensors = tuple(i for i, each in enumerate(parameters) if isinstance(each.type, torch.TensorType))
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
    elif short == "set_":
        op.effect, op.writes = Effect.ATTACHES, ()
    elif func.is_view or short in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
        op.effect, op.writes = Effect.VIEWS, ()
    op.only_returns = not op.writes and not op.resizes
    op.updates_first = op.writes == (0,) and op.effect is Effect.COMPUTES and not (op.resizes or op.destinations)
    op.reads = op.effect in (Effect.COMPUTES, Effect.RECEIVES) and not (
        short.endswith("_like") or short.startswith(("new_", "is_"))
    )
    return op


def _wrapped(argument: Any) -> Any:
    dtype = _NUMBER_DTYPES.get(type(argument))
    return argument if dtype is None else torch.scalar_tensor(argument, dtype=dtype, device="cpu")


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
