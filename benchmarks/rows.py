"""What a benchmark yields, and how it is written in the table."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from measuring import Finished

COMMAND, PYTHON, BROWSER = "CLI", "Python", "TUI"
HEADINGS = ("Feature", "Interface", "Input", "eagerdbg", "Peer", "Peer's figure", "Target", "Result")
A_FEW_SECONDS = 5
NEAR_LINEAR = 15  # The most growth for ten times the work, where no start-up is timed with it.


class Target(NamedTuple):
    text: str
    met: bool


class Row(NamedTuple):
    """Where an input lists several sizes, the figure lists one number for each."""

    feature: str
    interface: str
    input: str
    figure: str
    peer: str = ""
    peer_figure: str = ""
    targets: Sequence[Target] = ()

    @property
    def missed(self) -> bool:
        return not all(target.met for target in self.targets)


def at_most(value: float, limit: float, name: str = "", unit: str = "") -> Target:
    return Target(f"{name} {_number(value)} {'≤' if value <= limit else '>'} {limit:g} {unit}".strip(), value <= limit)


def at_least(value: float, limit: float, name: str = "") -> Target:
    return Target(f"{name} {_number(value)} {'≥' if value >= limit else '<'} {limit:g}".strip(), value >= limit)


def growth(values: Sequence[float], limit: float = 12) -> Target:
    """Each value is for an input ten times as long as the one before."""
    return at_most(max(longer / shorter for shorter, longer in pairwise(values)), limit, "growth")


def figures(values: float | Sequence[float], unit: str) -> str:
    return f"{' / '.join(map(_number, values if isinstance(values, Sequence) else [values]))} {unit}"


def slowdown(ratio: float) -> str:
    """Of a time over that of a plain run."""
    return figures(ratio, "x plain")


def counts(values: int | Sequence[int], unit: str = "ops") -> str:
    return f"{' / '.join(f'{each:,}' for each in (values if isinstance(values, Sequence) else [values]))} {unit}"


def costs(runs: Sequence[Finished]) -> str:
    """The time of each, and the CPU time and peak memory of the last."""
    last = f"{figures(runs[-1].cpu_seconds, 's of CPU')}, {figures(runs[-1].megabytes, 'MB')}"
    return f"{figures([run.seconds for run in runs], 's')} ({last})"


def markdown_table(rows: Sequence[Row], judged: bool) -> str:
    return "\n".join([_line(HEADINGS), "|---" * len(HEADINGS) + "|", *(markdown_line(row, judged) for row in rows)])


def markdown_line(row: Row, judged: bool) -> str:
    *cells, targets = row
    result = ("**missed**" if row.missed else "met") if judged and targets else ""
    return _line([*cells, "; ".join(target.text for target in targets), result])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    """About three digits, and never an exponent."""
    decimals = sum(abs(value) < bound for bound in (100, 10, 1))
    return f"{value:,.{decimals}f}"
