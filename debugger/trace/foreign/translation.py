"""Writes a foreign trace out in our format, once, in the user's cache."""

import atexit
import gc
import hashlib
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath

from eagerdbg import __version__, families
from eagerdbg.log.code import valid_text
from eagerdbg.log.entries import Spec, Stack, Tensor, Text
from eagerdbg.log.fileset import STREAMS
from eagerdbg.log.layout import FORMAT_VERSION, Owner, Role
from eagerdbg.log.writer import Writer
from eagerdbg.protos import debug_event_pb2 as events
from eagerdbg.trace.cache import cache_folder, locked, stamp
from eagerdbg.trace.foreign.ops import Key, Op
from eagerdbg.trace.foreign.places import Places
from eagerdbg.trace.foreign.readers import Dump, Reader, Stream
from eagerdbg.trace.foreign.summaries import UNKNOWN, Summary
from eagerdbg.trace.foreign.survey import Survey
from eagerdbg.trace.index import PERSIST_FROM_BYTES
from eagerdbg.trace.indexer import Progress
from eagerdbg.trace.segments import Segment, mode_of
from eagerdbg.trace.store import INDEX_VERSION
from eagerdbg.vocabulary import common_name

_OPS_BETWEEN_REPORTS = 4096
_BUFFER_BYTES = 1 << 20
_REREAD_FROM_BYTES = 64 << 20  # The ops of a smaller source stay in memory between the two passes.


def translated(source: Path, segments: list[Segment], progress: Progress) -> Path:
    """The folder of the translation. `segments` are those of a dump; a stream has none."""
    files = [segment.files.path(stream) for segment in segments for stream in STREAMS] or [source]
    stamps = [stamp(file) for file in files]
    version = hashlib.sha256(repr([__version__, INDEX_VERSION, stamps]).encode()).hexdigest()[:16]
    large = sum(each.size for each in stamps if each) >= PERSIST_FROM_BYTES
    home = _home(source, keep=large)
    with locked(home, lambda: progress(0, 1)):
        if not (home / version).exists():
            reader = Dump(segments) if segments else Stream(source)
            for old in home.glob("*/"):
                shutil.rmtree(old)
            with _collector_paused():
                _translate(reader, home / "draft", progress)
            (home / "draft").rename(home / version)
    return home / version


def _home(source: Path, keep: bool) -> Path:
    """A small trace's translation lasts only as long as this process, so that no copy of it is left behind."""
    if keep:
        with suppress(OSError):
            return cache_folder(source, "translation")
    return _scratch_folder(source.resolve())


