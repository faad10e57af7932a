"""Gives each value of a framework's tensors an id and a summary, without keeping any tensor alive."""

import math
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.entries import Detail, Spec, Stack, Text
from eagerdbg.log.layout import BLANK, CHECKED, MASK, NEG_INF, NONFINITE, VIEW, WRITTEN, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.recorder.backend import Backend, Deferral
from eagerdbg.recorder.events import (
    INHERITS,
    PENDING,
    Call,
    Digest,
    Execution,
    Kept,
    MeasuredSpec,
    Seen,
    Storage,
    Value,
    Window,
)
from eagerdbg.recorder.faults import Faults, Held
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import UNKNOWN, digest, summarise

_MAX_WINDOWS = 512  # Remembered for one storage. A data set that is read row by row has no end of them.
_MAX_CONTENTS = 64
_MAX_SPECS = 1 << 14


class Effect(Enum):
    COMPUTES = "computes"
    VIEWS = "views"  # Its results are windows on its first operand.
    ALLOCATES = "allocates"  # Its results are uninitialised.
    ENTERS = "enters"  # It brings data in from outside.
    RECEIVES = "receives"  # Other processes fill its results, some time after it returns.


_COMPUTES, _VIEWS = Effect.COMPUTES, Effect.VIEWS  # Looking up a member of an enum is slow.
_HEALTH = CHECKED | NONFINITE
_SUSPECT = NONFINITE | PENDING


