"""What an adapter talks to: it gives an op's operands and results their values, and records the op."""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import Any

from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.entries import Detail, Spec, Stack, Text
from eagerdbg.log.layout import (
    BLANK,
    CHECKED,
    HEALTH,
    MASK,
    MAX_OPERANDS,
    NEG_INF,
    NONFINITE,
    VIEW,
    WRITTEN,
    Arrival,
    Role,
)
from eagerdbg.modes import Mode
from eagerdbg.recorder.arrivals import Arrivals
from eagerdbg.recorder.backend import Backend, Deferral
from eagerdbg.recorder.events import Call, Digest, Execution, Kept
from eagerdbg.recorder.faults import MEDIUM, Faults, Held
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.storages import MAX_CONTENTS, Storages
from eagerdbg.recorder.summaries import digest, look_closer
from eagerdbg.recorder.values import INHERITS, PENDING, SUSPECT, MeasuredSpec, Storage, Value, Window


class Effect(Enum):
    COMPUTES = "computes"
    VIEWS = "views"  # Its results are windows on its first operand.
    ALLOCATES = "allocates"  # Its results are uninitialised.
    ENTERS = "enters"  # It brings data in from outside.
    ATTACHES = "attaches"  # It puts a tensor on a storage that a file, a worker or `deepcopy` has filled.
    RECEIVES = "receives"  # Other processes fill its results, some time after it returns.


_COMPUTES, _VIEWS = Effect.COMPUTES, Effect.VIEWS  # Looking up a member of an enum is slow.


