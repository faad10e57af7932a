"""Damage that the checksums do not give away."""

import io

from crafting import opened, payloads_of, rewrite
from rich.console import Console

from eagerdbg.render.executions import render_matches
from eagerdbg.render.inspection import render_inspection
from eagerdbg.render.overview import render_overview
from eagerdbg.text import to_json
from eagerdbg.trace.inspection import inspect
from eagerdbg.trace.overview import overview
from eagerdbg.trace.query import Filters, select, select_in_run
from eagerdbg.trace.rows import csv_lines, json_lines

EXTREMES = [b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f", b"\x80", b"\x7f", b"\x01", b"\xf0\x7f"]


def mutate(path, chance, changes=4):
    payloads = [bytearray(payload) for payload in payloads_of(path)]
    for payload in chance.choices(payloads, [len(each) for each in payloads], k=changes) if payloads else ():
        start, piece = chance.randrange(len(payload)), chance.choice([*EXTREMES, *[chance.randbytes(1)] * 5])
        payload[start : start + len(piece)] = piece[: len(payload) - start]
    if len(payloads) > 1 and chance.random() < 0.2:
        payloads.insert(chance.randrange(len(payloads)), chance.choice(payloads))
    rewrite(path, map(bytes, payloads))


def read_everything(folder, chance):
    """What the reading commands do. Returns the number of executions."""
    trace, console = opened(folder), Console(file=io.StringIO())
    matches = select_in_run([trace], Filters())
    assert "".join(json_lines(matches)).count("\n") == len(trace) == "".join(csv_lines(matches)).count("\n") - 1
    shown = [inspect(trace, index) for index in trace.ops["index"].tolist()]
    to_json([overview(trace), shown])
    console.print(render_overview(overview(trace)), render_matches(matches, 3))
    for facts in chance.sample(shown, min(len(shown), 2)):
        console.print(render_inspection(facts))
    for way in ("upstream", "downstream"):
        select(trace, Filters(op="log", device="cpu", file="x.py", module="m", **{way: chance.randrange(50)}))
    for row in range(len(trace.tables["marks"]["id"])):
        trace.mark_at(row)
    return len(trace)
