"""One execution as a line of the table, in as many columns as fit."""

import math
import re
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from eagerdbg.log.layout import KIND_NAMES
from eagerdbg.render.console import file_line
from eagerdbg.text import printable
from eagerdbg.trace.model import Spec
from eagerdbg.trace.trace import Trace

Widths = dict[str, int]

_SAMPLED_ROWS = 120
_PHASES = {"forward": ("fwd", "green"), "backward": ("bwd", "magenta"), "optimizer": ("opt", "yellow")}
_DTYPE = re.compile(r"^(bf|f|i|u|c)(?:loat|nt|int|omplex)(?=\d)")


class Column(NamedTuple):
    least: int  # It is left out sooner than made narrower than this.
    most: int
    keeps_end: bool = False  # The end of a path says more than its start.
    numeric: bool = False


COLUMNS = {
    "index": Column(19, 19, numeric=True),
    "step": Column(10, 10, numeric=True),
    "phase": Column(5, 5),
    "op": Column(11, 28),
    "module": Column(10, 40, keeps_end=True),
    "shapes": Column(12, 32),
    "health": Column(7, 18),
    "norm": Column(8, 8, numeric=True),
    "device": Column(6, 10, keeps_end=True),
    "graph": Column(8, 24),
    "line": Column(13, 32, keeps_end=True),
    "code": Column(24, 400),
}
_ALWAYS = ("index", "step", "phase", "op", "health")
_IF_THEY_FIT = ("line", "shapes", "module", "graph")
_IF_THERE_IS_ROOM = ("device", "norm", "code")  # Once the others have all the width that they want.


def short_op(op_type: str) -> str:
    """`aten.div.Tensor` is `div`."""
    return op_type.split(".")[1] if op_type.startswith("aten.") else re.sub(r"^(numpy|engine)\.", "", op_type)


def short_spec(spec: Spec) -> str:
    return "" if spec == Spec() else _DTYPE.sub(r"\1", str(spec)).replace(", ", ",")


def short_number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def cells(trace: Trace, row: int) -> dict[str, tuple[str, str]]:
    """The text and the style of each column."""
    execution = trace.execution_at(row)
    site = execution.site
    frame = site.stack.model_frame or site.stack.user_frame
    results = [trace.tensor(number) for number in execution.outputs[:3]]
    worst = max(results, key=lambda result: result.nonfinite, default=None)
    kinds = " ".join(name for kind, name in KIND_NAMES.items() if execution.flags & kind)
    health = worst.health if worst and worst.nonfinite == bool(kinds) else kinds
    shapes = [short_spec(result.spec) for result in results[:2]]
    more = f" +{len(execution.outputs) - 2}" * (len(execution.outputs) > 2)
    raised = trace.failure(execution.index) is not None
    return {
        "index": (str(execution.index), "dim"),
        "step": (str(execution.step), ""),
        "phase": _PHASES.get(site.phase, (site.phase, "blue")),
        "op": (short_op(site.op_type), "bold red" if kinds or raised else "bold"),
        "module": (site.stack.module, ""),
        "shapes": ((" ".join(shapes) + more).strip(), ""),
        "health": ("raised" if raised else health, "bold red" if kinds or raised else "dim"),
        "kinds": (kinds, "bold red"),
        "norm": (short_number(abs(worst.norm)) if worst and math.isfinite(worst.norm) else "", ""),
        "device": (worst.spec.device if worst else "", "dim"),
        "graph": (site.graph_id, "yellow"),
        "line": (file_line(frame.file, frame.line), "cyan"),
        "code": (frame.code, "dim"),
    }


def measure(trace: Trace) -> Widths:
    """The width that each column would like, from a sample of rows. One that is always empty would like none."""
    if not len(trace):
        return {}
    rows = [*np.random.default_rng(0).integers(len(trace), size=_SAMPLED_ROWS).tolist(), len(trace) - 1]
    sample = [cells(trace, row) for row in rows]
    lengths = {name: sorted(cell_len(row[name][0]) for row in sample) for name in COLUMNS}
    widths = {name: lengths[name][-1] for name in COLUMNS}
    widths["shapes"] = lengths["shapes"][-len(rows) // 10] or widths["shapes"]  # A few ops have several results.
    widths["graph"] = max((len(site.graph_id) for site in trace.notes.sites), default=0)
    widths["step"] = max(widths["step"], len(str(trace.ops["step"][-1])))
    widths["health"] = max(widths["health"], 12 * trace.mode.checks_health)
    widths["code"] = COLUMNS["code"].most
    return {  # With one more space between columns, where there is room for it.
        name: min(max(width, len(name)), COLUMNS[name].most) + (name not in ("index", "step", "phase"))
        for name, width in widths.items()
        if width or name in _ALWAYS
    }


def fit(wanted: Widths, room: int) -> Widths:
    """Each width is followed by one space."""
    widths: Widths = {}

    def spare() -> int:
        return room + 1 - sum(widths.values()) - len(widths)

    for names in ((*_ALWAYS, *_IF_THEY_FIT), *((name,) for name in _IF_THERE_IS_ROOM)):
        for name in (name for name in names if name in wanted):
            least = min(wanted[name], COLUMNS[name].least)
            if name in _ALWAYS or least < spare():
                widths[name] = least
        while spare() > 0 and (short := [name for name in widths if widths[name] < wanted[name]]):
            widths[min(short, key=lambda name: (name == "health", widths[name] - COLUMNS[name].least))] += 1
    return {name: widths[name] for name in COLUMNS if name in widths}


def heading(widths: Widths) -> Text:
    return line({name: (name, "bold dim") for name in widths}, widths)


def line(values: dict[str, tuple[str, str]], widths: Widths) -> Text:
    """A count of NaNs that does not fit is left out, and only their kinds are named."""
    if "kinds" in values and values["kinds"][0] and len(values["health"][0]) > widths.get("health", 0):
        values = {**values, "health": values["kinds"]}
    return Text.assemble(
        *((_fitted(values[name][0], width, COLUMNS[name]) + " ", values[name][1]) for name, width in widths.items())
    )


def _fitted(text: str, width: int, column: Column) -> str:
    text = printable(text).replace("\t", " ")
    if column.numeric:
        return text.rjust(min(width, column.most)).ljust(width)
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return (
        "…" + set_cell_size(text[::-1], width - 1)[::-1] if column.keeps_end else set_cell_size(text, width - 1) + "…"
    )
