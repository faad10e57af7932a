"""Computations to and from the `Snapshot` proto. Loading trusts nothing: every instruction is checked again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from eagerdbg.engine.errors import EngineError, SnapshotError, require
from eagerdbg.engine.graph import NO_ATTRS, Computation, Instruction, Metadata, Sharding, VersionedHandle
from eagerdbg.engine.shapes import AnyShape, Array, Shape, shape
from eagerdbg.engine.structure import infer_instruction, parameter_attrs
from eagerdbg.protos import engine_pb2 as proto

Snapshot = proto.Snapshot

_FIELDS = {bool: "flag", int: "integer", float: "real", str: "text"}
_DTYPES = {"bool", *(f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64))} - {"float8"}


def encode(entry: VersionedHandle, resolve: Callable[[int], Computation]) -> Snapshot:
    """Each computation goes in once, up to the latest version that anything in the snapshot calls."""
    lengths: dict[int, int] = {}
    wanted = [entry]
    while wanted:
        handle, version = wanted.pop()
        done = lengths.get(handle, 0)
        lengths[handle] = max(done, version)
        wanted += [callee for each in resolve(handle).instructions[done:version] for callee in each.callees]
    snapshot = Snapshot()
    for handle, length in sorted(lengths.items()):
        message = snapshot.entry if handle == entry.handle else snapshot.embedded.add()
        message.handle, message.name = handle, _printable(resolve(handle).name)
        message.instructions.extend(map(_encode_instruction, resolve(handle).instructions[:length]))
    return snapshot


def _printable(text: Any) -> Any:
    """A proto holds UTF-8 only, which a file name need not be."""
    return text.encode(errors="replace").decode() if isinstance(text, str) else text


def _encode_instruction(instruction: Instruction) -> proto.Instruction:
    literal, sharding = instruction.literal, instruction.sharding
    return proto.Instruction(
        op=instruction.op,
        operands=instruction.operands,
        attributes=[_encode_attribute(name, value) for name, value in instruction.attrs.items()],
        shape=_encode_shape(instruction.shape),
        callees=[proto.Callee(handle=handle, version=version) for handle, version in instruction.callees],
        literal=None if literal is None else literal.astype(literal.dtype.newbyteorder("<"), copy=False).tobytes(),
        metadata=proto.Metadata(**{name: _printable(value) for name, value in instruction.metadata._asdict().items()}),
        sharding=None if sharding is None else proto.Sharding(devices=sharding.devices, tiles=sharding.tiles),
        forward=instruction.forward,
    )


def _encode_attribute(name: str, value: Any) -> proto.Attribute:
    if isinstance(value, tuple):
        return proto.Attribute(name=name, integers=proto.Integers(values=value))
    return proto.Attribute(name=name, **{_FIELDS[type(value)]: value})


def _encode_shape(given: AnyShape) -> proto.Shape:
    if isinstance(given, Shape):
        return proto.Shape(dtype=given.dtype.name, dims=given.dims)
    return proto.Shape(elements=map(_encode_shape, given))


def decode(snapshot: Snapshot | bytes) -> list[Computation]:
    """The entry and then the embedded computations, still under the snapshot's own handles."""
    if not isinstance(snapshot, Snapshot):
        try:
            snapshot = Snapshot.FromString(snapshot)
        except (DecodeError, TypeError):
            raise SnapshotError("this is not a snapshot, or it is cut short") from None
    if not snapshot.HasField("entry"):
        raise SnapshotError("the snapshot has no entry computation")
    messages: dict[int, proto.Computation] = {}
    for message in (snapshot.entry, *sorted(snapshot.embedded, key=lambda each: each.handle)):
        if message.handle in messages:
            raise SnapshotError(f"the snapshot holds computation {message.handle} ({message.name!r}) twice")
        messages[message.handle] = message
    loaded = {handle: Computation(handle, message.name) for handle, message in messages.items()}
    for handle, message in messages.items():
        _load_up_to(VersionedHandle(handle, len(message.instructions)), messages, loaded)
    return list(loaded.values())


