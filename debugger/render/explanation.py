"""An explanation, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.analysis.explain import Cause, Explanation, Link
from eagerdbg.analysis.explain.findings import Operand
from eagerdbg.analysis.wording import line_of, number, op_phrase, plural
from eagerdbg.families import MOVES
from eagerdbg.render.console import VERDICT_STYLES, labelled, plain
from eagerdbg.text import short_path
from eagerdbg.trace.model import Frame, Site

_MOST_STOPS = 6
_HOW_INFINITY_TURNS = {"mul": "0 * inf", "div": "inf / inf", "add": "inf - inf", "sub": "inf - inf"}


def render_explanation(explanation: Explanation) -> RenderableType:
    verdict = "" if explanation.verdict == "fault" else f"{explanation.verdict}: "
    rank = (
        ""
        if explanation.rank is None or not (explanation.cause or explanation.damage)
        else f", on rank {explanation.rank}"
    )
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
        yield "then", plain(" -> ".join([*_stops(explanation.path, cause), f"{damage.what} in step {damage.step}"]))
    if cause is not None:
        yield "fix", plain(cause.fix, "green")
    if explanation.advice:
        yield "try", plain(explanation.advice)
    for position, note in enumerate(explanation.context):
        yield "" if position else "also", plain(note, "dim")
    if cause is not None:
        yield "op", plain(f"#{cause.place.index} {cause.place.site.op_type or 'is the first to use it'}", "dim")


def render_site(site: Site) -> Text:
    """The user's line, then the model's if that is in a library."""
    frames = [frame for frame in (site.stack.user_frame, site.stack.model_frame) if frame is not None]
    return Text("\n").join(_frame(frame, site.stack.module if frame is frames[-1] else "") for frame in frames)


def _frame(frame: Frame, module: str) -> Text:
    function = "" if frame.function == "<module>" else f" in {frame.function}"
    place = plain(f"{short_path(frame.file)}:{frame.line}", "bold cyan")
    return Text.assemble(
        place, plain(function + (f" (module {module})" if module else "")), "\n", plain(f"  {frame.code}", "bold")
    )


def _evidence(cause: Cause) -> Iterator[tuple[str, RenderableType]]:
    alike: dict[str, list[str]] = {}
    for element in cause.elements:
        if element.operands and element.position:
            values = f"{_values(element.operands)} -> {'gradient ' * element.gradient}{_number(element.result)}"
            alike.setdefault(values, []).append(str(list(element.position)))
    lines = [f"{' '.join(positions)}  {values}" for values, positions in alike.items()]
    if lines:
        yield "values", Text("\n").join(map(plain, lines))
    if cause.samples:
        yield "batch", plain(f"only sample{'s' * (len(cause.samples) > 1)} {', '.join(map(str, cause.samples))}")
    for position, operand in enumerate(cause.operands):
        yield "" if position else "given", _operand(operand)


def _values(operands: dict[str, float]) -> str:
    return ", ".join(f"{name} = {_number(value)}" for name, value in operands.items())


def _number(value: float) -> str:
    return number(value).replace("nan", "NaN")


def _operand(operand: Operand) -> Text:
    if operand.made is None:
        return plain(operand.description)
    site = operand.made.site
    how = "first seen" if site.phase == "data" else "allocated" if site.name == "empty" else f"from {op_phrase(site)}"
    code = (site.stack.model_frame or site.stack.user_frame).code
    return Text.assemble(plain(f"{operand.description}, {how} at {line_of(site.stack)}  "), plain(code, "dim"))


def _stops(path: list[Link], cause: Cause | None) -> list[str]:
    """Where it began, the cause, and the points at which it changed its kind or entered the backward pass."""
    links = [link for link in path if link is path[0] or (link.place.site.op_type and not _only_moves(link))]
    stops: list[str] = []
    shown, passed = None, 0
    for link in links:
        if shown is None or (len(stops) < _MOST_STOPS and _is_turn(shown, link, cause)):
            stops += [plural(passed, "op")] * (passed > 1) + [_stop(link, shown)]
            shown, passed = link, 0
        else:
            passed += 1
    return stops + [plural(passed, "op")] * (passed > 1)


def _only_moves(link: Link) -> bool:
    return link.place.site.name in MOVES


def _is_turn(shown: Link, link: Link, cause: Cause | None) -> bool:
    turns_nan = link.kind == "NaN" and shown.kind != "NaN"
    turns_back = link.place.site.phase == "backward" and shown.place.site.phase != "backward"
    return turns_nan or turns_back or (cause is not None and link.place.index == cause.place.index)


def _stop(link: Link, previous: Link | None) -> str:
    site = link.place.site
    how = _HOW_INFINITY_TURNS.get(site.name) if previous and previous.kind != link.kind == "NaN" else None
    same_line = previous is not None and line_of(previous.place.site.stack) == line_of(site.stack)
    details = ", ".join(filter(None, [None if same_line else line_of(site.stack), how]))
    return f"{link.kind} in {op_phrase(site)}" + f" ({details})" * bool(details)
