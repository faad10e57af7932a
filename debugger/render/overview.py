"""A trace's overview, for people."""

from rich.console import Group, RenderableType

from eagerdbg.render.console import labelled, plain
from eagerdbg.text import short_path
from eagerdbg.trace.model import Json

LISTED_OP_TYPES = 10


def render_overview(facts: Json) -> RenderableType:
    op_types = list(facts["op_types"].items())
    commonest = [
        (f"{count:,}".rjust(len(f"{op_types[0][1]:,}")), plain(name)) for name, count in op_types[:LISTED_OP_TYPES]
    ]
    state = "; ".join(facts["losses"]) or "complete"
    rows: list[tuple[str, RenderableType]] = [
        ("program", plain(facts["program"] + (f", which ended with {facts['error']}" if facts["error"] else ""))),
        ("trace", plain(f"{facts['mode']}; {state}", "" if facts["complete"] else "yellow")),
        (
            "executions",
            plain(f"{facts['executions']:,}, of which {facts['nonfinite_executions']:,} gave a NaN or an infinity"),
        ),
        ("steps", plain(f"{facts['steps']:,} in {facts['seconds']:.1f} s")),
        ("settings", plain(", ".join(f"{name} {value}" for name, value in facts["settings"].items()))),
        ("op types", Group(plain(f"the commonest {len(commonest)} of {len(op_types)}"), labelled(commonest, indent=0))),
    ]
    return Group(plain(short_path(facts["path"]), "bold"), labelled(rows))
