"""Announces the tensors that no recorded op made as they now are, and works out how each came to be."""

from collections.abc import Sequence
from typing import Any

from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import BLANK, MASK, NONFINITE, Arrival
from eagerdbg.recorder.backend import Backend
from eagerdbg.recorder.damage import is_unexplained
from eagerdbg.recorder.events import CALL, INPUTS, OUTPUTS, Seen
from eagerdbg.recorder.recorder import Recorder
from eagerdbg.recorder.storages import MAX_CONTENTS, Storages
from eagerdbg.recorder.values import SUSPECT, Storage, Value

_OPS_OF_A_COPY = 4


class Arrivals:
    def __init__(self, recorder: Recorder, backend: Backend, storages: Storages) -> None:
        self._recorder = recorder
        self._backend = backend
        self._storages = storages

    def see(self, tensor: Any, stack: Stack, arrival: Arrival | None = None) -> Value:
        recorder = self._recorder
        home, window, spec = self._storages.find(tensor)
        familiar = home.contents and home.contents[-1].id >= recorder.first_continuous_id and home.blank is None
        value = self._storages.summarised(tensor, home, window, spec, entering=arrival is not None or not familiar)
        arrival = arrival or self._arrival(home, value)
        at = recorder.moment(home.exposed if arrival is Arrival.CHANGED and home.exposed else stack)
        parents = self.origins(tensor, value) if arrival is Arrival.ENTERED else home.contents
        recorder.backlog.commit_seen(Seen(value, at, arrival, parents))
        if arrival is Arrival.CHANGED:
            home.forget()  # The other parts may have changed too.
            self._storages.overwrite(value)
        elif not home.contents or (spec.covers_storage and home.blank is None):
            home.contents = (value,)
        elif arrival is Arrival.RECEIVED and value.flags & SUSPECT and len(home.contents) < MAX_CONTENTS:
            home.contents = (value, *home.contents)
        home.remember(value)
        return value

    def origins(self, tensor: Any, value: Value) -> Sequence[Value]:
        """Where bad data came from, if that was NumPy and NumPy is being recorded too."""
        find = self._recorder.find_origins
        is_bad = value.flags & NONFINITE and not value.flags & MASK
        if find is None or not is_bad or self._backend.is_numpy:
            return ()
        array = self._backend.to_numpy(tensor)
        return () if array is None else find(array)

    def originals(self, value: Value) -> Sequence[Value]:
        """For a tensor that was just put on a storage: the suspect values that `deepcopy` copied there as bytes."""
        for execution in list(self._recorder.backlog.recent)[-_OPS_OF_A_COPY:]:  # Other threads may be adding to it.
            inputs, outputs = execution[INPUTS], execution[OUTPUTS]
            fills_it = execution[CALL].operation.name == "copy" and inputs and outputs and outputs[0].home is value.home
            if fills_it and (originals := [old for old in inputs[0].home.contents if old.flags & SUSPECT]):
                return originals
        return ()

    def _arrival(self, home: Storage, value: Value) -> Arrival:
        if not home.contents:
            return Arrival.CARRIED if self._recorder.discontinuous else Arrival.ENTERED
        if home.blank is None:
            if home.contents[-1].id < self._recorder.first_continuous_id:
                return Arrival.CARRIED
            if home.contents[-1].flags & BLANK:
                return Arrival.RECEIVED
            return Arrival.CHANGED if is_unexplained(value, home.contents) else Arrival.DERIVED
        if not home.blank or home.blank != self._backend.fingerprint(home()):
            return Arrival.CHANGED
        return Arrival.UNWRITTEN if value.flags & NONFINITE or len(home.contents) == 1 else Arrival.DERIVED
