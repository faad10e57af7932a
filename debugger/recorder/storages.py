"""Follows a framework's buffers from first sight until they are freed, and summarises the tensors in them."""

import math
from collections.abc import Hashable
from typing import Any

from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.layout import NONFINITE
from eagerdbg.recorder.backend import Backend, Deferral
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import UNKNOWN, summarise
from eagerdbg.recorder.values import MeasuredSpec, Storage, Value, Window

MAX_CONTENTS = 64
_MAX_NEIGHBOURS = 8  # Of more, it is cheaper to look again at those that are used.
_MAX_SPECS = 1 << 14


class Storages:
    def __init__(self, recorder: Recorder, backend: Backend, deferral: Deferral | None) -> None:
        self.known: dict[int, Storage] = {}  # By the id of the buffer.
        self._recorder = recorder
        self._backend = backend
        self._deferral = deferral
        self._specs: dict[Hashable, MeasuredSpec] = {}
        self._checks = recorder.mode.checks_health
        self._profiles = recorder.mode.profiles
        self._on_free = self._freed  # Bound once, and not for each storage.
        recorder.on_discontinuity.append(self._forget_values)

    def home_of(self, tensor: Any) -> Storage | None:
        return self.known.get(id(self._backend.locate(tensor)[0]))

    def find(self, tensor: Any) -> tuple[Storage, Window, MeasuredSpec]:
        """Its storage and its spec, which are made if they are new."""
        buffer, window = self._backend.locate(tensor)
        key = id(buffer)
        home = self.known.get(key)
        if home is None:
            home = Storage(buffer, self._on_free)
            home.id, home.key, home.place = next(self._recorder.storage_ids), key, self._backend.place(buffer)
            home.main = home.others = home.blank = home.exposed = home.role = home.name = None
            home.contents = ()
            self.known[key] = home
        spec = self._specs.get((window[1], home.place)) or self._describe(tensor, window, home)
        return home, spec.window if spec.window[0] == window[0] else window, spec

    def summarised(
        self, tensor: Any, home: Storage, window: Window, spec: MeasuredSpec, entering: bool = False, wait: bool = False
    ) -> Value:
        """A new value, with as thorough a summary as the mode asks for. With `wait`, a device is waited for."""
        if spec.deferred and self._deferral and not wait:
            value = Value(0, home.id, spec, 0, math.nan, None, home, window)
            self._deferral.submit(tensor, value)
            return value
        wanted = self._checks and (is_inexact(spec.dtype) or spec.size == 1 or self._profiles or entering)
        array = self._backend.to_numpy(tensor) if wanted else None
        summary = UNKNOWN if array is None else summarise(array, self._profiles, entering)
        return Value(0, home.id, spec, *summary, home, window)

    def overwrite(self, value: Value) -> None:
        """The value has been written into its storage, which outdates those that it overlaps."""
        home = value.home
        if value.spec.covers_storage:
            home.main, home.others, home.contents, home.blank = value, None, (value,), None
            return
        home.main, home.others = value, self._untouched_by(value)
        contents = [*home.contents, value]
        if len(contents) > MAX_CONTENTS:  # Forget the oldest finite write: it cannot be to blame.
            del contents[next((i for i, old in enumerate(contents) if i and not old.flags & NONFINITE), 1)]
        home.contents = tuple(contents)
        if home.blank:
            home.blank = self._backend.fingerprint(home())

    def _untouched_by(self, written: Value) -> dict[Window, Value] | None:
        """The gates of a recurrent cell are parts of one tensor, and each is written in place."""
        home, may_overlap = written.home, self._backend.may_overlap
        if home.main is None or not home.others or len(home.others) > _MAX_NEIGHBOURS or home.blank is not None:
            return None
        parts = [value for value in (home.main, *home.others.values()) if not value.spec.covers_storage]
        return {value.window: value for value in parts if not may_overlap(value.window, written.window)}

    def resized(self, tensor: Any, written: bool) -> None:
        """Call this before recording an op that may have changed the size of the tensor, or of its storage."""
        if (home := self.home_of(tensor)) is not None:
            before, home.place = home.place, self._backend.place(home())
            if written or home.place != before:
                home.forget()

    def _freed(self, home: Any) -> None:
        """This runs wherever a buffer dies, even inside the recorder, so it takes no lock."""
        self.known.pop(home.key, None)
        # Its values point back at it, and a cycle would wait for the garbage collector.
        home.main, home.others, home.contents = None, None, ()
        if self._recorder.active:
            backlog = self._recorder.backlog
            backlog.frees.append((home.id, backlog.next_index))

    def _describe(self, tensor: Any, window: Window, home: Storage) -> MeasuredSpec:
        dtype, shape, strides, element_size = self._backend.describe(tensor)
        nbytes, device = home.place
        deferred = self._deferral is not None and self._deferral.takes(tensor)
        measure = self._backend.measure_for(tensor) if self._checks and not self._profiles and not deferred else None
        covers = math.prod(shape) * element_size >= nbytes and (0 not in strides or math.prod(shape) <= 1)
        number = next(self._recorder.definitions.ids)
        spec = MeasuredSpec(number, dtype, shape, strides, str(device), nbytes, measure, window, covers, deferred)
        if len(self._specs) >= _MAX_SPECS:
            self._specs.clear()
        self._specs[window[1], home.place] = spec
        return spec

    def _forget_values(self) -> None:
        for home in list(self.known.values()):
            home.forget()
            home.name = None
            if self._recorder.discontinuous:  # It may have been filled in the gap.
                home.blank = None
