"""Summarises tensors on their own device, and fetches the answers in batches, never waiting for an op.

Each floating result costs two reductions: `aminmax`, which tells NaN from each infinity, and the norm. Their
answers stay on the device until a batch of them is stacked and copied to the host behind an event. Nothing here is
particular to CUDA but that event and the streams, so the CPU can stand in for the device.
"""

import functools
import math
import threading
from collections import defaultdict, deque
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch

from eagerdbg.log.layout import CHECKED, NAN, NEG_INF, POS_INF
from eagerdbg.recorder.adapters.pytorch.backend import is_backed, is_strided, is_wrapper
from eagerdbg.recorder.adapters.pytorch.guards import unobserved
from eagerdbg.recorder.patches import replace_attribute
from eagerdbg.recorder.values import PENDING, Value

_REDUCIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class _Begun(NamedTuple):
    value: Value
    low: Any
    high: Any
    norm: Any


class _Batch(NamedTuple):
    values: list[Value]
    answers: Any  # On the host: the lows, the highs and the norms.
    arrival: Any  # An event, or None if they are there already.


class DeviceSummaries:
    def __init__(self, include_cpu: bool) -> None:
        self._include_cpu = include_cpu
        self._begun: defaultdict[tuple[Any, int], list[_Begun]] = defaultdict(list)  # By device and stream.
        self._streams: dict[tuple[Any, int], Any] = {}
        self._sent: deque[_Batch] = deque()
        self._capturing = False
        self._lock = threading.RLock()

    def stand_aside_for_graph_capture(self, undo: ExitStack) -> None:
        """A captured op does not run, and a query of an event from any thread would spoil the capture."""
        graph = torch.cuda.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._lock:
                self.settle(wait=True)
                begin(*args, **kwargs)
                self._capturing = True

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                end(*args, **kwargs)
            finally:
                self._capturing = False

        replace_attribute(graph, "capture_begin", capture_begin, undo)
        replace_attribute(graph, "capture_end", capture_end, undo)

    def takes(self, tensor: Any) -> bool:
        return not tensor.is_meta and (self._include_cpu or not tensor.is_cpu)

    def submit(self, tensor: Any, value: Value) -> None:
        """What cannot be reduced where it is, such as an integer or a sparse tensor, gets no summary."""
        if self._capturing or tensor.dtype.to_real() not in _REDUCIBLE or not is_strided(tensor) or is_wrapper(tensor):
            return
        if not tensor.numel() or not is_backed(tensor):
            value.flags |= 0 if tensor.numel() else CHECKED
            return
        with unobserved():
            if tensor.is_complex():
                tensor = torch.view_as_real(tensor.resolve_conj())
            wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
            low, high = torch.aminmax(tensor)
            begun = _Begun(value, low, high, torch.linalg.vector_norm(tensor, dtype=wide))
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        queue = tensor.device, stream.stream_id if stream else 0
        value.flags |= PENDING
        with self._lock:
            self._streams[queue] = stream
            self._begun[queue].append(begun)

    def settle(self, wait: bool) -> None:
        with self._lock, unobserved():
            if self._capturing:
                return
            # What was sent before is due. What is sent now is left for next time, as a device would leave it.
            due = len(self._sent)
            while self._begun:
                queue, begun = self._begun.popitem()
                self._sent.append(_send(begun, self._streams[queue]))
            for _ in range(len(self._sent) if wait else due):
                batch = self._sent[0]
                if batch.arrival is not None and not batch.arrival.query():
                    if not wait:
                        break
                    batch.arrival.synchronize()
                for value, *answers in zip(batch.values, *batch.answers.tolist(), strict=True):
                    _fill_in(value, *answers)
                self._sent.popleft()

    def copy(self, tensor: Any) -> Any:
        with unobserved():
            return None if self._capturing else tensor.detach().clone()


def _send(begun: list[_Begun], stream: Any) -> _Batch:
    # Stacking tensors of one dtype is one launch; a mixture would take one for each.
    by_dtype = defaultdict(list)
    for each in begun:
        by_dtype[each.low.dtype].append(each)
    wide = torch.float64 if torch.float64 in by_dtype else torch.float32
    with torch.cuda.stream(stream) if stream else nullcontext():
        parts = [
            [torch.stack(column).to(wide) for column in list(zip(*group, strict=True))[1:]]
            for group in by_dtype.values()
        ]
        answers = torch.cat([torch.stack(part) for part in parts], dim=1).to("cpu", non_blocking=stream is not None)
        arrival = stream.record_event() if stream else None
    return _Batch([each.value for group in by_dtype.values() for each in group], answers, arrival)


def _fill_in(value: Value, low: float, high: float, norm: float) -> None:
    """A NaN hides any infinities beside it."""
    kinds = NAN if math.isnan(low) else (NEG_INF if low == -math.inf else 0) | (POS_INF if high == math.inf else 0)
    if value.spec.size == 1 and not value.spec.dtype.startswith("complex"):
        norm = low
    elif not kinds and norm == math.inf:  # The squares overflowed. The largest element is then close enough.
        norm = max(high, -low)
    value.norm = norm
    value.flags = value.flags & ~PENDING | CHECKED | kinds