@cache
def _scratch_folder(source: Path) -> Path:
    folder = tempfile.mkdtemp(prefix="eagerdbg-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Ops hold no cycles, and looking for some among them would take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _translate(reader: Reader, folder: Path, progress: Progress) -> None:
    def one_pass(passes_done: int, ops: Iterable[Op]) -> Iterator[Op]:
        for index, op in enumerate(ops, 1):
            if not index % _OPS_BETWEEN_REPORTS:
                share = index / survey.count if passes_done else reader.position / reader.size
                progress(int((passes_done + share) / 2 * reader.size), reader.size)
            yield op

    survey, kept = Survey(), []
    for op in one_pass(0, reader.ops()):
        survey.add(op)
        if reader.size < _REREAD_FROM_BYTES:
            kept.append(op)
    survey.finish()
    mode = mode_of(reader.modes)
    writer = _ForeignWriter(folder, events.Header(format_version=FORMAT_VERSION, mode=mode.value), reader)
    with closing(writer.streams):
        translator = _Translator(writer, survey, Places(reader.frames))
        for index, op in enumerate(one_pass(1, kept or reader.ops())):
            translator.add(index, op)
        losses = list(reader.losses)
        if isinstance(reader, Dump) and translator.places.unresolved:
            losses.append("stack frames are missing")
        if mode.checks_health and translator.filtered:
            writer.notes.gaps.add(reason="filtered by op or by dtype")
        if survey.rejected:
            writer.notes.gaps.add(reason="nothing says how often the loss scaler skipped an update")
        writer.notes.end.executions = survey.count
        writer.notes.end.recorder_error = "; ".join(losses)
        writer.flush()


class _ForeignWriter(Writer):
    """Takes source code from the dump, never from the paths that it names, and keeps its device ids."""

    def __init__(self, folder: Path, header: events.Header, reader: Reader) -> None:
        users = (frame.file for frame in reader.frames.values() if frame.owner is Owner.USER)
        header.program = next(users, "")
        sources = {file.file_path: file.lines for file in reader.files}
        super().__init__(folder, "foreign", header, read_lines=lambda path: sources.get(path, ()))
        self._device_names = {0: ""} | {number: name for number, name in reader.graphs.devices.items() if number > 0}
        self.devices.update({name: number for number, name in self._device_names.items()})
        self.notes.settings.update(reader.settings)
        for graph_id, name in reader.graphs.names.items():
            self.notes.graphs.add(graph_id=graph_id, name=name, kind="tensorflow")

    def device_name(self, device: int | str) -> str:
        if isinstance(device, str):
            return device
        name = self._device_names.get(max(device, 0), f"device {device}")
        self.devices.setdefault(name, device)
        return name


class _Translator:
    def __init__(self, writer: _ForeignWriter, survey: Survey, places: Places) -> None:
        self.writer = writer
        self.survey = survey
        self.places = places
        self.filtered = False  # TensorFlow was told to summarise only some ops or dtypes.
        self._numbers: dict[Key, int] = {}  # Unless the ids are kept.
        self._new_ids = itertools.count(1)
        self._strangers_by_id = sorted(survey.strangers, reverse=True) if survey.keeps_ids else []
        self._specs: dict[tuple[object, ...], Spec] = {}
        self._texts: dict[str, Text] = {}
        self._plain_arguments: dict[tuple[int, str], Text] = {}
        self._no_spec = self._spec(UNKNOWN, 0)

    def add(self, index: int, op: Op) -> None:
        site, forward = self.places.enter(index, op)
        self.filtered |= op.unsummarised and common_name(op.op_type) in families.ELEMENTWISE
        for key in self._strangers_due(op):
            self._add_stranger(index, key)
        inputs = [Tensor(self._id(key), 0, self._no_spec, 0, math.nan, None) for key in op.inputs]
        outputs = list(map(self._result, op.outputs, op.summaries, op.devices))
        arguments, step = self._arguments(index, op), self.places.step
        self.writer.add_execution(index, op.time, step, site, arguments, forward, inputs, outputs)
        for key, role in self.survey.marks.get(index, ()):
            name = 0 if role is Role.READ else self.writer.define_text(self._text(_variable_name(site.stack)))
            self.writer.add_row("marks", self._id(key), index + 1, step, name, site.stack.id, role)
        if self.writer.buffered_bytes > _BUFFER_BYTES:
            self.writer.flush()

    def _id(self, key: Key) -> int:
        return key if self.survey.keeps_ids and isinstance(key, int) else self._numbers[key]

    def _strangers_due(self, op: Op) -> Iterator[Key]:
        """Tensors are written in order of id, so one that keeps its id may come long before its first use."""
        if self.survey.keeps_ids:
            newest = max(map(self._id, (*op.inputs, *op.outputs)), default=-1)
            while self._strangers_by_id and self._id(self._strangers_by_id[-1]) <= newest:
                yield self._strangers_by_id.pop()
        else:
            for key in op.inputs:
                if key not in self._numbers:
                    self._numbers[key] = next(self._new_ids)
                    yield key

    def _add_stranger(self, index: int, key: Key) -> None:
        stranger, number = self.survey.strangers[key], self._id(key)
        tensor = Tensor(number, number + 1, self._no_spec, stranger.flags, math.nan, None)
        self.writer.add_seen(tensor, index, self.places.step, self.places.at(stranger.frames).stack, stranger.arrival)
        if stranger.parent is not None and (self.survey.keeps_ids or stranger.parent in self._numbers):
            self.writer.add_row("links", number, self._id(stranger.parent))

    def _result(self, key: Key, summary: Summary, device: int | str) -> Tensor:
        if not self.survey.keeps_ids:
            self._numbers[key] = next(self._new_ids)
        number = self._id(key)
        if summary.array is not None:
            self.writer.add_value(number, summary.array)
        return Tensor(number, number + 1, self._spec(summary, device), summary.flags, summary.norm, summary.detail)

    def _spec(self, summary: Summary, device: int | str) -> Spec:
        key = summary.dtype, summary.shape, summary.size, device
        if key not in self._specs:
            # A shape without strides is only a size.
            shape = (summary.size,) if summary.shape is None else summary.shape
            strides = tuple(math.prod(shape[axis + 1 :]) % 2**63 for axis in range(len(summary.shape or ())))
            name = self.writer.device_name(device)
            self._specs[key] = Spec(len(self._specs) + 1, summary.dtype, shape, strides, name, 0)
        return self._specs[key]

    def _arguments(self, index: int, op: Op) -> Text:
        key, constants = (len(op.inputs), op.name), self.survey.constants.get(index)
        if constants or key not in self._plain_arguments:
            arguments: dict[str, object] = {f"input{n}": {"operand": n} for n in range(len(op.inputs))}
            arguments |= {"name": op.name} if op.name else {}
            if constants:
                return self._text(json.dumps(arguments | {"inferred_value": constants}))
            self._plain_arguments[key] = self._text(json.dumps(arguments))
        return self._plain_arguments[key]

    def _text(self, text: str) -> Text:
        return self._texts.setdefault(text, Text(len(self._texts) + 1, valid_text(text)))


def _variable_name(stack: Stack) -> str:
    frame = min(stack.outwards(), key=lambda frame: frame.owner)
    return f"written at {PurePath(frame.file).name}:{frame.line}"
