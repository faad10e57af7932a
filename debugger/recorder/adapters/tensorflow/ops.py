"""What the adapter needs to know of each TensorFlow op, read once from its definition."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from eagerdbg.recorder.adapters.calls import KnownCalls
from eagerdbg.recorder.signatures import by_name
from eagerdbg.recorder.tensors import Effect
from eagerdbg.vocabulary import common_name

_BOOKKEEPING = {"VarHandleOp", "DestroyResourceOp", "VarIsInitializedOp", "VariableShape", "DisableCopyOnRead"}
_VIEWS = {"Reshape", "Squeeze", "ExpandDims", "Identity", "StopGradient", "EnsureShape"}
_WRITERS = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")
_SETTINGS = {"int", "float", "bool", "string", "list(int)", "list(float)", "type"}  # Kinds of attribute.
_MAX_TEXT = 80


@dataclass(slots=True, eq=False)
class Op:
    name: str
    definition: Any
    effect: Effect
    writes: bool  # To each of its variables.
    calls: KnownCalls = field(default_factory=KnownCalls)

    def arguments(self, signature: Sequence[Hashable], attributes: Sequence[Any]) -> dict[str, Any]:
        """Its inputs by name, then the attributes that do not follow from them."""
        given = dict(zip(attributes[::2], attributes[1::2], strict=True))
        named: dict[str, Hashable] = {}
        rest, implied = list(signature), set()
        for parameter in self.definition.input_arg:
            implied |= {parameter.number_attr, parameter.type_attr}
            if parameter.number_attr or parameter.type_list_attr:
                count = given.get(parameter.number_attr) or len(given.get(parameter.type_list_attr, rest))
                named[parameter.name], rest = tuple(rest[:count]), rest[count:]
            elif rest:
                named[parameter.name] = rest.pop(0)
        for each in self.definition.attr:
            value = given.get(each.name)
            if value is not None and each.name not in implied and each.type in _SETTINGS:
                named[each.name] = tf.as_dtype(value).name if each.type == "type" else _plain(value)
        return by_name(named, named.values())

    def inputs_in(self, frame: FrameType) -> list[Any]:
        """The inputs as they were passed to the op's generated function, whose first parameters they are."""
        variables = frame.f_locals
        inputs: list[Any] = []
        for name, parameter in zip(frame.f_code.co_varnames, self.definition.input_arg, strict=False):
            argument = variables.get(name)
            if (parameter.number_attr or parameter.type_list_attr) and isinstance(argument, (list, tuple)):
                inputs += argument
            else:
                inputs.append(argument)
        return inputs


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")[:_MAX_TEXT]
    return value if isinstance(value, (int, float, str)) else str(value)


@cache
def describe_op(name: str | bytes) -> Op | None:
    """None for a function, and for an op that touches no values."""
    name = name.decode() if isinstance(name, bytes) else name
    definition = op_def_registry.get(name)
    if definition is None or name in _BOOKKEEPING:
        return None
    effect = Effect.ENTERS if common_name(name) == "enter" else Effect.VIEWS if name in _VIEWS else Effect.COMPUTES
    return Op(name, definition, effect, name.startswith(_WRITERS))
