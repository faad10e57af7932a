"""Decides which capsules reach the disk.

Each site's first capsule is written at once. The rest wait until what they show does harm, and then have a budget
of their own, which harmless values therefore cannot use up.
"""

from collections import deque

from eagerdbg.log.writer import Writer
from eagerdbg.recorder.events import Capsule

HARMLESS_BYTES = 64 << 20
HARMFUL_BYTES = 192 << 20
_HELD_CAPSULES = 256
_HELD_BYTES = 96 << 20


class EvidenceRoom:
    def __init__(self) -> None:
        self._held: deque[tuple[Capsule, int]] = deque()
        self._held_bytes = 0
        self._sites: set[int] = set()
        self._room = {False: HARMLESS_BYTES, True: HARMFUL_BYTES}

    def admit(self, capsule: Capsule, site: int, writer: Writer) -> None:
        if site not in self._sites:
            self._sites.add(site)
            self.write(capsule, writer, harmful=False)
        self._held.append((capsule, capsule.nbytes))
        self._held_bytes += capsule.nbytes
        while len(self._held) > _HELD_CAPSULES or self._held_bytes > _HELD_BYTES:
            oldest, nbytes = self._held.popleft()
            oldest.values = []
            self._held_bytes -= nbytes

    def write(self, capsule: Capsule, writer: Writer, harmful: bool) -> None:
        if not capsule.values or capsule.nbytes > self._room[harmful]:
            return
        self._room[harmful] -= capsule.nbytes
        for kept in capsule.values:
            writer.add_value(*kept)
        writer.notes.capsules.add(
            index=capsule.index,
            tensors=[kept.tensor for kept in capsule.values],
            partial=capsule.partial,
            bad_rows=capsule.bad_rows,
            bad_row_count=capsule.bad_row_count,
        )
        capsule.values = []
