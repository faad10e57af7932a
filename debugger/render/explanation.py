"""An explanation, for people."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.analysis.explain import Cause, Explanation, Link
from eagerdbg.analysis.explain.findings import Element, Operand
from eagerdbg.analysis.wording import line_of, number, op_phrase
from eagerdbg.families import MOVES
from eagerdbg.render.console import VERDICT_STYLES, labelled, plain
from eagerdbg.text import plural, short_path
from eagerdbg.trace.model import Frame, Site

Row = tuple[str, RenderableType]

_MOST_STOPS = 6
_HOW_INFINITY_TURNS = {"mul": "0 * inf", "div": "inf / inf", "add": "inf - inf", "sub": "inf - inf"}


def render_explanation(explanation: Explanation) -> RenderableType:
    headline = explanation.summary
    if explanation.verdict != "fault":
        headline = f"{explanation.verdict}: {headline}"
    if explanation.rank is not None and (explanation.cause or explanation.damage):
        headline += f", on rank {explanation.rank}"
    return render_verdict(explanation.verdict, headline, list(_rows(explanation)))


def render_verdict(verdict: str, headline: str, rows: list[Row]) -> RenderableType:
    top = plain(headline, VERDICT_STYLES.get(verdict, "bold green"))
    return Group(top, labelled(rows)) if rows else top


def under_one_label(label: str, contents: Iterable[RenderableType]) -> Iterator[Row]:
    for position, content in enumerate(contents):
        yield "" if position else label, content


def _rows(explanation: Explanation) -> Iterator[Row]:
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
    yield from under_one_label("also", (plain(note, "dim") for note in explanation.context))
    if cause is not None and (cause.place.site.op_type or damage):
        yield "op", plain(f"#{cause.place.index} {cause.place.site.op_type or 'is the first to use it'}", "dim")


def render_site(site: Site) -> Text:
    """The user's line, then the model's if that is in a library."""
    frames = [frame for frame in (site.stack.user_frame, site.stack.model_frame) if frame is not None]
    return Text("\n").join(_frame(frame, site.stack.module if frame is frames[-1] else "") for frame in frames)


def _frame(frame: Frame, module: str) -> Text:
    function = "" if frame.function == "<module>" else f" in {frame.function}"
    inside = f"{function} (module {module})" if module else function
    place = plain(f"{short_path(frame.file)}:{frame.line}", "bold cyan")
    return Text.assemble(place, plain(inside), "\n", plain(f"  {frame.code}", "bold"))


def _evidence(cause: Cause) -> Iterator[Row]:
    alike: dict[str, list[str]] = {}
    for element in cause.elements:
        if element.operands and element.position:
            alike.setdefault(_values(element), []).append(str(list(element.position)))
    lines = [f"{' '.join(positions)}  {values}" for values, positions in alike.items()]
    if lines:
        yield "values", Text("\n").join(map(plain, lines))
    if cause.samples:
        noun = "sample" if len(cause.samples) == 1 else "samples"
        yield "batch", plain(f"only {noun} {', '.join(map(str, cause.samples))}")
    yield from under_one_label("given", map(_operand, cause.operands))


def _values(element: Element) -> str:
    operands = ", ".join(f"{name} = {number(value)}" for name, value in element.operands.items())
    return f"{operands} -> {'gradient ' if element.gradient else ''}{number(element.result)}"


def _operand(operand: Operand) -> Text:
    if operand.made is None:
        return plain(operand.description)
    site = operand.made.site
    how = "first seen" if site.phase == "data" else "allocated" if site.name == "empty" else f"from {op_phrase(site)}"
    code = site.stack.telling_frame.code
    return Text.assemble(plain(f"{operand.description}, {how} at {line_of(site.stack)}  "), plain(code, "dim"))


def _stops(path: list[Link], cause: Cause | None) -> list[str]:
    """Where it began, the cause, and the points at which it changed its kind or entered the backward pass."""
    if not path:
        return []
    shown, passed = path[0], 0
    stops = [_stop(shown) if shown.place.site.op_type else _first_sight(shown)]
    for link in path[1:]:
        if not link.place.site.op_type or link.place.site.name in MOVES:
            continue
        if len(stops) < _MOST_STOPS and _is_turn(shown, link, cause):
            stops += [*_passed(passed), _stop(link, shown)]
            shown, passed = link, 0
        else:
            passed += 1
    return stops + _passed(passed)


def _passed(ops: int) -> list[str]:
    return [plural(ops, "op")] if ops > 1 else []


def _first_sight(link: Link) -> str:
    """Of a value that no recorded op made, which need not be data."""
    return f"{link.kind} first seen at {line_of(link.place.site.stack)}"


def _is_turn(shown: Link, link: Link, cause: Cause | None) -> bool:
    turns_nan = link.kind == "NaN" and shown.kind != "NaN"
    turns_back = link.place.site.phase == "backward" and shown.place.site.phase != "backward"
    return turns_nan or turns_back or (cause is not None and link.place.index == cause.place.index)


def _stop(link: Link, previous: Link | None = None) -> str:
    site = link.place.site
    how = _HOW_INFINITY_TURNS.get(site.name) if previous and previous.kind != link.kind == "NaN" else None
    same_line = previous is not None and line_of(previous.place.site.stack) == line_of(site.stack)
    details = ", ".join(filter(None, [None if same_line else line_of(site.stack), how]))
    return f"{link.kind} in {op_phrase(site)}" + (f" ({details})" if details else "")
