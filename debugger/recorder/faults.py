"""Gathers the values for a capsule when an op makes a NaN or an infinity, or may turn out to have."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from numpy.typing import NDArray

from eagerdbg import families
from eagerdbg.log.layout import NONFINITE
from eagerdbg.recorder import capsules
from eagerdbg.recorder.backend import Backend, Deferral
from eagerdbg.recorder.events import Call, Capsule, Evidence, Execution, Kept, Value
from eagerdbg.recorder.recorder import Recorder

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
    def __init__(self, recorder: Recorder, backend: Backend) -> None:
        self._recorder = recorder
        self._backend = backend
        self._counts: Counter[int] = Counter()  # By site.

    def copy_limit(self, call: Call, small: int) -> int:
        """How large an operand is worth copying before it is known whether the op is at fault."""
        if call.site.id in self._counts or call.site.id in self._recorder.journal.late_faults:
            return capsules.MAX_ELEMENTS
        return small if call.operation.name in families.SINGULAR and call.site.phase != "optimizer" else 0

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
        thorough = self._counts[call.site.id] <= _THOROUGH_CAPSULES
        limit, own = capsules.MAX_ELEMENTS if thorough else MEDIUM, [value for value, _ in lane]
        if forward is not None:
            history = [*self._recorder.forward_history()][-_MAX_HISTORY:] or list(self._recorder.recent)
            self._add_living(capsule, chain(forward[5], capsules.ancestors(forward[5], history)), limit)
        self._add_living(capsule, capsules.ancestors(own, list(self._recorder.recent)), limit)
        self._recorder.queue(Evidence(lambda: capsule, result))

    def anticipate(self, call: Call, deferral: Deferral, operands: Sequence[Held], results: Sequence[Held]) -> None:
        """The summary is not in yet. Copy on the device, and fetch the copies only if it shows a fault."""
        limit = self.copy_limit(call, MEDIUM)
        if len(results) != 1 or not 0 < results[0].value.spec.size <= limit:
            return
        result, *copies = [
            Held(value, deferral.copy(tensor) if tensor is not None and value.spec.size <= limit else None)
            for value, tensor in [*results, *operands]
        ]

        def make_capsule() -> Capsule | None:
            array = self._backend.to_numpy(result.tensor)
            arrays = [(value, None if copy is None else self._backend.to_numpy(copy)) for value, copy in copies]
            return None if array is None else capsules.make_capsule((result.value, array), arrays)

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
        window = next((window for window, known in list(value.home.windows.items()) if known is value), None)
        tensor = None if buffer is None or window is None else self._backend.rebuild(buffer, window)
        array = None if tensor is None else self._backend.to_numpy(tensor)
        return [] if array is None else [Kept(value.id, array.copy())]
