"""The rows that the table shows: what was typed in the filter, and the way through its matches."""

import dataclasses
import re
import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eagerdbg.analysis.wording import line_of_frame
from eagerdbg.errors import EagerdbgError
from eagerdbg.text import small_number
from eagerdbg.trace.columns import MAX_NUMBER, Column
from eagerdbg.trace.model import Site
from eagerdbg.trace.query import Filters, rows_at_sites, select, suggestion
from eagerdbg.trace.trace import Trace

_FIELDS = [field.name for field in dataclasses.fields(Filters)]
_PHASE_INITIALS = {"f": "forward", "b": "backward", "o": "optimizer", "d": "data"}
_WHERE = re.compile(r"(?:^|(?<!--op)\s)(?:--)?where[\s:=](?!\w+:[^:])(.*)", re.IGNORECASE)  # It is an op's name too.
_ADDRESS = re.compile(r"\s*(?:(?P<step>s|step)|#)?\s*(?P<digits>\d[\d,_]{0,24})\s*", re.IGNORECASE)


class Address(NamedTuple):
    number: int
    is_step: bool


@dataclass(frozen=True)
class Selection:
    trace: Trace
    text: str = ""
    rows: Column | None = None  # In order. None stands for all, which may be too many to list.
    advice: str = ""

    def __len__(self) -> int:
        return len(self.trace if self.rows is None else self.rows)

    def row(self, position: int) -> int:
        return position if self.rows is None else int(self.rows[position])

    def index(self, position: int) -> int:
        return int(self.trace.ops["index"][self.row(position)])

    def nearest(self, index: int) -> int:
        """The position of this execution, or else of the next that is selected, or else of the last."""
        row = int(self.trace.ops["index"].searchsorted(min(index, MAX_NUMBER)))
        return max(min(row if self.rows is None else int(self.rows.searchsorted(row)), len(self) - 1), 0)

    def holds(self, index: int) -> bool:
        return len(self) > 0 and self.index(self.nearest(index)) == index

    def next_nonfinite(self, position: int, direction: int) -> int | None:
        return next_where(self._column("flags") != 0, position, direction)

    def start_of_step(self, step: int) -> int | None:
        """The first position in this step, or else in the next one that is selected."""
        steps = self._column("step")
        found = next_where(steps == step, -1, 1)
        return next_where(steps > step, -1, 1) if found is None else found

    def neighbouring_step(self, position: int, direction: int) -> int | None:
        """The same call site in the next or previous step, if it ran there; else the start of that step."""
        steps = self._column("step")
        other = next_where(steps != steps[position], position, direction)
        if other is None:
            return None
        here, there = (np.flatnonzero(steps == steps[at]) for at in (position, other))
        sites = self._column("site")
        here, same = (part[sites[part] == sites[position]] for part in (here, there))
        return int(same[min(here.searchsorted(position), len(same) - 1)] if len(same) else there[0])

    def _column(self, name: str) -> Column:
        return self.trace.ops[name] if self.rows is None else self.trace.ops[name][self.rows]


def next_where(mask: Column, position: int, direction: int) -> int | None:
    """The nearest true element after this position, or before it."""
    ahead = mask[position + 1 :] if direction > 0 else mask[:position][::-1]
    return position + direction * (int(ahead.argmax()) + 1) if ahead.any() else None


def parse_address(text: str) -> Address | None:
    """`1,775`, `#1775`, `s12` or `step 12`."""
    match = _ADDRESS.fullmatch(text)
    if match is None:
        return None
    return Address(min(int(re.sub("[,_]", "", match["digits"])), MAX_NUMBER), bool(match["step"]))


def parse_filter(text: str) -> tuple[Filters, list[str]]:
    """`op:log`, `op=log` and `--op log` are the filters of `query`. Other words are looked for anywhere."""
    values: dict[str, Any] = {}
    if where := _WHERE.search(text):
        text, values["where"] = text[: where.start()], where[1].strip()
    words, loose = iter(_split(text)), []
    for word in words:
        name, *given = re.split("[:=]", word.removeprefix("--"), maxsplit=1)
        name = name.lower()
        if name == "nonfinite":
            values[name] = True
        elif name in _FIELDS and (given or word.startswith("--")):
            values[name] = given[0] if given else next(words, "")
        elif word.startswith("--") and not any(field.startswith(name) for field in _FIELDS):
            raise EagerdbgError(f"no filter {word}: choose from {', '.join(_FIELDS)}")
        elif not word.startswith("-"):
            loose.append(word.lower())
    return Filters(**{name: _typed(name, value) for name, value in values.items() if value}), loose


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # The closing quote has yet to be typed.
        return text.replace('"', "").replace("'", "").split()


def _typed(name: str, value: Any) -> Any:
    if name == "depth":
        if (depth := small_number(value)) is None:
            raise EagerdbgError(f"depth takes a number, not {value!r}")
        return depth
    if name == "phase":
        phase = _PHASE_INITIALS.get(value[0].lower(), "")
        return phase if phase.startswith(value.lower()) or value.lower() in ("fwd", "bwd") else value
    return value


def apply_filter(trace: Trace, text: str) -> Selection:
    filters, words = parse_filter(text)
    if filters == Filters() and not words:
        return Selection(trace, text)
    rows = _matching_rows(trace, filters, words)
    return Selection(trace, text, rows, "" if len(rows) else suggestion([trace], filters) or "")


def _matching_rows(trace: Trace, filters: Filters, words: list[str]) -> Column:
    if not words:
        return select(trace, filters)
    has_words = rows_at_sites(trace, lambda site: all(word in _searched(site) for word in words))
    if filters == Filters():
        return np.flatnonzero(has_words)
    rows = select(trace, filters)
    return rows.compress(has_words[rows])


def _searched(site: Site) -> str:
    frames = filter(None, (site.stack.user_frame, site.stack.model_frame))
    places = map(line_of_frame, frames)
    return " ".join([site.op_type, site.phase, site.stack.module, site.graph_id, *places]).lower()
