"""Gives each value of a framework's tensors an id and a summary, without keeping any tensor alive."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.entries import Spec, Stack, Text
from eagerdbg.log.layout import BLANK, CHECKED, MASK, NEG_INF, NONFINITE, VIEW, WRITTEN, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.recorder.backend import Backend, Deferral, Measure
from eagerdbg.recorder.damage import is_fresh_fault
from eagerdbg.recorder.events import INHERITS, PENDING, Call, Digest, Execution, Kept, Seen, Storage, Value, Window
from eagerdbg.recorder.faults import MEDIUM, SMALL, Faults, Held
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import UNKNOWN, digest, summarise

__all__ = ["Backend", "Effect", "Measure", "Tensors"]

_MAX_WINDOWS = 512  # Remembered for one storage. A data set that is read row by row has no end of them.
_MAX_CONTENTS = 64
_MAX_SPECS = 1 << 14


class Effect(Enum):
    COMPUTES = "computes"
    VIEWS = "views"  # Its results are windows on its first operand.
    ALLOCATES = "allocates"  # Its results are uninitialised.
    ENTERS = "enters"  # It brings data in from outside.
    RECEIVES = "receives"  # Other processes fill its results, some time after it returns.


_COMPUTES = Effect.COMPUTES  # Looking up a member of an enum is slow.


@dataclass(slots=True, eq=False)
class MeasuredSpec(Spec):
    measure: Measure | None
    covers_storage: bool
    deferred: bool


class Tensors:
    def __init__(self, recorder: Recorder, backend: Backend, deferral: Deferral | None = None) -> None:
        self.recorder = recorder
        self.backend = backend
        self._storages: dict[int, Storage] = {}
        self._specs: dict[Hashable, MeasuredSpec] = {}
        self._deferral = deferral if recorder.mode.checks_health and not recorder.mode.profiles else None
        self._faults = Faults(recorder, backend)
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
        if (
            home is not None
            and not reads
            and home.contents
            and (home.blank is not None or home.contents[-1].flags & BLANK)
        ):
            return home.contents[-1 if home.blank is None else 0]  # It is too early to look at the elements.
        return self._see(tensor, stack)

    def enter(self, tensor: Any, stack: Stack) -> None:
        """Note that the tensor comes from outside at this place, such as a batch from a worker process."""
        if self.storage_of(tensor) is None:
            self._see(tensor, stack, Arrival.ENTERED)

    def copy_ahead(self, call: Call, tensors: Sequence[Any], values: Sequence[Value]) -> dict[Value, Any] | None:
        """Before an in-place op: copies of the operands that a capsule would need, where that is worth its cost."""
        if not (self._checks and values):
            return None
        limit = self._faults.copy_limit(
            call, SMALL if self._deferral is None or not _is_deferred(values[0]) else MEDIUM
        )
        if not 0 < values[0].spec.size <= limit:
            return None
        if self._deferral and _is_deferred(values[0]):
            return {values[0]: self._deferral.copy(tensors[0])}
        array = self.backend.to_numpy(tensors[0])
        return None if array is None else {values[0]: array.copy()}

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
            value = self._made(tensor) if effect is _COMPUTES else self._made_without_arithmetic(tensor, effect, values)
            flags |= value.flags
            results.append(value)
        for tensor in written:
            value = self._made(tensor, True)
            flags |= value.flags
            results.append(value)
        if flags & (NONFINITE | PENDING) and effect is _COMPUTES:
            self._gather_evidence(call, forward, operands, values, [*made, *written], results, flags, copies or {})
        elif flags & NONFINITE and effect is Effect.ENTERS:
            values = [*values, *self._origins(made[0], results[0])]
            if not flags & MASK:
                self._faults.capture(call, None, [], [Held(results[0], made[0])])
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
        if self._checks and not known and not value.flags & BLANK and (wait or not _is_deferred(value)):
            array = self.backend.to_numpy(tensor)
            if array is not None and not array.dtype.hasobject:
                self.recorder.queue(Digest(value, digest(array)))

    def resized(self, tensors: Sequence[Any]) -> None:
        """Call this before recording an op that may have changed the size of these tensors' storages."""
        for tensor in tensors:
            if (home := self.storage_of(tensor)) is not None:
                home.place = self.backend.place(home())

    def storage_of(self, tensor: Any) -> Storage | None:
        return self._storages.get(id(self._locate(tensor)[0]))

    def _made(self, tensor: Any, in_place: bool = False) -> Value:
        """The hot path: one cheap reduction, and a closer look only if that is not finite."""
        buffer, window = self._locate(tensor)
        home = self._storages.get(id(buffer))
        if home is None:
            home = self._adopt(buffer)
        spec = self._specs.get((window[1], home.place)) or self._describe(tensor, window, home)
        if spec.measure is not None and (norm := spec.measure(tensor)) - norm == 0:
            value = Value(0, home.id, spec, CHECKED, norm, None, home)
        else:
            value = self._summarised(tensor, home, spec)
        if in_place:
            value.flags |= WRITTEN
            self._overwrite(buffer, home, value, spec.covers_storage)
        elif not home.contents:
            home.contents.append(value)
        home.windows[window] = value
        return value

    def _made_without_arithmetic(self, tensor: Any, effect: Effect, operands: list[Value]) -> Value:
        buffer, window, home, spec = self._find(tensor)
        if effect is Effect.ALLOCATES:
            value = Value(0, home.id, spec, BLANK, math.nan, None, home)
            home.contents = [value]
            home.blank = self.backend.fingerprint(buffer) if self._checks else 0
            return value
        if effect is Effect.RECEIVES:
            value = Value(0, home.id, spec, BLANK, math.nan, None, home)
            home.windows.clear()
            kept = [] if spec.covers_storage else [old for old in home.contents if old.flags & (NONFINITE | PENDING)]
            home.contents, home.blank = [*[*dict.fromkeys([*kept, *operands])][-_MAX_CONTENTS:], value], None
            return value
        if effect is Effect.ENTERS or not operands or operands[0].home is not home:
            value = self._summarised(tensor, home, spec, entering=effect is Effect.ENTERS)
            home.contents = [value]
        elif operands[0].flags & BLANK:
            return Value(0, home.id, spec, BLANK | VIEW, math.nan, None, home)
        else:
            value = self._view(tensor, operands[0], spec)
            if home.windows.get(window) is operands[0]:
                return value  # The two tensors cannot be told apart from now on, and the older is the better known.
        self._remember(home, window, value)
        return value

    def _view(self, tensor: Any, base: Value, spec: MeasuredSpec) -> Value:
        whole = spec.size == base.spec.size
        same_numbers = spec.dtype == base.spec.dtype and (whole or not base.flags & NONFINITE)
        if base.flags & PENDING:
            if whole and same_numbers:
                return Value(0, base.storage, spec, PENDING | INHERITS | VIEW, math.nan, None, base.home)
        elif same_numbers and not self._profiles:
            detail = base.detail and base.detail._replace(digest=None) if base.flags & NONFINITE else None
            flags = base.flags & (CHECKED | NONFINITE) | VIEW
            return Value(0, base.storage, spec, flags, base.norm if whole else math.nan, detail, base.home)
        value = self._summarised(tensor, base.home, spec)
        value.flags |= VIEW
        return value

    def _summarised(self, tensor: Any, home: Storage, spec: MeasuredSpec, entering: bool = False) -> Value:
        if spec.deferred and self._deferral:
            value = Value(0, home.id, spec, 0, math.nan, None, home)
            self._deferral.submit(tensor, value)
            return value
        wanted = self._checks and (is_inexact(spec.dtype) or spec.size == 1 or self._profiles or entering)
        array = self.backend.to_numpy(tensor) if wanted else None
        summary = UNKNOWN if array is None else summarise(array, self._profiles, entering)
        return Value(0, home.id, spec, *summary, home)

    def _overwrite(self, buffer: Any, home: Storage, value: Value, whole: bool) -> None:
        home.windows.clear()
        if whole:
            home.contents, home.blank = [value], None
            return
        home.contents.append(value)
        if len(home.contents) > _MAX_CONTENTS:  # Forget the oldest finite write: it cannot be to blame.
            del home.contents[next((i for i, old in enumerate(home.contents) if i and not old.flags & NONFINITE), 1)]
        if home.blank:
            home.blank = self.backend.fingerprint(buffer)

    def _see(self, tensor: Any, stack: Stack, arrival: Arrival | None = None) -> Value:
        """Summarise a tensor that no recorded op made as it now is."""
        buffer, window, home, spec = self._find(tensor)
        familiar = home.contents and home.contents[-1].id >= self.recorder.first_continuous_id and home.blank is None
        value = self._summarised(tensor, home, spec, entering=arrival is not None or not familiar)
        arrival = arrival or self._arrival(buffer, home, value)
        at = self.recorder.moment(home.exposed if arrival is Arrival.CHANGED and home.exposed else stack)
        parents = self._origins(tensor, value) if arrival is Arrival.ENTERED else tuple(home.contents)
        self.recorder.commit_seen(Seen(value, at, arrival, parents))
        if arrival is Arrival.CHANGED:
            self._overwrite(buffer, home, value, spec.covers_storage)
        elif not home.contents or (spec.covers_storage and home.blank is None):
            home.contents = [value]
        elif arrival is Arrival.RECEIVED and value.flags & (NONFINITE | PENDING) and len(home.contents) < _MAX_CONTENTS:
            home.contents.insert(0, value)
        self._remember(home, window, value)
        if self._keeps_all:
            self._keep([tensor], [value])
        return value

    def _origins(self, tensor: Any, value: Value) -> Sequence[Value]:
        """Where bad data came from, if that was NumPy and NumPy is being recorded too."""
        find = self.recorder.find_origins
        if (
            find is None
            or not value.flags & NONFINITE
            or value.flags & MASK
            or getattr(self.backend, "is_numpy", False)
        ):
            return ()
        array = self.backend.to_numpy(tensor)
        return () if array is None else find(array)

    def _arrival(self, buffer: Any, home: Storage, value: Value) -> Arrival:
        if not home.contents:
            return Arrival.CARRIED if self.recorder.discontinuous else Arrival.ENTERED
        if home.blank is None:
            if home.contents[-1].id < self.recorder.first_continuous_id:
                return Arrival.CARRIED
            if home.contents[-1].flags & BLANK:
                return Arrival.RECEIVED
            explained = not value.flags & NONFINITE or any(old.flags & (NONFINITE | BLANK) for old in home.contents)
            return Arrival.DERIVED if explained else Arrival.CHANGED
        if not home.blank or home.blank != self.backend.fingerprint(buffer):
            return Arrival.CHANGED
        return Arrival.UNWRITTEN if value.flags & NONFINITE or len(home.contents) == 1 else Arrival.DERIVED

    def _gather_evidence(
        self,
        call: Call,
        forward: Execution | None,
        operands: Sequence[Any],
        values: list[Value],
        tensors: list[Any],
        results: list[Value],
        flags: int,
        copies: dict[Value, Any],
    ) -> None:
        if not flags & PENDING and not is_fresh_fault(call, values, flags, moves_count=True):
            return
        overwritten = {result.home for result in results if result.flags & WRITTEN}
        intact = [None if value.home in overwritten else each for each, value in zip(operands, values, strict=True)]
        held_results = list(map(Held, results, tensors))
        if flags & PENDING and self._deferral:
            held = [Held(value, copies.get(value, each)) for value, each in zip(values, intact, strict=True)]
            self._faults.anticipate(call, self._deferral, held, held_results)
            return
        arrays = [None if tensor is None else self.backend.to_numpy(tensor) for tensor in intact]
        # Before the op takes the blame, make sure that nothing has written to its operands unseen.
        for position, (value, array) in enumerate(zip(values, arrays, strict=True)):
            if array is not None and value.flags & CHECKED and summarise(array)[0] & NONFINITE & ~value.flags:
                values[position] = self._see(operands[position], call.site.stack, Arrival.CHANGED)
        if is_fresh_fault(call, values, flags):
            kept = [(value, copies.get(value, array)) for value, array in zip(values, arrays, strict=True)]
            self._faults.capture(call, forward, kept, held_results)

    def _keep(self, tensors: Sequence[Any], values: Sequence[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            array = None if value.flags & BLANK else self.backend.to_numpy(tensor)
            if array is not None and array.dtype.kind in "biufc":
                self.recorder.queue(Kept(value.id, array.copy()))
        self.recorder.drain()  # Values are too large to let pile up.

    def _find(self, tensor: Any) -> tuple[Any, Window, Storage, MeasuredSpec]:
        buffer, window = self._locate(tensor)
        home = self._storages.get(id(buffer))
        if home is None:
            home = self._adopt(buffer)
        return buffer, window, home, self._specs.get((window[1], home.place)) or self._describe(tensor, window, home)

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
        spec = MeasuredSpec(number, dtype, shape, strides, str(device), nbytes, measure, covers, deferred)
        if len(self._specs) >= _MAX_SPECS:
            self._specs.clear()
        self._specs[window[1], home.place] = spec
        return spec

    @staticmethod
    def _remember(home: Storage, window: Window, value: Value) -> None:
        if len(home.windows) >= _MAX_WINDOWS:
            home.windows = dict([next(iter(home.windows.items()))])  # The first is the base of the others.
        home.windows[window] = value

    def _forget_values(self) -> None:
        for home in list(self._storages.values()):
            home.windows.clear()
            home.name = None
            if self.recorder.discontinuous:  # It may have been filled in the gap.
                home.blank = None


def _is_deferred(value: Value) -> bool:
    return isinstance(value.spec, MeasuredSpec) and value.spec.deferred