class Tensors:
    def __init__(self, recorder: Recorder, backend: Backend, deferral: Deferral | None = None) -> None:
        deferral = deferral if recorder.mode.checks_health and not recorder.mode.profiles else None
        if deferral is not None:
            recorder.deferrals.append(deferral)
        self.recorder = recorder
        self.backend = backend
        self.storages = Storages(recorder, backend, deferral)
        self._arrivals = Arrivals(recorder, backend, self.storages)
        self._faults = Faults(recorder, backend, deferral, partial(self._see, arrival=Arrival.CHANGED))
        self.copy_ahead = self._faults.copy_ahead
        self._homes = self.storages.known
        self._digested: deque[int] = deque(maxlen=8)  # The latest. Some inputs are the same in every step.
        self._checks = recorder.mode.checks_health
        self._profiles = recorder.mode.profiles
        self._keeps_all = recorder.mode is Mode.FULL_TENSOR
        self.looks_at_every_op = self._keeps_all or recorder.breakpoints is not None

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        """The tensor's current value. Call it before the op runs; `reads` is false if only its shape matters."""
        buffer, window = self.backend.locate(tensor)
        home = self._homes.get(id(buffer))
        if home is not None:
            if (value := home.find(window)) is not None:
                return value
            if not reads and home.contents:
                unfilled = home.contents[-1 if home.blank is None else 0]
                if unfilled.flags & BLANK:  # It is too early to look at the elements.
                    return unfilled
        return self._see(tensor, stack)

    def enter(self, tensor: Any, stack: Stack) -> None:
        """Note that the tensor comes from outside at this place, such as a batch from a worker process."""
        if self.storages.home_of(tensor) is None:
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
            results.append(value := self.made(tensor, effect, values))
            flags |= value.flags
        for tensor in written:
            results.append(value := self.written(tensor, values[0] if values and tensor is operands[0] else None))
            flags |= value.flags
        tensors = [*made, *written]
        while len(results) > MAX_OPERANDS:  # Those past the format's limit are seen afresh when they are used.
            tensors.pop()
            results.pop().disown()
        return self.conclude(call, effect, operands, values, tensors, results, flags, forward, copies)

    def made(self, tensor: Any, effect: Effect, operands: list[Value]) -> Value:
        """The value of a tensor that an op has returned."""
        home, window, spec = self.storages.find(tensor)
        if effect is _COMPUTES:
            value = self._computed(tensor, home, window, spec)
            if home.contents:
                home.remember(value)
            else:
                home.main, home.contents = value, (value,)
            return value
        if effect is _VIEWS and operands and operands[0].home is home:
            return self._viewed(tensor, operands[0], window, spec)
        if effect in (Effect.ALLOCATES, Effect.RECEIVES):
            return self._unfilled(Value(0, home.id, spec, BLANK, math.nan, None, home, window), effect, operands)
        attaches = effect is Effect.ATTACHES
        entering = effect is Effect.ENTERS or (attaches and is_inexact(spec.dtype))  # It may be a mask.
        # As a rule the program has just waited for its device, to copy this there. Only `deepcopy` has not.
        value = self.storages.summarised(tensor, home, window, spec, entering, wait=entering and spec.size <= MEDIUM)
        if not (home.contents and attaches and spec.dtype == "uint8"):  # Copying a storage takes its bytes.
            home.contents = (value,)
        home.remember(value)
        return value

    def written(self, tensor: Any, old: Value | None) -> Value:
        """The value of a tensor that an op has written in place. `old` is the one before, if that was an operand."""
        if old is not None and old.spec.measure is not None and old.home.main is not None:  # It is where it was.
            value = self._computed(tensor, old.home, old.window, old.spec)
        else:
            value = self._computed(tensor, *self.storages.find(tensor))
        value.flags |= WRITTEN
        self.storages.overwrite(value)
        return value

    def conclude(
        self,
        call: Call,
        effect: Effect,
        operands: Sequence[Any],
        values: list[Value],
        tensors: Sequence[Any],
        results: Sequence[Value],
        flags: int,
        forward: Execution | None,
        copies: dict[Value, Any] | None,
    ) -> Execution:
        """The end of `record`. It only commits the op, unless `flags` are SUSPECT or `looks_at_every_op` is set."""
        if flags & SUSPECT:
            if effect is _COMPUTES and self._faults.may_be_fresh(call, forward, values, results, flags):
                self._faults.examine(call, forward, operands, values, [*map(Held, results, tensors)], flags, copies)
            elif effect is Effect.ENTERS and flags & NONFINITE and not flags & MASK:
                values = [*values, *self._arrivals.origins(tensors[0], results[0])]
                self._faults.capture(call, None, [], [*map(Held, results, tensors)])
            elif effect is Effect.ATTACHES:
                values = [*values, *self._arrivals.originals(results[0])]
        execution = self.recorder.backlog.commit(call, forward, values, results, flags)
        if self._keeps_all:
            self._keep(tensors, results)
        if self.recorder.breakpoints:
            self.recorder.breakpoints.after_op(execution, operands, list(tensors), self.backend)
            if flags & NONFINITE and flags & WRITTEN:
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
        known = value.id in self._digested or (value.detail is not None and value.detail.digest is not None)
        if self._checks and not known and not value.flags & BLANK and (wait or not value.spec.deferred):
            array = self.backend.to_numpy(tensor)
            if array is not None and not array.dtype.hasobject:
                self.recorder.queue(Digest(value, digest(array)))
                self._digested.append(value.id)

    def _computed(self, tensor: Any, home: Storage, window: Window, spec: MeasuredSpec) -> Value:
        """One cheap reduction, and a closer look only if that is not finite."""
        if (measure := spec.measure) is not None:
            norm = measure(tensor)
            if norm - norm == 0:
                return Value(0, home.id, spec, CHECKED, norm, None, home, window)
            elements = self.backend.flatten(tensor)
            if elements is not None and (summary := look_closer(elements, norm)):
                return Value(0, home.id, spec, *summary, home, window)
        return self.storages.summarised(tensor, home, window, spec)

    def _viewed(self, tensor: Any, base: Value, window: Window, spec: MeasuredSpec) -> Value:
        """A view needs no pass over its elements, unless it shows only part of a non-finite tensor."""
        home, flags, whole = base.home, base.flags, spec.size == base.spec.size
        if flags & BLANK:
            return Value(0, home.id, spec, BLANK | VIEW, math.nan, None, home, window)
        if spec.dtype != base.spec.dtype or (not whole and (self._profiles or flags & SUSPECT)):
            value = self.storages.summarised(tensor, home, window, spec)
            value.flags |= VIEW
        elif flags & PENDING:
            value = Value(0, home.id, spec, PENDING | INHERITS | VIEW, math.nan, None, home, window)
        else:
            detail = base.detail and self._detail_of_view(tensor, spec, base.spec, base.detail)
            norm = base.norm if whole else math.nan
            value = Value(0, home.id, spec, flags & HEALTH | VIEW, norm, detail, home, window)
        # A view of the very same window cannot be told from its base later on, and the base is the better known.
        if window != base.window or home.find(window) is not base:
            home.remember(value)
        return value

    def _detail_of_view(self, tensor: Any, spec: Spec, base: Spec, detail: Detail) -> Detail | None:
        """The same elements have the same statistics. Only their digest depends on their order."""
        if not self._profiles:
            return Detail(detail.counts) if any(detail.counts) else None
        if spec.is_row_major and base.is_row_major:
            return detail
        array = self.backend.to_numpy(tensor)
        return detail._replace(digest=None if array is None else digest(array))

    def _unfilled(self, value: Value, effect: Effect, operands: list[Value]) -> Value:
        home = value.home
        if effect is Effect.ALLOCATES:
            is_readable = self._checks and not value.spec.deferred
            home.contents, home.blank = (value,), self.backend.fingerprint(home()) if is_readable else 0
        else:
            home.forget()
            kept = [] if value.spec.covers_storage else [old for old in home.contents if old.flags & SUSPECT]
            home.contents, home.blank = (*[*dict.fromkeys([*kept, *operands])][-MAX_CONTENTS:], value), None
        return value

    def _see(self, tensor: Any, stack: Stack, arrival: Arrival | None = None) -> Value:
        value = self._arrivals.see(tensor, stack, arrival)
        if self._keeps_all:
            self._keep([tensor], [value])
        return value

    def _keep(self, tensors: Sequence[Any], values: Sequence[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            array = None if value.flags & BLANK else self.backend.to_numpy(tensor)
            if array is not None and array.dtype.kind in "biufc":
                self.recorder.queue(Kept(value.id, array.copy()))
        self.recorder.drain()  # Values are too large to let pile up.
