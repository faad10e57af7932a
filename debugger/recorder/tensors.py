"""Gives each value of a framework's tensors an id and a summary, without keeping any tensor alive."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from numpy.typing import NDArray

from eagerdbg import families
from eagerdbg.log.dtypes import is_inexact
from eagerdbg.log.entries import Spec, Stack, Text
from eagerdbg.log.layout import BLANK, CHECKED, NONFINITE, VIEW, WRITTEN, Arrival, Role
from eagerdbg.modes import Mode
from eagerdbg.recorder import capsules
from eagerdbg.recorder.events import Call, Digest, Evidence, Execution, Kept, Seen, Storage, Value, Window
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import UNKNOWN, digest, summarise

_MAX_WINDOWS = 512  # Remembered for one storage. A data set that is read row by row has no end of them.
_MAX_CONTENTS = 64
_MAX_SPECS = 1 << 14
_SMALL = 1 << 12  # Elements that are cheap to copy just in case.
_THOROUGH_CAPSULES = 3  # At one site. Later ones keep only small ancestors.

Measure = Callable[[Any], float]


class Backend(Protocol):
    """How to look at one framework's tensors. No method may change a tensor or keep one."""

    def locate(self, tensor: Any) -> tuple[Any, Window]:
        """The buffer that it lives in, which must allow weak references, and its window on that buffer."""

    def place(self, buffer: Any) -> tuple[int, Hashable]:
        """The buffer's size in bytes, and its device."""

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...], tuple[int, ...], int]:
        """Its dtype, shape, strides and element size."""

    def measure_for(self, tensor: Any) -> Measure | None:
        """The fastest way to the norm of a floating tensor laid out like this one, or to a lone element's value."""

    def to_numpy(self, tensor: Any) -> NDArray[Any] | None:
        """Its elements, valid until the program's next op."""

    def rebuild(self, buffer: Any, window: Window) -> Any:
        """A tensor for a window that `locate` gave, or None."""

    def fingerprint(self, buffer: Any) -> int:
        """A cheap hash of the buffer's bytes, or 0."""


class Effect(Enum):
    COMPUTES = "computes"
    VIEWS = "views"  # Its results are windows on its first operand.
    ALLOCATES = "allocates"  # Its results are uninitialised.
    ENTERS = "enters"  # It brings data in from outside.


_COMPUTES = Effect.COMPUTES  # Looking up a member of an enum is slow.


@dataclass(slots=True, eq=False)
class MeasuredSpec(Spec):
    measure: Measure | None
    covers_storage: bool


