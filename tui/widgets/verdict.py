"""Verdicts cut to the size of a banner. The Run tab and the full report of a comparison have the rest."""

from dataclasses import replace

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.analysis.diff import Difference
from eagerdbg.analysis.explain import Explanation
from eagerdbg.render.console import file_line, labelled, plain
from eagerdbg.render.diff import render_diff
from eagerdbg.render.explanation import render_explanation
from eagerdbg.tui.theme import TALL

_ROWS_FOR_ALL = 45


def split_headline(rendering: RenderableType) -> tuple[Text, RenderableType]:
    """The command line's renderings are a line of text, alone or in a group with the rest."""
    headline, *rest = rendering.renderables if isinstance(rendering, Group) else [rendering]
    assert isinstance(headline, Text)
    return headline, Group(*rest)


def brief_explanation(explanation: Explanation, rows: int, at_cause: bool) -> RenderableType:
    """A screen with few rows gives the reason and the fix only while the cursor is on the cause."""
    cause = explanation.cause
    if cause and rows >= _ROWS_FOR_ALL:
        cause = replace(cause, elements=cause.elements[:1])
        return render_explanation(replace(explanation, cause=cause, context=explanation.context[:1]))
    headline, _ = split_headline(render_explanation(explanation))
    if cause is None:
        return Group(headline, _labelled({"try": plain(explanation.advice)}))
    frame = cause.place.site.stack.user_frame
    line = Text.assemble(plain(file_line(frame.file, frame.line), "bold cyan"), "  ", plain(frame.code, "bold"))
    reasons = {"why": plain(cause.reason), "fix": plain(cause.fix, "green")}
    return Group(headline, line, _labelled(reasons if at_cause or rows >= TALL else {}))


def brief_difference(difference: Difference) -> RenderableType:
    headline, _ = split_headline(render_diff(difference))
    settings = "; ".join(f"{each.name}: {each.a} in A, {each.b} in B" for each in difference.settings)
    rows = {"settings": plain(settings, "yellow")}
    for label, place in (("A", difference.a), ("B", difference.b)):
        if place is not None:
            frame = place.site.stack.telling_frame
            rows[label] = Text.assemble(plain(file_line(frame.file, frame.line), "cyan"), "  ", plain(frame.code))
    rows["why"] = plain(difference.reason if difference.a else "")
    rows["fix" if difference.verdict == "different" else "try"] = plain(difference.fix, "green")
    return Group(headline, _labelled(rows))


def _labelled(rows: dict[str, Text]) -> RenderableType:
    return labelled([row for row in rows.items() if row[1]], indent=0) if any(rows.values()) else Group()
