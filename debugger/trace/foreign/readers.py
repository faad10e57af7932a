"""The two foreign formats, each read as a series of ops that can be gone through more than once."""

import heapq
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from google.protobuf.message import DecodeError

from eagerdbg.errors import EagerdbgError
from eagerdbg.log.framing import MAX_RECORD_BYTES
from eagerdbg.log.layout import NONFINITE, Owner
from eagerdbg.protos.debug_event_pb2 import DebugEvent, Execution, SourceFile
from eagerdbg.trace.catalog import read_frames, read_source_files
from eagerdbg.trace.foreign.graphs import Graphs
from eagerdbg.trace.foreign.ops import RELAYED, Op, eager_op
from eagerdbg.trace.model import UNKNOWN_FRAME, Frame
from eagerdbg.trace.segments import Events, Segment, describe_losses, map_file

RING_SIZE = 1000  # What TensorFlow keeps of each kind of record, unless it is told otherwise.
_INSTALLED = r"[/\\](site|dist)-packages[/\\]"
_FRAMEWORK = re.compile(
    rf"{_INSTALLED}(tensorflow|keras|tf_keras|numpy|optree)[/\\]"
    r"|[/\\]tensorflow[/\\]python[/\\]|^<frozen |__autograph_gen"
)
_STANDARD_LIBRARY = re.compile(r"[/\\](lib(64)?[/\\]python3[.\d]*t?|Lib)[/\\]")


class Reader(ABC):
    """What a format lacks stays empty."""

    def __init__(self, size: int) -> None:
        self.size = size  # In bytes.
        self.position = 0
        self.files: list[SourceFile] = []
        self.frames: dict[str, Frame] = {}
        self.graphs = Graphs([])
        self.settings: dict[str, str] = {}
        self.modes: set[int] = set()  # This and the losses are known after the first pass.
        self.losses: list[str] = []

    @abstractmethod
    def ops(self) -> Iterator[Op]: ...


class Dump(Reader):
    """Of several file sets, which a run on several hosts leaves, only the first has more than graph traces."""

    def __init__(self, segments: list[Segment]) -> None:
        self._executions = segments[0].events("execution")
        self._traces = [segment.events("graph_execution_traces") for segment in segments]
        super().__init__(sum(len(events.data) for events in [self._executions, *self._traces]))
        self._definitions = [segments[0].events(stream) for stream in ("source_files", "stack_frames", "graphs")]
        sources, frames, graphs = self._definitions
        self.files = read_source_files(sources)
        self.frames = {
            key: replace(frame, owner=_owner(frame.file)) for key, frame in read_frames(frames, self.files).items()
        }
        self.graphs = Graphs(graphs)
        self.settings = {"tensorflow": segments[0].tensorflow_version}
        self._metadata_losses = [loss for segment in segments for loss in segment.losses]
        self._stacks = set(self.graphs.stacks)  # And those of the executions so far.
        self._ring_full = any(map(_fills_the_ring, [self._executions, *self._traces]))

    def ops(self) -> Iterator[Op]:
        # A call is written once it has returned, so the traces just before it are its own.
        events = heapq.merge(*self._traces, self._executions, key=attrgetter("wall_time"))
        traces: list[DebugEvent] = []
        lost, count = self._ring_full, 0
        for count, event in enumerate(events, 1):
            if event.HasField("graph_execution_trace"):
                traces.append(event)
                self.modes.add(event.graph_execution_trace.tensor_debug_mode)
            elif event.HasField("execution"):
                self.position = self._executions.position + sum(each.position for each in self._traces)
                self.modes.add(event.execution.tensor_debug_mode)
                op = eager_op(event.execution, event.wall_time, lost)
                self._stacks.add(op.frames)
                if traces and op.graph_id:
                    yield from _marked(self.graphs.ops(count, traces), lost, visible=False)
                    traces, op.relays, op.follows_loss = [], True, False
                    if any(summary.flags & NONFINITE for summary in op.summaries):
                        op.inputs.append((count, "", "", RELAYED, 0))  # Stands for what the graph returned.
                yield op
                lost = False
            else:
                lost = True
        yield from _marked(self.graphs.ops(count + 1, traces), lost, visible=True)  # A session's, or a call that died.
        self.losses = self._losses(count)

    def _losses(self, records: int) -> list[str]:
        files = [self._executions, *self._traces, *self._definitions]
        losses = self._metadata_losses + [loss for events in files for loss in events.losses]
        if self._ring_full:
            losses.append(f"TensorFlow kept only the last {RING_SIZE:,} records: set circular_buffer_size=-1")
        if not records:
            losses.append("the dump has no executions: the program may have died before it wrote them")
        # TensorFlow writes a frame only for an op, which gives away a cut between two records, or a smaller ring.
        if not losses and self.frames.keys() - set().union(*self._stacks):
            losses.append("executions are missing: the dump has stack frames that none of them uses")
        return losses


def _marked(ops: Iterator[Op], follows_loss: bool, visible: bool) -> Iterator[Op]:
    for number, op in enumerate(ops):
        op.follows_loss, op.visible = follows_loss and not number, visible
        yield op


def _fills_the_ring(events: Events) -> bool:
    return sum(1 for _ in itertools.islice(events, RING_SIZE + 1)) == RING_SIZE


def _owner(path: str) -> Owner:
    """A dump has no module names, so the path has to tell."""
    if path == UNKNOWN_FRAME.file or _FRAMEWORK.search(path):
        return Owner.FRAMEWORK
    if re.search(_INSTALLED, path):
        return Owner.LIBRARY
    return Owner.FRAMEWORK if _STANDARD_LIBRARY.search(path) else Owner.USER


class Stream(Reader):
    """Execution messages, each after its length as a varint. With no checksums, reading cannot resume after damage."""

    def __init__(self, path: Path) -> None:
        self._data = map_file(path)
        super().__init__(len(self._data))
        if next(self.ops(), None) is None:
            raise EagerdbgError(f"{path} is not a trace: it is neither a folder nor a stream of Execution messages")

    def ops(self) -> Iterator[Op]:
        self.position = 0
        while execution := self._next_message():
            self.modes.add(execution.tensor_debug_mode)
            yield eager_op(execution, 0.0)
        self.losses = describe_losses("stream", 0, self.size - self.position)

    def _next_message(self) -> Execution | None:
        start, length = self.position, 0
        for place, byte in enumerate(self._data[start : start + 5]):
            start, length = start + 1, length | (byte & 127) << 7 * place
            if byte < 128:
                break
        if length > min(MAX_RECORD_BYTES, self.size - start):
            return None
        try:
            execution = Execution.FromString(self._data[start : start + length])
        except DecodeError:
            return None
        if not execution.op_type:
            return None
        self.position = start + length
        return execution
