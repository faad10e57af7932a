"""An explanation, for people."""

import itertools
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.analysis.explain import Cause, Explanation, Link
from eagerdbg.analysis.explain.wording import line_of, number, op_phrase
from eagerdbg.families import MOVES
from eagerdbg.render.console import VERDICT_STYLES, labelled, plain
from eagerdbg.text import short_path
from eagerdbg.trace.model import Frame, Site

_PATH_STOPS = 6


def render_explanation(explanation: Explanation) -> RenderableType:
    verdict = "" if explanation.verdict == "fault" else f"{explanation.verdict}: "
    rank = "" if explanation.rank is None or explanation.damage is None else f", on rank {explanation.rank}"
    headline = plain(verdict + explanation.summary + rank, VERDICT_STYLES.get(explanation.verdict, "bold green"))
    rows = list(_rows(explanation))
    return Group(headline, labelled(rows)) if rows else headline


def _rows(explanation: Explanation) -> Iterator[tuple[str, RenderableType]]:
    cause, damage = explanation.cause, explanation.damage
    if cause is not None:
        yield "line", render_site(cause.place.site)
        yield "why", plain(cause.reason)
        yield from _evidence(cause)
    if damage is not None:
        yield "then", plain(" -> ".join([*_stops(explanation.path), f"{damage.what} in step {damage.step}"]))
    if cause is not None:
        yield "fix", plain(cause.fix, "green")
    if explanation.advice:
        yield "try", plain(explanation.advice)
    for position, note in enumerate(explanation.context):
        yield "" if position else "also", plain(note, "dim")
    if cause is not None:
        yield "op", plain(f"{cause.place.site.op_type or 'first used by execution'} #{cause.place.index}", "dim")


def render_site(site: Site) -> Text:
    """The user's line, then the model's if that is in a library."""
    frames = [frame for frame in (site.stack.user_frame, site.stack.model_frame) if frame is not None]
    return Text("\n").join(_frame(frame, site.stack.module if frame is frames[-1] else "") for frame in frames)


def _frame(frame: Frame, module: str) -> Text:
    function = "" if frame.function == "<module>" else f" in {frame.function}"
    place = plain(f"{short_path(frame.file)}:{frame.line}", "bold cyan")
    return Text.assemble(
        place, plain(function + (f" ({module})" if module else "")), "\n", plain(f"  {frame.code}", "bold")
    )


def _evidence(cause: Cause) -> Iterator[tuple[str, RenderableType]]:
    elements = [element for element in cause.elements if element.operands and element.position]
    if elements:
        lines = [
            f"{list(element.position)}  {', '.join(f'{name} = {number(value)}' for name, value in element.operands.items())}"
            f" -> {number(element.result)}"
            for element in elements
        ]
        yield "values", Text("\n").join(map(plain, lines))
    if cause.samples:
        yield "batch", plain(f"only sample{'s' * (len(cause.samples) > 1)} {', '.join(map(str, cause.samples))}")


def _stops(path: list[Link]) -> list[str]:
    """The path's ends, and the points at which an infinity changed, without the ops that only moved it."""
    links = [
        link for link in path if link is path[0] or (link.place.site.name not in MOVES and link.place.site.op_type)
    ]
    stops, kind = [], ""
    for (phrase, line), group in itertools.groupby(
        links, lambda link: (op_phrase(link.place.site), line_of(link.place.site.stack))
    ):
        previous, kind = kind, list(group)[-1].kind
        stops.append(phrase if kind == previous else f"{kind} in {phrase} ({line})")
    telling = [
        at for at, stop in enumerate(stops) if at < _PATH_STOPS // 2 or at == len(stops) - 1 or stop.endswith(")")
    ]
    shown = stops[:1]
    for previous_at, at in itertools.pairwise([*telling[: _PATH_STOPS - 1], *telling[_PATH_STOPS - 1 :][-1:]]):
        skipped = stops[previous_at + 1 : at]
        shown += [*(skipped if len(skipped) < 2 else [f"{len(skipped)} more ops"]), stops[at]]
    return shown
