"""One execution as a line of the table, in as many columns as fit."""

import math
import re
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from eagerdbg.analysis.wording import line_of
from eagerdbg.log.layout import KIND_NAMES
from eagerdbg.text import printable, short_device
from eagerdbg.trace.model import Spec
from eagerdbg.trace.trace import Trace

Widths = dict[str, int]

_SAMPLED_ROWS = 120
_HEALTH_WIDTH = 12  # For counts of NaNs and infinities, of which the sample may have none.
_PHASES = {"forward": ("fwd", "green"), "backward": ("bwd", "magenta"), "optimizer": ("opt", "yellow")}
_DTYPE = re.compile(r"^(bf|f|i|u|c)(?:loat|nt|int|omplex)(?=\d)")


class Sizing(NamedTuple):
    least: int  # It is left out sooner than made narrower than this.
    most: int
    keeps_end: bool = False  # The end of a path says more than its start.
    numeric: bool = False


COLUMNS = {
    "index": Sizing(19, 19, numeric=True),
    "step": Sizing(10, 10, numeric=True),
    "phase": Sizing(5, 5),
    "op": Sizing(11, 28),
    "module": Sizing(10, 40, keeps_end=True),
    "shapes": Sizing(12, 32),
    "health": Sizing(7, 18),
    "norm": Sizing(8, 8, numeric=True),
    "device": Sizing(6, 10, keeps_end=True),
    "graph": Sizing(8, 24),
    "line": Sizing(13, 32, keeps_end=True),
    "code": Sizing(24, 400),
}
_ALWAYS = ("index", "step", "phase", "op", "health")
_IF_THEY_FIT = ("line", "shapes", "module", "graph")
_IF_THERE_IS_ROOM = ("device", "norm", "code")  # Once the others have all the width that they want.


def short_op(op_type: str) -> str:
    """`aten.div.Tensor` is `div`."""
    if op_type.startswith("aten."):
        return op_type.split(".")[1]
    return re.sub(r"^(numpy|engine)\.|\.default$", "", op_type)


def short_spec(spec: Spec) -> str:
    return "" if spec == Spec() else _DTYPE.sub(r"\1", str(spec)).replace(", ", ",")


def short_number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


class Cell(NamedTuple):
    text: str
    style: str = ""
    shorter: tuple[str, ...] = ()  # What to say if the text does not fit.


def cells(trace: Trace, row: int) -> dict[str, Cell]:
    execution = trace.execution_at(row)
    site = execution.site
    results = [trace.tensor(number) for number in execution.outputs[:3]]
    worst = max(results, key=lambda result: result.nonfinite, default=None)
    kinds = " ".join(name for kind, name in KIND_NAMES.items() if execution.flags & kind)
    health = worst.health if worst and worst.nonfinite == bool(kinds) else kinds
    if trace.failure(execution.index) is not None:
        health = kinds = "raised"
    return {
        "index": Cell(str(execution.index), "dim"),
        "step": Cell(str(execution.step)),
        "phase": Cell(*_PHASES.get(site.phase, (site.phase, "blue"))),
        "op": Cell(short_op(site.op_type), "bold red" if kinds else "bold"),
        "module": Cell(site.stack.module),
        "shapes": _shapes([short_spec(result.spec) for result in results], len(execution.outputs)),
        "health": Cell(health, "bold red", (kinds,)) if kinds else Cell(health, "dim"),
        "norm": Cell(short_number(abs(worst.norm)) if worst and math.isfinite(worst.norm) else ""),
        "device": Cell(short_device(worst.spec.device) if worst else "", "dim"),
        "graph": Cell(site.graph_id, "yellow"),
        "line": Cell(line_of(site.stack), "cyan"),
        "code": Cell(site.stack.telling_frame.code, "dim"),
    }


def _shapes(specs: list[str], count: int) -> Cell:
    if not any(specs):
        return Cell("")
    two, one = (" ".join(specs[:shown]) + f" +{count - shown}" * (count > shown) for shown in (2, 1))
    without_dtype = specs[0][max(specs[0].find("["), 0) :]
    return Cell(two, "", (one, specs[0], without_dtype))


def measure(trace: Trace) -> Widths:
    """The width that each column would like, from a sample of rows. One that is always empty would like none."""
    if not len(trace):
        return {}
    rows = [*np.random.default_rng(0).integers(len(trace), size=_SAMPLED_ROWS).tolist(), len(trace) - 1]
    sample = [cells(trace, row) for row in rows]
    widths = {name: max(cell_len(printable(row[name].text)) for row in sample) for name in COLUMNS}
    # A few ops have several results, which are not worth the room.
    widths["shapes"] = max((len(text) for row in sample for text in row["shapes"].shorter), default=0)
    widths["graph"] = max((len(site.graph_id) for site in trace.notes.sites), default=0)
    widths["step"] = max(widths["step"], len(str(trace.ops["step"][-1])))
    widths["health"] = max(widths["health"], _HEALTH_WIDTH if trace.mode.checks_health else 0)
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
    return line({name: Cell(name, "bold dim") for name in widths}, widths)


def line(row: dict[str, Cell], widths: Widths) -> Text:
    parts = ((_fitted(row[name], width, COLUMNS[name]) + " ", row[name].style) for name, width in widths.items())
    return Text.assemble(*parts)


def _fitted(cell: Cell, width: int, column: Sizing) -> str:
    if column.numeric:
        return cell.text.rjust(min(width, column.most)).ljust(width)
    for wording in (cell.text, *cell.shorter):
        if cell_len(text := printable(wording).replace("\t", " ")) <= width:
            return set_cell_size(text, width)
    if column.keeps_end:
        return "…" + set_cell_size(text[::-1], width - 1)[::-1]
    return set_cell_size(text, width - 1) + "…"
