"""What a TensorProto in a dump says about the tensor that it stands for."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eagerdbg.log.dtypes import DTYPE_NUMBERS
from eagerdbg.log.entries import Counts, Detail, Profile
from eagerdbg.log.layout import CHECKED, KIND_NAMES, NONFINITE
from eagerdbg.protos import debug_event_pb2 as modes
from eagerdbg.protos.tensor_pb2 import TensorProto
from eagerdbg.trace.columns import Column
from eagerdbg.trace.values import MAX_KEPT_RANK

_REFERENCE = 100  # TensorFlow adds this to a dtype's number for a reference to a tensor of it.
_DTYPE_NAMES = {number + ref: name for name, number in DTYPE_NUMBERS.items() for ref in (0, _REFERENCE)}
_SOME_FLOAT = "float"
_MAX_SIZE = 1 << 48
_MAX_VECTOR_BYTES = 256
_MAX_FILLED = 1 << 10  # A short list stands for a longer tensor. It is filled up only to this size.

# How each type's elements are stored, and the list that has them when `tensor_content` is empty.
_STORAGE = {
    "float32": ("<f4", "float_val"), "float64": ("<f8", "double_val"), "bool": ("u1", "bool_val"),
    "float16": ("<u2", "half_val"), "bfloat16": ("<u2", "half_val"),
    "float8_e5m2": ("u1", "float8_val"), "float8_e4m3fn": ("u1", "float8_val"),
    "complex64": ("<f4", "scomplex_val"), "complex128": ("<f8", "dcomplex_val"),
    "int8": ("i1", "int_val"), "int16": ("<i2", "int_val"), "int32": ("<i4", "int_val"), "int64": ("<i8", "int64_val"),
    "uint8": ("u1", "int_val"), "uint16": ("<u2", "int_val"),
    "uint32": ("<u4", "uint32_val"), "uint64": ("<u8", "uint64_val"),
}  # fmt: skip


class Summary(NamedTuple):
    dtype: str = "unknown"
    shape: tuple[int, ...] | None = None
    size: int = 0  # 0 if unknown.
    flags: int = 0
    detail: Detail | None = None
    norm: float = math.nan
    array: Column | None = None


UNKNOWN = Summary()


def summarise_outputs(mode: int, protos: Sequence[TensorProto], outputs: int) -> list[Summary]:
    summaries = [summarise(mode, proto) for proto in protos]
    if len(summaries) == outputs:
        return summaries
    # Some outputs got no proto, and nothing says which. Any of them may hold what was found.
    kinds = 0
    for summary in summaries:
        kinds |= summary.flags & NONFINITE
    return [Summary(flags=kinds)] * outputs


def summarise(mode: int, proto: TensorProto) -> Summary:
    if mode == modes.FULL_TENSOR:
        return _of_values(proto)
    encoded = proto.SerializeToString()
    return _of_vector(mode, encoded) if len(encoded) < _MAX_VECTOR_BYTES else UNKNOWN


@lru_cache(maxsize=1 << 14)
def _of_vector(mode: int, encoded: bytes) -> Summary:
    elements = _elements(TensorProto.FromString(encoded))
    if elements is None or elements.dtype.kind != "f":
        return UNKNOWN
    slots = elements.tolist()
    if (mode, len(slots)) == (modes.REDUCE_INF_NAN_THREE_SLOTS, 3):
        return Summary(_SOME_FLOAT, flags=_flags(Counts(*(slot != 0 for slot in reversed(slots)))))
    if not all(abs(slot) <= _MAX_SIZE for slot in slots):
        return UNKNOWN
    match mode, [max(int(slot), 0) for slot in slots]:
        case modes.CURT_HEALTH, [_, bad]:
            return Summary(_SOME_FLOAT, flags=CHECKED | NONFINITE * bool(bad))
        case modes.CONCISE_HEALTH, [_, size, neg_inf, pos_inf, nan]:
            counts = Counts(nan, pos_inf, neg_inf)
            return Summary(_SOME_FLOAT, None, size, _flags(counts), Detail(counts) if any(counts) else None)
        case modes.FULL_HEALTH, [_, _, dtype, rank, size, neg_inf, pos_inf, nan, negative, zero, _]:
            counts, shape = Counts(nan, pos_inf, neg_inf), {0: (), 1: (size,)}.get(rank)
            detail = Detail(counts, Profile(negative, zero, math.nan, math.nan, math.nan))
            return Summary(_DTYPE_NAMES.get(dtype, _SOME_FLOAT), shape, size, _flags(counts), detail)
        case modes.SHAPE, [_, dtype, rank, size, *dimensions] if len(dimensions) == 6:
            whole = rank <= 6 and math.prod(dimensions[:rank]) == size
            return Summary(_DTYPE_NAMES.get(dtype, "unknown"), tuple(dimensions[:rank]) if whole else None, size)
    return UNKNOWN


def _flags(counts: Counts) -> int:
    return CHECKED | sum(kind for kind, count in zip(KIND_NAMES, counts, strict=True) if count)


def _of_values(proto: TensorProto) -> Summary:
    dtype, shape = _DTYPE_NAMES.get(proto.dtype, "unknown"), tuple(dim.size for dim in proto.tensor_shape.dim)
    if len(shape) > MAX_KEPT_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_SIZE:
        return Summary(dtype)
    size, elements = math.prod(shape), _elements(proto)
    if elements is None or len(elements) > size or (len(elements) < size and proto.tensor_content):
        return Summary(dtype, shape, size) if proto.dtype else UNKNOWN
    if len(elements) < size <= _MAX_FILLED:
        elements = np.pad(elements, (0, size - len(elements)), "edge" if len(elements) else "constant")
    with np.errstate(all="ignore"):
        numbers = np.abs(elements).astype(np.float64) if elements.dtype.kind == "c" else elements.astype(np.float64)
        finite = numbers[np.isfinite(numbers)]
        counts = Counts() if len(finite) == len(numbers) else _count_nonfinite(numbers)
        if len(elements) < size:
            return Summary(dtype, shape, size, _flags(counts))
        norm = float(numbers[0]) if size == 1 else math.nan if any(counts) else math.sqrt(numbers @ numbers)
        detail = Detail(counts, _profile(finite))
    return Summary(dtype, shape, size, _flags(counts), detail, norm, elements.reshape(shape))


def _count_nonfinite(numbers: Column) -> Counts:
    return Counts(*(int(np.count_nonzero(test(numbers))) for test in (np.isnan, np.isposinf, np.isneginf)))


def _profile(finite: Column) -> Profile | None:
    if not len(finite):
        return None
    negative, zero = int(np.count_nonzero(finite < 0)), int(np.count_nonzero(finite == 0))
    return Profile(negative, zero, finite.min(), finite.max(), finite.sum() / len(finite))


def _elements(proto: TensorProto) -> Column | None:
    """Those that the message really holds, whatever its shape claims."""
    dtype = _DTYPE_NAMES.get(proto.dtype, "")
    if dtype not in _STORAGE:
        return None
    code, field = _STORAGE[dtype]
    if content := proto.tensor_content:
        stored = np.frombuffer(content, code, len(content) // np.dtype(code).itemsize)
    else:
        stored = np.array(list(getattr(proto, field))).astype(code)
    match dtype:
        case "bool":
            return stored.astype(bool)
        case "float16":
            return stored.view("<f2")
        case "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        case "float8_e5m2":
            return (stored.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
        case "float8_e4m3fn":  # Its bits are a float16's, moved down by one, but for the bias and the one NaN.
            bits = (stored.astype(np.uint16) & 0x80) << 8 | (stored.astype(np.uint16) & 0x7F) << 7
            return np.where(stored & 0x7F == 0x7F, np.float32("nan"), bits.view(np.float16).astype(np.float32) * 256)
        case "complex64" | "complex128":
            return stored[: len(stored) // 2 * 2].view(dtype)
    return stored
