"""How a trace's notes hold a computation that ran: its snapshot, and the plan of its arena."""

import numpy as np

from eagerdbg.engine.observe import Run
from eagerdbg.protos.notes_pb2 import Notes

SNAPSHOT = "engine-snapshot"  # The content is a `Snapshot` message.
LIFETIMES = "engine-lifetimes"  # The content is one `LIFETIME` row for each buffer in the arena.
LIFETIME = np.dtype([(column, "<i8") for column in ("instruction", "start", "end", "size", "offset")])


def graph_notes(run: Run) -> Notes:
    program = run.program
    contents = {SNAPSHOT: program.snapshot().SerializeToString()}
    # Lowering may have dropped unreachable ops, and the plan's positions are then not the snapshot's.
    if run.lifetimes and len(program.instructions) == program.id.version:
        contents[LIFETIMES] = np.array([(at, *life) for at, life in run.lifetimes.items()], LIFETIME).tobytes()
    notes = Notes()
    for kind, content in contents.items():
        notes.graphs.add(graph_id=program.graph_id, name=program.name, kind=kind, content=content)
    return notes
