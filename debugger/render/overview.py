"""A trace's overview, for people."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.modes import Mode
from eagerdbg.render.console import labelled, plain
from eagerdbg.text import plural, short_path
from eagerdbg.trace.model import Json

LISTED_OP_TYPES = 10
LISTED_GRAPHS = 5


def render_overview(facts: Json) -> RenderableType:
    rows: dict[str, RenderableType | None] = {
        "program": plain(facts["program"] + (f", which ended with {facts['error']}" if facts["error"] else "")),
        "process": plain(process_name(facts)),
        "trace": plain(f"{facts['mode']}; {_state(facts)}", "" if facts["complete"] else "yellow"),
        "executions": plain(_executions(facts)),
        "steps": plain(f"{facts['steps']:,}" + (f" in {facts['seconds']:.1f} s" if facts["seconds"] else "")),
        "processes": labelled(map(_process, facts["processes"]), indent=0) if "processes" in facts else None,
        "graphs": plain(_graphs(facts["graphs"])),
        "settings": _settings(facts["settings"]),
        "op types": _op_types(facts["op_types"]),
    }
    return Group(plain(short_path(facts["path"]), "bold"), labelled((key, row) for key, row in rows.items() if row))


def process_name(labels: Json) -> str:
    """Empty for the only process of a plain run."""
    rank, folder = labels.get("rank"), labels.get("process", "")
    if rank is None:
        return str(folder)
    return f"rank {rank}" + (f" ({folder})" if folder not in ("", f"rank-{rank}") else "")


def _state(facts: Json) -> str:
    if facts["losses"]:
        return "; ".join(facts["losses"])
    return "complete, but for what was left out on purpose" if facts["has_gaps"] else "complete"


def _executions(facts: Json) -> str:
    if not Mode(facts["mode"]).checks_health:
        return f"{facts['executions']:,}"
    return f"{facts['executions']:,}, of which {facts['nonfinite_executions']:,} gave a NaN or an infinity"


def _settings(settings: dict[str, str]) -> Text:
    """The run's own on the first line, then a line for each optimizer, whose settings begin with its class's name."""
    lines: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in settings.items():
        first_word, _, rest = name.partition(" ")
        if rest and not first_word.islower():
            lines[f"{first_word}: "].append(f"{rest} {value}")
        else:
            lines[""].append(f"{name} {value}")
    return Text("\n").join(plain(heading + ", ".join(lines[heading])) for heading in sorted(lines))


def _process(facts: Json) -> tuple[str, RenderableType]:
    parts = [plural(facts["executions"], "execution"), f"{facts['nonfinite_executions']:,} not finite"]
    parts += [plural(facts["steps"], "step"), facts["error"], "" if facts["complete"] else "incomplete"]
    return process_name(facts), plain(", ".join(filter(None, parts)))


def _graphs(graphs: dict[str, str]) -> str:
    names = list(dict.fromkeys(filter(None, graphs.values())))
    more = len(names) - LISTED_GRAPHS
    return ", ".join(names[:LISTED_GRAPHS]) + (f" and {more:,} more" if more > 0 else "")


def _op_types(counts: dict[str, int]) -> RenderableType | None:
    if not counts:
        return None
    width = len(f"{max(counts.values()):,}")
    commonest = [(f"{count:{width},}", plain(name)) for name, count in list(counts.items())[:LISTED_OP_TYPES]]
    table = labelled(commonest, indent=0)
    if len(commonest) == len(counts):
        return table
    return Group(plain(f"the commonest {len(commonest)} of {len(counts)}"), table)