class Tensors:
    def __init__(self, recorder: Recorder, backend: Backend, deferral: Deferral | None = None) -> None:
        self.recorder = recorder
        self.backend = backend
        self._storages: dict[int, Storage] = {}
        self._specs: dict[Hashable, MeasuredSpec] = {}
        self._deferral = deferral if recorder.mode.checks_health and not recorder.mode.profiles else None
        self._faults = Faults(recorder, backend, self._deferral, partial(self._see, arrival=Arrival.CHANGED))
        self.copy_ahead = self._faults.copy_ahead
        self._breakpoints = recorder.breakpoints
        self._locate = backend.locate
        self._checks = recorder.mode.checks_health
        self._profiles = recorder.mode.profiles
        self._keeps_all = recorder.mode is Mode.FULL_TENSOR
        if self._deferral is not None:
            recorder.deferrals.append(self._deferral)
        recorder.on_discontinuity.append(self._forget_values)

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        """The tensor's current value. Call it before the op runs; `reads` is false if only its shape matters."""
        buffer, window = self._locate(tensor)
        home = self._storages.get(id(buffer))
        if home is not None and (value := home.windows.get(window)) is not None:
            return value
        if not reads and home is not None and home.contents:
            unfilled = home.contents[-1 if home.blank is None else 0]
            if unfilled.flags & BLANK:  # It is too early to look at the elements.
                return unfilled
        return self._see(tensor, stack)

    def operands(self, tensors: Sequence[Any], stack: Stack, reads: bool) -> list[Value]:
        """`operand` for each, with no call for one that is known."""
        values = []
        for tensor in tensors:
            buffer, window = self._locate(tensor)
            try:
                values.append(self._storages[id(buffer)].windows[window])
            except KeyError:
                values.append(self.operand(tensor, stack, reads))
        return values

    def enter(self, tensor: Any, stack: Stack) -> None:
        """Note that the tensor comes from outside at this place, such as a batch from a worker process."""
        if self.storage_of(tensor) is None:
            self._see(tensor, stack, Arrival.ENTERED)

    def record(
        self,
        call: Call,
        effect: Effect,
        operands: Sequence[Any],
        values: list[Value],
        made: Sequence[Any],
        written: Sequence[Any] = (),
        forward: Execution | None = None,
        copies: dict[Value, Any] | None = None,
    ) -> Execution:
        """Record an op that has run: it `made` some tensors and has `written` others in place."""
        results, flags = [], 0
        for tensor in made:
            if effect is _COMPUTES:
                home, window, spec = self._find(tensor)
                value = home.windows[window] = self._computed(tensor, home, window, spec)
                if not home.contents:
                    home.contents.append(value)
            else:
                value = (
                    self._viewed(tensor, values) if effect is _VIEWS else self._filled_otherwise(tensor, effect, values)
                )
            flags |= value.flags
            results.append(value)
        for tensor in written:
            old = values[0] if values and tensor is operands[0] else None
            if old is not None and old.spec.measure is not None and old.home.windows:  # It is where it was.
                home, window, spec = old.home, old.window, old.spec
            else:
                home, window, spec = self._find(tensor)
            value = self._computed(tensor, home, window, spec)
            value.flags |= WRITTEN
            self._overwrite(value)
            flags |= value.flags
            results.append(value)
        if flags & _SUSPECT:
            held = list(map(Held, results, [*made, *written]))
            if effect is _COMPUTES:
                self._faults.examine(call, forward, operands, values, held, copies or {})
            elif effect is Effect.ENTERS and flags & NONFINITE and not flags & MASK:
                values = [*values, *self._origins(made[0], results[0])]
                self._faults.capture(call, None, [], held)
        execution = self.recorder.commit(call, forward, values, results, flags)
        if self._keeps_all:
            self._keep([*made, *written], results)
        if self._breakpoints:
            self._breakpoints.after_op(execution, operands, [*made, *written], self.backend)
            if flags & NONFINITE and written:
                self.recorder.look_for_fault()
        return execution

    def name(self, tensor: Any, role: Role, name: Text, stack: Stack) -> Value:
        """Call the tensor's storage a parameter or a buffer: from now on, a non-finite value in it is damage."""
        with self.recorder.lock:  # The journal must not take the value before its flags are final.
            value = self.operand(tensor, stack, reads=False)
            if role is Role.BUFFER and self.recorder.discontinuous and value.flags & NONFINITE == NEG_INF:
                value.flags |= MASK  # The op that wrote it ran in a gap, and damage does not look like this.
        if value.home.name is None:
            self.add_digest(tensor, value, wait=True)
        value.home.role, value.home.name, value.home.named_from = role, name, value.id
        self.recorder.mark(value, role, stack, name)
        return value

    def add_digest(self, tensor: Any, value: Value, wait: bool = False) -> None:
        """Only with `wait` is a tensor fetched from an accelerator for it."""
        known = value.detail is not None and value.detail.digest is not None
        if self._checks and not known and not value.flags & BLANK and (wait or not value.spec.deferred):
            array = self.backend.to_numpy(tensor)
            if array is not None and not array.dtype.hasobject:
                self.recorder.queue(Digest(value, digest(array)))

    def resized(self, tensors: Sequence[Any]) -> None:
        """Call this before recording an op that may have changed the size of these tensors' storages."""
        for tensor in tensors:
            if (home := self.storage_of(tensor)) is not None:
                home.place = self.backend.place(home())
                home.windows.clear()

    def storage_of(self, tensor: Any) -> Storage | None:
        return self._storages.get(id(self._locate(tensor)[0]))

    def _computed(self, tensor: Any, home: Storage, window: Window, spec: MeasuredSpec) -> Value:
        """One cheap reduction, and a closer look only if that is not finite."""
        if spec.measure is not None and (norm := spec.measure(tensor)) - norm == 0:
            return Value(0, home.id, spec, CHECKED, norm, None, home, window)
        return self._summarised(tensor, home, window, spec)

    def _viewed(self, tensor: Any, operands: list[Value]) -> Value:
        """A view needs no pass over its elements, unless it shows only part of a non-finite tensor."""
        home, window, spec = self._find(tensor)
        base = operands[0] if operands else None
        if base is None or base.home is not home:
            return self._filled_otherwise(tensor, _VIEWS, operands)
        flags, whole = base.flags, spec.size == base.spec.size
        if flags & BLANK:
            return Value(0, home.id, spec, BLANK | VIEW, math.nan, None, home, window)
        if spec.dtype != base.spec.dtype or ((self._profiles or flags & _SUSPECT) and not whole):
            value = self._summarised(tensor, home, window, spec)
            value.flags |= VIEW
        elif flags & PENDING:
            value = Value(0, home.id, spec, PENDING | INHERITS | VIEW, math.nan, None, home, window)
        else:
            detail = base.detail and self._detail_of_view(tensor, spec, base.spec, base.detail)
            value = Value(
                0, home.id, spec, flags & _HEALTH | VIEW, base.norm if whole else math.nan, detail, home, window
            )
        # A view of the very same window cannot be told from its base later on, and the base is the better known.
        if home.windows.setdefault(window, value) is not base:
            self._remember(value)
        return value

    def _detail_of_view(self, tensor: Any, spec: Spec, base: Spec, detail: Detail) -> Detail | None:
        """The same elements have the same statistics. Only their digest depends on their order."""
        if not self._profiles:
            return Detail(detail.counts) if any(detail.counts) else None
        if spec.is_row_major and base.is_row_major:
            return detail
        array = self.backend.to_numpy(tensor)
        return detail._replace(digest=None if array is None else digest(array))

    def _filled_otherwise(self, tensor: Any, effect: Effect, operands: list[Value]) -> Value:
        home, window, spec = self._find(tensor)
        if effect not in (Effect.ALLOCATES, Effect.RECEIVES):
            value = self._summarised(tensor, home, window, spec, entering=effect is Effect.ENTERS)
            home.contents = [value]
            self._remember(value)
            return value
        value = Value(0, home.id, spec, BLANK, math.nan, None, home, window)
        if effect is Effect.ALLOCATES:
            home.contents, home.blank = [value], self.backend.fingerprint(home()) if self._checks else 0
        else:
            home.windows.clear()
            kept = [] if spec.covers_storage else [old for old in home.contents if old.flags & _SUSPECT]
            home.contents, home.blank = [*[*dict.fromkeys([*kept, *operands])][-_MAX_CONTENTS:], value], None
        return value

    def _summarised(
        self, tensor: Any, home: Storage, window: Window, spec: MeasuredSpec, entering: bool = False
    ) -> Value:
        if spec.deferred and self._deferral:
            value = Value(0, home.id, spec, 0, math.nan, None, home, window)
            self._deferral.submit(tensor, value)
            return value
        wanted = self._checks and (is_inexact(spec.dtype) or spec.size == 1 or self._profiles or entering)
        array = self.backend.to_numpy(tensor) if wanted else None
        summary = UNKNOWN if array is None else summarise(array, self._profiles, entering)
        return Value(0, home.id, spec, *summary, home, window)

    def _overwrite(self, value: Value) -> None:
        home = value.home
        home.windows = {value.window: value}
        if value.spec.covers_storage:
            home.contents, home.blank = [value], None
            return
        home.contents.append(value)
        if len(home.contents) > _MAX_CONTENTS:  # Forget the oldest finite write: it cannot be to blame.
            del home.contents[next((i for i, old in enumerate(home.contents) if i and not old.flags & NONFINITE), 1)]
        if home.blank:
            home.blank = self.backend.fingerprint(home())

    def _see(self, tensor: Any, stack: Stack, arrival: Arrival | None = None) -> Value:
        """Summarise a tensor that no recorded op made as it now is."""
        home, window, spec = self._find(tensor)
        familiar = home.contents and home.contents[-1].id >= self.recorder.first_continuous_id and home.blank is None
        value = self._summarised(tensor, home, window, spec, entering=arrival is not None or not familiar)
        arrival = arrival or self._arrival(home, value)
        at = self.recorder.moment(home.exposed if arrival is Arrival.CHANGED and home.exposed else stack)
        parents = self._origins(tensor, value) if arrival is Arrival.ENTERED else tuple(home.contents)
        self.recorder.commit_seen(Seen(value, at, arrival, parents))
        if arrival is Arrival.CHANGED:
            self._overwrite(value)
        elif not home.contents or (spec.covers_storage and home.blank is None):
            home.contents = [value]
        elif arrival is Arrival.RECEIVED and value.flags & _SUSPECT and len(home.contents) < _MAX_CONTENTS:
            home.contents.insert(0, value)
        self._remember(value)
        if self._keeps_all:
            self._keep([tensor], [value])
        return value

    def _origins(self, tensor: Any, value: Value) -> Sequence[Value]:
        """Where bad data came from, if that was NumPy and NumPy is being recorded too."""
        find = self.recorder.find_origins
        is_bad = value.flags & NONFINITE and not value.flags & MASK
        if find is None or not is_bad or getattr(self.backend, "is_numpy", False):
            return ()
        array = self.backend.to_numpy(tensor)
        return () if array is None else find(array)

    def _arrival(self, home: Storage, value: Value) -> Arrival:
        if not home.contents:
            return Arrival.CARRIED if self.recorder.discontinuous else Arrival.ENTERED
        if home.blank is None:
            if home.contents[-1].id < self.recorder.first_continuous_id:
                return Arrival.CARRIED
            if home.contents[-1].flags & BLANK:
                return Arrival.RECEIVED
            explained = not value.flags & NONFINITE or any(old.flags & (NONFINITE | BLANK) for old in home.contents)
            return Arrival.DERIVED if explained else Arrival.CHANGED
        if not home.blank or home.blank != self.backend.fingerprint(home()):
            return Arrival.CHANGED
        return Arrival.UNWRITTEN if value.flags & NONFINITE or len(home.contents) == 1 else Arrival.DERIVED

    def _keep(self, tensors: Sequence[Any], values: Sequence[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            array = None if value.flags & BLANK else self.backend.to_numpy(tensor)
            if array is not None and array.dtype.kind in "biufc":
                self.recorder.queue(Kept(value.id, array.copy()))
        self.recorder.drain()  # Values are too large to let pile up.

    def _find(self, tensor: Any) -> tuple[Storage, Window, MeasuredSpec]:
        buffer, window = self._locate(tensor)
        home = self._storages.get(id(buffer))
        if home is None:
            home = self._adopt(buffer)
        spec = self._specs.get((window[1], home.place)) or self._describe(tensor, window, home)
        return home, spec.window if spec.window[0] == window[0] else window, spec

    def _adopt(self, buffer: Any) -> Storage:
        home = Storage(buffer, self._freed)
        home.id = next(self.recorder.storage_ids)
        home.key = key = id(buffer)
        home.place = self.backend.place(buffer)
        home.windows, home.contents = {}, []
        home.blank = home.exposed = home.role = home.name = None
        self._storages[key] = home
        return home

    def _freed(self, home: Any) -> None:
        self._storages.pop(home.key, None)
        home.windows.clear()  # Its values point back at it, and a cycle would wait for the garbage collector.
        home.contents.clear()
        self.recorder.freed(home.id)

    def _describe(self, tensor: Any, window: Window, home: Storage) -> MeasuredSpec:
        dtype, shape, strides, element_size = self.backend.describe(tensor)
        nbytes, device = home.place
        deferred = self._deferral is not None and self._deferral.takes(tensor)
        measure = self.backend.measure_for(tensor) if self._checks and not self._profiles and not deferred else None
        covers = math.prod(shape) * element_size >= nbytes and (0 not in strides or math.prod(shape) <= 1)
        number = next(self.recorder.ids)
        spec = MeasuredSpec(number, dtype, shape, strides, str(device), nbytes, measure, window, covers, deferred)
        if len(self._specs) >= _MAX_SPECS:
            self._specs.clear()
        self._specs[window[1], home.place] = spec
        return spec

    @staticmethod
    def _remember(value: Value) -> None:
        home = value.home
        if len(home.windows) >= _MAX_WINDOWS:
            home.windows = dict([next(iter(home.windows.items()))])  # The first is the base of the others.
        home.windows[value.window] = value

    def _forget_values(self) -> None:
        for home in list(self._storages.values()):
            home.windows.clear()
            home.name = None
            if self.recorder.discontinuous:  # It may have been filled in the gap.
                home.blank = None