class Tensors:
    def __init__(self, recorder: Recorder, backend: Backend) -> None:
        self.recorder = recorder
        self.backend = backend
        self._storages: dict[int, Storage] = {}
        self._specs: dict[Hashable, MeasuredSpec] = {}
        self._faults: Counter[int] = Counter()  # By site.
        self._locate = backend.locate
        self._checks = recorder.mode.checks_health
        self._profiles = recorder.mode.profiles
        self._keeps_all = recorder.mode is Mode.FULL_TENSOR
        recorder.on_discontinuity.append(self._forget_values)

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        """The tensor's current value. Call it before the op runs; `reads` is false if only its shape matters."""
        buffer, window = self._locate(tensor)
        home = self._storages.get(id(buffer))
        if home is not None and (value := home.windows.get(window)) is not None:
            return value
        if home is not None and home.blank is not None and home.contents and not reads:
            return home.contents[0]
        return self._see(tensor, stack)

    def copy_ahead(self, call: Call, tensors: Sequence[Any], values: Sequence[Value]) -> dict[Value, Any] | None:
        """Before an in-place op: copies of the operands that a capsule would need, where that is worth its cost."""
        if not self._checks:
            return None
        if call.site.id in self._faults:
            limit = capsules.MAX_ELEMENTS
        elif call.operation.name in families.SINGULAR and call.site.phase != "optimizer":
            limit = _SMALL
        else:
            return None
        array = self.backend.to_numpy(tensors[0]) if values and values[0].spec.size <= limit else None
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
        if flags & NONFINITE and effect is _COMPUTES and _new_kinds(call, values, flags):
            self._examine_fault(call, operands, values, [*made, *written], results, flags, forward, copies)
        execution = self.recorder.commit(call, forward, values, results, flags)
        if self._keeps_all:
            self._keep([*made, *written], results)
        return execution

    def name(self, tensor: Any, role: Role, name: Text, stack: Stack) -> Value:
        """Call the tensor's storage a parameter or a buffer: from now on, a non-finite value in it is damage."""
        value = self.operand(tensor, stack, reads=False)
        if value.home.name is None:
            self.add_digest(tensor, value)
        value.home.role, value.home.name, value.home.named_from = role, name, value.id
        self.recorder.mark(value, role, stack, name)
        return value

    def add_digest(self, tensor: Any, value: Value) -> None:
        known = value.detail is not None and value.detail.digest is not None
        if self._checks and not known and not value.flags & BLANK:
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

    def _view(self, tensor: Any, base: Value, spec: Spec) -> Value:
        whole = spec.size == base.spec.size
        same_numbers = spec.dtype == base.spec.dtype and (whole or not base.flags & NONFINITE)
        if same_numbers and not self._profiles:
            detail = base.detail and base.detail._replace(digest=None) if base.flags & NONFINITE else None
            flags = base.flags & (CHECKED | NONFINITE) | VIEW
            return Value(0, base.storage, spec, flags, base.norm if whole else math.nan, detail, base.home)
        value = self._summarised(tensor, base.home, spec)
        value.flags |= VIEW
        return value

    def _summarised(self, tensor: Any, home: Storage, spec: Spec, entering: bool = False) -> Value:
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

    def _see(self, tensor: Any, stack: Stack, changed: bool = False) -> Value:
        """Summarise a tensor that no recorded op made as it now is."""
        buffer, window, home, spec = self._find(tensor)
        familiar = home.contents and home.contents[-1].id >= self.recorder.first_continuous_id and home.blank is None
        value = self._summarised(tensor, home, spec, entering=changed or not familiar)
        arrival = Arrival.CHANGED if changed else self._arrival(buffer, home, value)
        at = self.recorder.moment(home.exposed if arrival is Arrival.CHANGED and home.exposed else stack)
        self.recorder.commit_seen(Seen(value, at, arrival, tuple(home.contents)))
        if arrival is Arrival.CHANGED:
            self._overwrite(buffer, home, value, spec.covers_storage)
        elif not home.contents or (spec.covers_storage and home.blank is None):
            home.contents = [value]
        self._remember(home, window, value)
        if self._keeps_all:
            self._keep([tensor], [value])
        return value

    def _arrival(self, buffer: Any, home: Storage, value: Value) -> Arrival:
        if not home.contents:
            return Arrival.CARRIED if self.recorder.discontinuous else Arrival.ENTERED
        if home.contents[-1].id < self.recorder.first_continuous_id:
            return Arrival.CARRIED
        if home.blank is None:
            explained = not value.flags & NONFINITE or any(old.flags & NONFINITE for old in home.contents)
            return Arrival.DERIVED if explained else Arrival.CHANGED
        if not home.blank or home.blank != self.backend.fingerprint(buffer):
            return Arrival.CHANGED
        return Arrival.UNWRITTEN if value.flags & NONFINITE or len(home.contents) == 1 else Arrival.DERIVED

    def _examine_fault(
        self,
        call: Call,
        operands: Sequence[Any],
        values: list[Value],
        tensors: list[Any],
        results: list[Value],
        flags: int,
        forward: Execution | None,
        copies: dict[Value, Any] | None,
    ) -> None:
        """Before the op takes the blame, make sure that nothing has written to its operands unseen."""
        overwritten = {result.home for result in results if result.flags & WRITTEN}
        arrays = [
            (copies or {}).get(value) if value.home in overwritten else self.backend.to_numpy(tensor)
            for tensor, value in zip(operands, values, strict=True)
        ]
        for position, (value, array) in enumerate(zip(values, arrays, strict=True)):
            unexpected = array is not None and value.flags & CHECKED and summarise(array)[0] & NONFINITE & ~value.flags
            if unexpected and value.home not in overwritten:
                values[position] = self._see(operands[position], call.site.stack, changed=True)
        if call.operation.name not in families.MOVES and _new_kinds(call, values, flags):
            self._add_capsule(call, forward, list(zip(values, arrays, strict=True)), tensors, results)

    def _add_capsule(
        self,
        call: Call,
        forward: Execution | None,
        operands: list[tuple[Value, Any]],
        tensors: list[Any],
        results: list[Value],
    ) -> None:
        slot = next(slot for slot, result in enumerate(results) if result.flags & NONFINITE)
        lane = [operands[i] for i in families.lane_operands(call.site.op_type, len(operands), len(results), slot)]
        result = self.backend.to_numpy(tensors[slot])
        if result is None:
            return
        capsule = capsules.make_capsule((results[slot], result), lane)
        self._faults[call.site.id] += 1
        limit = capsules.MAX_ELEMENTS if self._faults[call.site.id] <= _THOROUGH_CAPSULES else 16 * _SMALL
        for value in capsules.ancestors([value for value, _ in lane], forward, list(self.recorder.recent)):
            if value.spec.size <= limit and capsule.nbytes < capsules.MAX_CAPSULE_BYTES:
                array = self._fetch(value)
                capsule.values += [] if array is None else [Kept(value.id, array)]
        self.recorder.queue(Evidence(capsule, results[slot]))

    def _fetch(self, value: Value) -> NDArray[Any] | None:
        """The value's elements, if its storage is alive and has not been written since."""
        buffer = value.home()
        window = next((window for window, known in value.home.windows.items() if known is value), None)
        tensor = None if buffer is None or window is None else self.backend.rebuild(buffer, window)
        array = None if tensor is None else self.backend.to_numpy(tensor)
        return None if array is None else array.copy()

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
        measure = self.backend.measure_for(tensor) if self._checks and not self._profiles else None
        covers = math.prod(shape) * element_size >= nbytes and (0 not in strides or math.prod(shape) <= 1)
        spec = MeasuredSpec(next(self.recorder.ids), dtype, shape, strides, str(device), nbytes, measure, covers)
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
            home.blank = home.name = None


def _new_kinds(call: Call, operands: Sequence[Value], result_flags: int) -> int:
    known = call.operation.constants
    for value in operands:
        known |= value.flags
    return result_flags & NONFINITE & ~known
