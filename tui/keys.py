"""Every key, once. The bindings, the footer and the help are all made from these tables."""

from collections.abc import Iterable
from typing import NamedTuple

from textual.binding import Binding, BindingType


class Key(NamedTuple):
    label: str
    actions: dict[str, str]  # By Textual's names for the keys.
    meaning: str
    hint: str = ""  # For the footer, which shows as many as fit, in order.


def bindings(keys: Iterable[Key]) -> list[BindingType]:
    """With priority a key takes effect before the next is routed, so that keys typed ahead are not lost."""
    return [Binding(names, action, priority=True) for key in keys for names, action in key.actions.items()]


HELP = Key("?", {"question_mark": "help"}, "these keys", "help")
QUIT = Key("q", {"q,ctrl+c": "app.quit"}, "quit", "quit")

EVERYWHERE = [
    Key("1-9", {str(number + 1): f"view({number})" for number in range(9)}, "go to a tab"),
    Key("c", {"c": "cause"}, "go to the cause"),
    Key("p", {"p": "choose_process"}, "choose a rank or a process"),
    Key("tab", {}, "the next pane; the mouse scrolls and chooses in any"),
    Key("z", {"z": "zoom"}, "give the pane the whole screen, or give it back"),
    Key("t", {"t": "switch_theme"}, "light or dark"),
    HELP,
    QUIT,
]

MOVING = [
    Key("↑ ↓", {"up,k": "move(-1)", "down,j": "move(1)"}, "a line; k and j too"),
    Key("pgup pgdn", {"pageup": "page(-1)", "pagedown": "page(1)"}, "a page"),
    Key("home end", {"home,g": "edge(-1)", "end,G": "edge(1)"}, "the first or last line; g and G too"),
    Key("enter", {"enter": "choose"}, "open the line; a click on a #index or on a tensor's id opens that"),
]

RUN = [
    Key("2", {}, "every op", "browse the ops"),
    Key("3", {}, "gradients and activations by module; a click on a chart here goes to that step", "charts"),
    Key("c", {}, "go to the cause", "cause"),
]

OPS = [
    Key("/", {"slash": "filter"}, "filter as you type: attn op:log step:10:20 phase:backward nonfinite", "filter"),
    Key("← →", {"left,h": "producer", "right,l": "consumer"}, "to what made an operand, or used a result", "flow"),
    Key(
        "[ ]",
        {"left_square_bracket": "chain(-1)", "right_square_bracket": "chain(1)"},
        "along the chain from the cause to the damage",
        "chain",
    ),
    Key("s", {"s": "swap"}, "on a small screen: operands, source or stack", "source"),
    Key("n N", {"n": "nonfinite(1)", "N": "nonfinite(-1)"}, "the next or previous op with a NaN or an infinity", "NaN"),
    Key("b", {"b,backspace": "back"}, "back to where you were", "back"),
    Key(":", {"colon,number_sign": "go"}, "go to an index (1775) or a step (s12)", "go to"),
    Key("f", {"f": "counterpart"}, "between a backward op and its forward op", "fwd/bwd"),
    Key(", .", {"comma": "step(-1)", "full_stop": "step(1)"}, "the previous or next step", "step"),
    Key("enter", {}, "the op's tensors, or its computation if it has a graph", "values"),
    Key("a", {"a": "all_frames"}, "unfold the library frames of the stack", "all frames"),
    Key("F", {"F": "follow"}, "stay on the newest op of a run that is still going", "follow"),
    Key("esc", {"escape": "clear"}, "clear the filter"),
]

STEPS = [
    Key("← →", {"left,h": "shift(-1)", "right,l": "shift(1)"}, "the previous or next step; or click a chart", "step"),
    Key("↑ ↓", {}, "choose a module", "module"),
    Key("enter", {}, "go to the module's first op in the step", "go to ops"),
    Key("space", {"space": "fold"}, "fold or unfold the module", "fold"),
    Key("H L", {"H,shift+left": "leap(-1)", "L,shift+right": "leap(1)"}, "a twentieth of the run", "leap"),
    Key("n N", {"n": "nonfinite(1)", "N": "nonfinite(-1)"}, "the next or previous step that is not finite", "NaN"),
    Key(":", {"colon": "go"}, "go to a step", "go to"),
]

TENSOR = [
    Key(
        "[ ]",
        {"left_square_bracket": "tensor(-1)", "right_square_bracket": "tensor(1)"},
        "the op's previous or next tensor",
        "tensor",
    ),
    Key("/", {"slash": "slice"}, "slice, as in NumPy: 0, :, 10:20", "slice"),
    Key("n N", {"n": "nonfinite(1)", "N": "nonfinite(-1)"}, "the next or previous NaN or infinity", "NaN"),
    Key("← →", {"left,h": "column(-1)", "right,l": "column(1)"}, "a column; or click the map", "column"),
    Key(", .", {"comma": "kept(-1)", "full_stop": "kept(1)"}, "the previous or next op whose values were kept", "op"),
    Key("esc", {"escape": "clear"}, "the whole tensor again, then back to the ops", "back"),
]

GRAPH = [
    Key("enter", {}, "into the computation that the instruction calls", "open callee"),
    Key("b", {"b,backspace": "back"}, "back to the caller", "back"),
    Key(
        "[ ]",
        {"left_square_bracket": "computation(-1)", "right_square_bracket": "computation(1)"},
        "the previous or next computation",
        "computation",
    ),
    Key(", .", {"comma": "run(-1)", "full_stop": "run(1)"}, "the previous or next execution of a graph", "execution"),
]

REPORT = [
    Key("↑ ↓", {}, "scroll, or choose an op", "scroll"),
    Key("tab", {}, "between the report and the ops that it names", "ops"),
    Key("enter", {}, "go to the op", "go to op"),
    Key("r", {"r": "again"}, "analyse again, for a run that has grown", "again"),
]

REPLAY = [
    Key("e", {"e": "replay(True)"}, "replay the op that is selected in the Ops tab", "selected op"),
    Key("f", {"f": "replay(False)"}, "replay the fault", "the fault"),
    *REPORT,
]

DIFF = [
    Key("d", {"d": "divergence"}, "go to where the runs part", "divergence"),
    Key("n N", {"n": "differing(1)", "N": "differing(-1)"}, "the next or previous op that differs", "differing"),
    Key("r", {"r": "report"}, "the full report, with how the difference grows by module and step", "report"),
    Key("s", {"s": "swap"}, "operands, source or stack", "source"),
    Key("o", {"o": "other"}, "compare with another trace, or another rank", "other run"),
    Key("enter", {}, "open run A's op in the Ops tab", "open"),
    Key("= ≈ ≠", {}, "the same bits, equal as far as the summaries show, or different"),
    Key("< > ?", {}, "only in A, only in B, or nothing to compare"),
]