def _load_up_to(goal: VersionedHandle, messages: dict[int, proto.Computation], loaded: dict[int, Computation]) -> None:
    """Loads callees first. Computations may call each other's earlier versions; waiting for itself is a cycle."""
    waiting = {goal.handle: goal.version}
    while waiting:
        handle, version = next(reversed(waiting.items()))
        computation = loaded[handle]
        if computation.version >= version:
            waiting.popitem()
            continue
        message = messages[handle].instructions[computation.version]
        try:
            for callee in message.callees:
                require(callee.handle in messages, f"it calls computation {callee.handle}, which is missing")
                exists = 0 < callee.version <= len(messages[callee.handle].instructions)
                require(exists, f"it calls version {callee.version} of computation {callee.handle}, which is missing")
                if loaded[callee.handle].version < callee.version:
                    require(callee.handle not in waiting, f"its call of computation {callee.handle} closes a cycle")
                    waiting[callee.handle] = callee.version
                    break
            else:
                _append(computation, message, loaded)
        except EngineError as error:
            place = f"computation {handle} ({computation.name!r}), instruction {computation.version}"
            raise SnapshotError(f"snapshot, {place}: {error}") from None


def _append(computation: Computation, message: proto.Instruction, loaded: dict[int, Computation]) -> None:
    operands, stated = tuple(message.operands), _decode_shape(message.shape)
    forward = message.forward if message.HasField("forward") else None
    for position in operands if forward is None else (*operands, forward):
        require(
            0 <= position < computation.version, f"it refers to instruction {position}, which is not an earlier one"
        )
    callees = tuple(VersionedHandle(each.handle, each.version) for each in message.callees)
    signatures = [loaded[handle].signature(version) for handle, version in callees]
    given = {each.name: _decode_attribute(each) for each in message.attributes}
    literal = None
    if message.op in ("parameter", "constant"):
        require(not operands and not callees, f"a {message.op} has no operands")
    if message.op == "parameter":
        attrs = parameter_attrs(computation, given.get("number", -1), given.get("name", ""))
    elif message.op == "constant":
        attrs, literal = NO_ATTRS, _decode_literal(message.literal, stated)
    else:
        shapes = tuple(computation.instructions[operand].shape for operand in operands)
        inferred, attrs = infer_instruction(message.op, shapes, given, signatures)
        require(inferred == stated, f"{message.op} gives {inferred}, not {stated}")
    metadata = Metadata(*(getattr(message.metadata, field) for field in Metadata._fields))
    sharding = None
    if message.HasField("sharding"):
        sharding = Sharding(tuple(message.sharding.devices), tuple(message.sharding.tiles))
    instruction = Instruction(message.op, operands, attrs, stated, metadata, sharding, callees, literal, forward)
    computation.append(instruction, signatures)


def _decode_attribute(message: proto.Attribute) -> Any:
    field = message.WhichOneof("value")
    require(field, f"the attribute {message.name!r} has no value")
    return tuple(message.integers.values) if field == "integers" else getattr(message, str(field))


def _decode_shape(message: proto.Shape) -> AnyShape:
    if not message.dtype:
        return tuple(map(_decode_shape, message.elements))
    require(message.dtype in _DTYPES, f"{message.dtype!r} is not a dtype")
    return shape(tuple(message.dims), message.dtype)


def _decode_literal(data: bytes, stated: AnyShape) -> Array:
    if not isinstance(stated, Shape) or len(data) != stated.nbytes:
        raise EngineError(f"{len(data)} bytes do not make a constant of {stated}")
    literal = np.frombuffer(data, stated.dtype.newbyteorder("<")).astype(stated.dtype).reshape(stated.dims)
    literal.setflags(write=False)
    return literal


def with_handles(computations: Sequence[Computation], first: int) -> None:
    """Renames freshly decoded computations to `first`, `first + 1`, ... and rewrites their calls."""
    handles = {computation.handle: first + offset for offset, computation in enumerate(computations)}
    for computation in computations:
        computation.handle = handles[computation.handle]
        for position, instruction in enumerate(computation.instructions):
            if instruction.callees:
                callees = tuple(VersionedHandle(handles[handle], version) for handle, version in instruction.callees)
                computation.instructions[position] = instruction._replace(callees=callees)
