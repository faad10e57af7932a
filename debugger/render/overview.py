"""A trace's overview, for people."""

from rich.console import Group, RenderableType

from eagerdbg.render.console import labelled, plain
from eagerdbg.text import short_path
from eagerdbg.trace.model import Json

LISTED_OP_TYPES = 10
LISTED_GRAPHS = 5


def render_overview(facts: Json) -> RenderableType:
    state = "; ".join(facts["losses"]) or "complete" + ", but for what was left out on purpose" * facts["has_gaps"]
    nonfinite = f", of which {facts['nonfinite_executions']:,} gave a NaN or an infinity"
    checked = facts["mode"] not in ("no-tensor", "shape")
    rows: dict[str, RenderableType | None] = {
        "program": plain(facts["program"] + (f", which ended with {facts['error']}" if facts["error"] else "")),
        "process": plain(process_name(facts)),
        "trace": plain(f"{facts['mode']}; {state}", "" if facts["complete"] else "yellow"),
        "executions": plain(f"{facts['executions']:,}" + nonfinite * checked),
        "steps": plain(f"{facts['steps']:,}" + f" in {facts['seconds']:.1f} s" * bool(facts["seconds"])),
        "processes": labelled(map(_process, facts["processes"]), indent=0) if "processes" in facts else None,
        "graphs": plain(_graphs(facts["graphs"])),
        "settings": plain(", ".join(f"{name} {value}" for name, value in facts["settings"].items())),
        "op types": _op_types(facts["op_types"]),
    }
    return Group(plain(short_path(facts["path"]), "bold"), labelled((key, row) for key, row in rows.items() if row))


def process_name(labels: Json) -> str:
    """Empty for the only process of a plain run."""
    rank, folder = labels.get("rank"), labels.get("process", "")
    if rank is None:
        return str(folder)
    return f"rank {rank}" + (f" ({folder})" if folder not in ("", f"rank-{rank}") else "")


def _process(facts: Json) -> tuple[str, RenderableType]:
    parts = [f"{facts['executions']:,} executions", f"{facts['nonfinite_executions']:,} not finite"]
    parts += [f"{facts['steps']:,} steps", facts["error"], "" if facts["complete"] else "incomplete"]
    return process_name(facts), plain(", ".join(filter(None, parts)))


def _graphs(graphs: dict[str, str]) -> str:
    names = list(dict.fromkeys(filter(None, graphs.values())))
    more = len(names) - LISTED_GRAPHS
    return ", ".join(names[:LISTED_GRAPHS]) + (f" and {more:,} more" if more > 0 else "")


def _op_types(counts: dict[str, int]) -> RenderableType | None:
    width = len(f"{max(counts.values(), default=0):,}")
    commonest = [(f"{count:,}".rjust(width), plain(name)) for name, count in list(counts.items())[:LISTED_OP_TYPES]]
    heading = [plain(f"the commonest {len(commonest)} of {len(counts)}")] * (len(counts) > len(commonest))
    return Group(*heading, labelled(commonest, indent=0)) if counts else None
