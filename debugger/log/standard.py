"""Encodes the fields of an Execution that TensorFlow's readers understand.

Encoded messages concatenate, so each function gives a piece that the writer can keep and repeat.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from eagerdbg.log.dtypes import DTYPE_NUMBERS, is_inexact
from eagerdbg.log.entries import Detail, Frame, Site, Spec
from eagerdbg.log.layout import CHECKED, NAN, NEG_INF, NONFINITE, POS_INF, Owner
from eagerdbg.modes import Mode
from eagerdbg.protos.debug_event_pb2 import CodeLocation, Execution
from eagerdbg.protos.tensor_pb2 import TensorProto, TensorShapeProto

LISTED_FRAMES = 8
LISTED_LIBRARY_FRAMES = 2
_EXACT_IN_FLOAT32 = 1 << 24
_NO_DETAIL = Detail()
_USER, _LIBRARY = Owner.USER, Owner.LIBRARY  # Looking up a member of an enum is slow.


def encode_site(site: Site, telling: Sequence[Frame], mode: Mode) -> bytes:
    """`telling` are those frames of the stack that it lists."""
    return _op(site.op_type, site.graph_id, mode) + _location(*telling[:LISTED_FRAMES])


@lru_cache(maxsize=1024)
def _op(op_type: str, graph_id: str, mode: Mode) -> bytes:
    # TensorBoard hangs on a record that says FULL_TENSOR, so values go to a side file.
    declared = Mode.FULL_HEALTH if mode is Mode.FULL_TENSOR else mode
    return Execution(op_type=op_type, graph_id=graph_id, tensor_debug_mode=declared.name).SerializeToString()


@lru_cache(maxsize=1024)  # The layers of a model, and the ops on a line, list the same frames.
def _location(*frames: Frame) -> bytes:
    frame_ids = [str(frame.id) for frame in reversed(frames)]
    return Execution(code_location=CodeLocation(stack_frame_ids=frame_ids)).SerializeToString()


def telling_frames(own_frames: Sequence[Frame], of_outer: Sequence[Frame]) -> list[Frame]:
    """The few frames of a stack that say most, going outwards: the innermost, the user's, and a library's model."""
    chosen: list[Frame] = []
    libraries = 0
    for frame in [*reversed(own_frames), *of_outer]:
        libraries += frame.owner is _LIBRARY
        if not chosen or frame.owner is _USER or (frame.owner is _LIBRARY and libraries <= LISTED_LIBRARY_FRAMES):
            chosen.append(frame)
    return chosen[: LISTED_FRAMES + LISTED_LIBRARY_FRAMES]  # With some to spare, for a stack that continues it.


@lru_cache(maxsize=1024)  # In a run that stays NaN, the same counts come again and again.
def encode_output(spec: Spec, flags: int, detail: Detail | None, device_id: int, mode: Mode) -> bytes:
    if mode is Mode.NO_TENSOR:
        return _device(device_id)
    slots = _slots(spec, flags, detail or _NO_DETAIL, mode)
    lead, pack = _vector(len(slots), max(slots, default=0) <= _EXACT_IN_FLOAT32)
    return lead + pack(*slots) + _device(device_id)


def _slots(spec: Spec, flags: int, detail: Detail, mode: Mode) -> list[int]:
    dtype, rank = DTYPE_NUMBERS.get(spec.dtype, 0), len(spec.shape)
    if mode is Mode.SHAPE:
        return [-1, dtype, rank, spec.size, *(*spec.shape[-6:], *[0] * 6)[:6]]
    if not (flags & CHECKED and is_inexact(spec.dtype)):
        return []
    if mode is Mode.CURT_HEALTH:
        return [-1, bool(flags & NONFINITE)]
    # An accelerator reports which kinds there are, and not how many: then 1 stands for "at least one".
    nan, pos_inf, neg_inf = detail.counts
    bad = [neg_inf or flags & NEG_INF > 0, pos_inf or flags & POS_INF > 0, nan or flags & NAN > 0]
    if mode is Mode.CONCISE_HEALTH:
        return [-1, spec.size, *bad]
    signs = [detail.profile.negative, detail.profile.zero] if detail.profile else [0, 0]
    return [-1, -1, dtype, rank, spec.size, *bad, *signs, spec.size - sum(bad) - sum(signs)]


@cache
def _vector(length: int, is_small: bool) -> tuple[bytes, Callable[..., bytes]]:
    """The bytes that lead up to a summary's numbers, which come last in it, and the function that packs those."""
    dtype, numbers = (
        ("float32", struct.Struct(f"<{length}f")) if is_small else ("float64", struct.Struct(f"<{length}d"))
    )
    shape = TensorShapeProto(dim=[TensorShapeProto.Dim(size=length)])
    summary = TensorProto(dtype=DTYPE_NUMBERS[dtype], tensor_shape=shape, tensor_content=bytes(numbers.size))
    encoded = Execution(tensor_protos=[summary if length else TensorProto()]).SerializeToString()
    return encoded[: len(encoded) - numbers.size], numbers.pack


@cache
def _device(device_id: int) -> bytes:
    return Execution(output_tensor_device_ids=[device_id]).SerializeToString()
