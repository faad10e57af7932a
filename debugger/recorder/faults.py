"""Gathers the values for a capsule when an op makes a NaN or an infinity, or may turn out to have."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagerdbg import families
from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import CHECKED, NAN, NONFINITE, WRITTEN
from eagerdbg.recorder import capsules
from eagerdbg.recorder.backend import Backend, Deferral
from eagerdbg.recorder.damage import is_fresh_fault
from eagerdbg.recorder.events import INPUTS, OUTPUTS, Call, Capsule, Evidence, Execution, Kept
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.summaries import summarise
from eagerdbg.recorder.values import PENDING, Value

SMALL = 1 << 12  # Elements that are cheap to copy just in case.
MEDIUM = 1 << 16  # The same on an accelerator, where the launch costs more than the copy.
_MAX_HISTORY = 1 << 13
_MAX_CANDIDATES = 256
_THOROUGH_CAPSULES = 3  # At one site. Later ones keep only small ancestors.


class Held(NamedTuple):
    """A value with its tensor, or with None where the op has destroyed that."""

    value: Value
    tensor: Any


class Faults:
    def __init__(
        self, recorder: Recorder, backend: Backend, deferral: Deferral | None, see_again: Callable[[Any, Stack], Value]
    ) -> None:
        self._recorder = recorder
        self._backend = backend
        self._deferral = deferral
        self._see_again = see_again
        self._counts: Counter[int] = Counter()  # By site.

    def copy_ahead(self, call: Call, tensors: Sequence[Any], values: Sequence[Value]) -> dict[Value, Any] | None:
        """Before an in-place op: a copy of the operand that it will destroy, where that is worth its cost."""
        if (
            not values
            or not self._recorder.mode.checks_health
            or not 0 < values[0].spec.size <= self._copy_limit(call, values[0])
        ):
            return None
        if self._deferral and values[0].spec.deferred:
            return {values[0]: self._deferral.copy(tensors[0])}
        array = self._backend.to_numpy(tensors[0])
        return None if array is None else {values[0]: array.copy()}

    def may_be_fresh(
        self, call: Call, forward: Execution | None, operands: list[Value], results: Sequence[Value], flags: int
    ) -> bool:
        """Whether an op with non-finite or pending results may have done more than pass on what it was given."""
        return (
            bool(flags & PENDING)
            or is_fresh_fault(call, operands, flags, moves_count=True)
            or self._hides_behind_nans(call, forward, operands, results[0])
        )

    def examine(
        self,
        call: Call,
        forward: Execution | None,
        operands: Sequence[Any],
        values: list[Value],
        results: list[Held],
        flags: int,
        copies: dict[Value, Any] | None,
    ) -> None:
        """After an op whose fault may be fresh. Operands found to have changed are replaced."""
        hidden, copies = self._hides_behind_nans(call, forward, values, results[0].value), copies or {}
        overwritten = {result.value.home for result in results if result.value.flags & WRITTEN}
        intact = [None if value.home in overwritten else each for each, value in zip(operands, values, strict=True)]
        if flags & PENDING and self._deferral:
            held = [Held(value, copies.get(value, each)) for value, each in zip(values, intact, strict=True)]
            self._anticipate(call, self._deferral, held, results)
            return
        arrays = [None if tensor is None else self._backend.to_numpy(tensor) for tensor in intact]
        # Before the op takes the blame, make sure that nothing has written to its operands unseen.
        for position, (value, array) in enumerate(zip(values, arrays, strict=True)):
            if array is not None and value.flags & CHECKED and summarise(array)[0] & NONFINITE & ~value.flags:
                values[position] = self._see_again(operands[position], call.site.stack)
        if hidden or is_fresh_fault(call, values, flags):
            kept = [(value, copies.get(value, array)) for value, array in zip(values, arrays, strict=True)]
            self.capture(call, forward, kept, results)

    def _copy_limit(self, call: Call, value: Value) -> int:
        """How large an operand is worth copying before it is known whether the op is at fault."""
        if call.site.id in self._counts or call.site.id in self._recorder.journal.late_faults:
            return capsules.MAX_ELEMENTS
        if call.operation.name in families.SINGULAR and call.site.phase != "optimizer":
            return MEDIUM if value.spec.deferred else SMALL
        return 0

    def capture(
        self,
        call: Call,
        forward: Execution | None,
        operands: Sequence[tuple[Value, NDArray[Any] | None]],
        results: Sequence[Held],
    ) -> None:
        slot = next(slot for slot, result in enumerate(results) if result.value.flags & NONFINITE)
        lane = [operands[i] for i in families.lane_operands(call.site.op_type, len(operands), len(results), slot)]
        result, array = results[slot].value, self._backend.to_numpy(results[slot].tensor)
        if array is None:
            return
        capsule = capsules.make_capsule((result, array), lane)
        self._counts[call.site.id] += 1
        if call.operation.name not in families.MOVES:  # Of `where`, all that is asked is which operand it chose.
            thorough = self._counts[call.site.id] <= _THOROUGH_CAPSULES
            own = [value for value, _ in lane]
            self._add_ancestors(capsule, own, forward, capsules.MAX_ELEMENTS if thorough else MEDIUM)
        self._recorder.queue(Evidence(lambda: capsule, result))

    def _add_ancestors(self, capsule: Capsule, own: list[Value], forward: Execution | None, limit: int) -> None:
        if forward is not None:
            history = [*self._recorder.forward_history()][-_MAX_HISTORY:] or list(self._recorder.backlog.recent)
            self._add_living(capsule, chain(forward[INPUTS], capsules.ancestors(forward[INPUTS], history)), limit)
        self._add_living(capsule, capsules.ancestors(own, list(self._recorder.backlog.recent)), limit)

    def _anticipate(self, call: Call, deferral: Deferral, operands: Sequence[Held], results: Sequence[Held]) -> None:
        """The summary is not in yet. Copy on the device, and fetch the copies only if it shows a fault."""
        limit = self._copy_limit(call, results[0].value)
        if len(results) != 1 or not 0 < results[0].value.spec.size <= limit:
            return
        result, *copies = [
            Held(value, deferral.copy(tensor) if tensor is not None and value.spec.size <= limit else None)
            for value, tensor in [*results, *operands]
        ]

        def make_capsule() -> Capsule | None:
            array = self._backend.to_numpy(result.tensor)
            arrays = [(value, None if copy is None else self._backend.to_numpy(copy)) for value, copy in copies]
            is_fresh = is_fresh_fault(call, [value for value, _ in copies], result.value.flags)
            if array is None or not (is_fresh or _has_more_nans(array, arrays)):
                return None
            return capsules.make_capsule((result.value, array), arrays)

        self._recorder.queue(Evidence(make_capsule, result.value))

    def _add_living(self, capsule: Capsule, values: Iterable[Value], limit: int) -> None:
        known = {kept.tensor for kept in capsule.values}
        wanted = (
            value for value in islice(values, _MAX_CANDIDATES) if value.spec.size <= limit and value.id not in known
        )
        for kept in islice(chain.from_iterable(map(self._fetch, wanted)), capsules.MAX_ANCESTORS):
            if capsule.nbytes + kept.array.nbytes > capsules.MAX_CAPSULE_BYTES:
                break
            capsule.values.append(kept)

    def _fetch(self, value: Value) -> list[Kept]:
        """The value's elements, if its storage is alive and has not been written since."""
        buffer = value.home()
        is_current = buffer is not None and value.home.find(value.window) is value
        tensor = self._backend.rebuild(buffer, value.window) if is_current else None
        array = None if tensor is None else self._backend.to_numpy(tensor)
        return [] if array is None else [Kept(value.id, array.copy())]

    def _hides_behind_nans(self, call: Call, forward: Execution | None, operands: list[Value], result: Value) -> bool:
        """Whether an op that was given NaNs, such as markers of missing values, may be at fault all the same.

        It is if it adds more of them, or if it is a backward op that picks them up from the forward pass.
        """
        if self._recorder.journal.damage.lasting or call.operation.name not in families.ELEMENTWISE:
            return False
        marked = [value for value in operands if value.flags & NAN]
        if not marked:
            return False
        if forward is not None and forward[OUTPUTS] and all(value.id <= forward[OUTPUTS][-1].id for value in marked):
            return True
        return _nan_share(result) > sum(map(_nan_share, marked))


def _has_more_nans(result: NDArray[Any], operands: Sequence[tuple[Value, NDArray[Any] | None]]) -> bool:
    given = [1.0 if array is None else np.isnan(array).mean() for value, array in operands if value.flags & NAN]
    return bool(np.isnan(result).mean() > sum(given))


def _nan_share(value: Value) -> float:
    return value.detail.counts.nan / value.spec.size if value.detail and value.spec.size else 0.0
