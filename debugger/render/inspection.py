"""One execution in full, for people."""

import itertools
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from eagerdbg.render.console import file_line, labelled, plain
from eagerdbg.render.overview import process_name
from eagerdbg.text import plural, short_device, short_path
from eagerdbg.trace.model import Json

_LISTED_CONSUMERS = 4
_TRAITS = {"view": "a view", "in_place": "in place", "kept": "values kept"}


def render_inspection(facts: Json, all_frames: bool = False) -> RenderableType:
    module = f", in {facts['module']}" if facts["module"] else ""
    title = plain(f"#{facts['index']} {facts['op_type']}: step {facts['step']}, {facts['phase']}{module}", "bold")
    settings = [f"{name}={value}" for name, value in facts["arguments"].items() if not _holds_tensor(value)]
    sections: dict[str, Iterable[Text]] = {
        "process": list(_process(facts)),
        "raised": [plain(facts["error"], "red")] if facts["error"] else [],
        "forward": [plain(f"{facts['derivative']} of {_execution(facts['forward'])}")] if facts["forward"] else [],
        "graph": [plain(facts["graph_id"])] if facts["graph_id"] else [],
        "arguments": [plain(", ".join(settings))] if settings else [],
        "operands": [line for tensor in facts["operands"] for line in (tensor_line(tensor), _origin(tensor))],
        "results": [line for tensor in facts["results"] for line in (tensor_line(tensor), *_consumers(tensor))],
        "stack": [_stack_line(frame) for frame in _with_innermost(facts["stack"], all_frames)],
        "source": [_source_line(line, facts["line"]) for line in facts["source"]],
    }
    return Group(title, labelled((label, Text("\n").join(lines)) for label, lines in sections.items() if lines))


def _process(facts: Json) -> Iterator[Text]:
    if name := process_name(facts):
        if others := len(facts.get("also_in", ())):
            name += f"; {others} more with this index (choose with --rank, or name its folder)"
        yield plain(name)


def _holds_tensor(argument: object) -> bool:
    return isinstance(argument, dict) or (isinstance(argument, list) and any(map(_holds_tensor, argument)))


def _execution(site: Json) -> str:
    return f"#{site['index']} {site['op_type']} ({_line(site)})"


def _line(place: Json) -> str:
    frame = place["model_frame"] or place  # The user's line is the same for every op of a library's model.
    return file_line(frame["file"], frame["line"])


def tensor_line(tensor: Json) -> Text:
    measure = "norm" if tensor["value"] is None else "value"
    facts = [f"{key} {tensor[key]:.5g}" for key in (measure, "min", "max", "mean") if tensor.get(key) is not None]
    facts += [label for key, label in _TRAITS.items() if tensor[key]]
    name = f" {tensor['name']}" if tensor["name"] else ""
    parts = [
        plain(f"t{tensor['id']}{name}", "cyan"),
        plain(f"{tensor['type']} {short_device(tensor['device'])}".strip()),
        plain(tensor["health"] or "", "red" if tensor["nonfinite"] else ""),
        plain(", ".join(facts)),
    ]
    return Text("  ").join(filter(None, parts))


def _origin(tensor: Json) -> Text:
    if tensor["producer"]:
        return plain(f"  from {_execution(tensor['producer'])}", "dim")
    seen = tensor["first_seen"]
    return plain(f"  {seen['how']}; first seen at {_line(seen)}" if seen else "  its record is lost", "dim")


def _consumers(tensor: Json) -> list[Text]:
    users = [_execution(site) for site in tensor["consumers"][:_LISTED_CONSUMERS]]
    if more := tensor["consumer_count"] - len(users):
        users.append(f"{more:,} more")
    return [plain(f"  used by {user}", "dim") for user in users or ["no op"]]


def fold_frames(frames: list[Json], all_frames: bool = False) -> Iterator[Json | int]:
    """The user's frames and the innermost of the model's. A number stands for so many others."""
    model = next((frame for frame in reversed(frames) if frame["owner"] != "framework"), None)
    for shown, group in itertools.groupby(frames, lambda each: all_frames or each["owner"] == "user" or each is model):
        run = list(group)
        yield from run if shown else [len(run)]


def _with_innermost(frames: list[Json], all_frames: bool) -> list[Json | int]:
    """The innermost frame stays in view, for an op that a framework called may be nowhere on the user's line."""
    shown = list(fold_frames(frames, all_frames))
    if shown and isinstance(folded := shown[-1], int):
        shown[-1:] = [folded - 1, frames[-1]] if folded > 1 else [frames[-1]]
    return shown


def _stack_line(frame: Json | int) -> Text:
    if isinstance(frame, int):
        return plain(f"({plural(frame, 'library frame')})", "dim")
    place = plain(f"{short_path(frame['file'])}:{frame['line']}", "cyan")
    return Text.assemble(place, plain(f" in {frame['function']}  "), plain(frame["code"], "dim"))


def _source_line(line: Json, current: int) -> Text:
    here = line["line"] == current
    return plain(f"{'>' if here else ' '} {line['line']:>4}  {line['text']}", "bold" if here else "dim")
