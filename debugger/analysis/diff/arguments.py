"""Two paired nodes were given other arguments."""

import sys
from typing import Any

from eagerdbg.analysis.diff.comparison import Comparison
from eagerdbg.analysis.diff.findings import Parting
from eagerdbg.analysis.diff.phrases import op_of, optimizer_code

_PLACEMENT = {"device", "layout", "pin_memory", "non_blocking", "memory_format", "generator"}
_MODE_FLAGS = {"training", "train", "is_training"}
_PICKS = {"slice", "gather", "split"}
_DEFAULT = object()  # An argument that the call leaves out.
_MOST_TOLD = 4
_LONGEST_VALUE = 80


def other_mode(both: Comparison, ours: int, theirs: int) -> Parting | None:
    changed = _changed(both, ours, theirs)
    for flag in _MODE_FLAGS & changed.keys():
        training, evaluating = ("A", "B") if changed[flag][0] == "True" else ("B", "A")
        modes = f"in training mode in {training} and in eval mode in {evaluating}"
        return Parting(ours, theirs, "mode", f"train/eval mode: {op_of(both.a, ours)} runs {modes}")
    return None


def other_arguments(both: Comparison, ours: int, theirs: int) -> Parting | None:
    changed, site = _changed(both, ours, theirs), both.a.site(ours)
    if not changed or (site.name in ("reshape", "broadcast", "empty") and not both.differs[ours]):
        return None
    changes = [f"{name} is {_brief(first)} in A and {_brief(second)} in B" for name, (first, second) in changed.items()]
    told = f"in {op_of(both.a, ours)}, {'; '.join(changes[:_MOST_TOLD])}"
    if changed.keys() == {"dtype"}:
        return Parting(ours, theirs, "dtype", f"another dtype: {told}")
    if site.phase == "data" or (site.name in _PICKS and site.phase == "forward" and not site.stack.module):
        return Parting(ours, theirs, "data", f"other data: the runs take other elements, or another order; {told}")
    if site.phase == "optimizer":
        reason = f"another argument in the optimizer (a hyper-parameter, its schedule or the step count): {told}"
        return Parting(ours, theirs, "argument", reason + optimizer_code(site))
    return Parting(ours, theirs, "argument", f"another argument: {told}")


def has_long_list(value: Any) -> bool:
    """Whether an argument is, or holds, a Python list that was too long for its items to be recorded."""
    if isinstance(value, list):
        return any(map(has_long_list, value))
    return isinstance(value, dict) and "some of" in value


def _changed(both: Comparison, ours: int, theirs: int) -> dict[str, tuple[str, str]]:
    """By name, each argument that differs, as it reads in A and in B."""
    first, second = both.a.arguments(ours), both.b.arguments(theirs)
    ignored = _PLACEMENT | ({"dtype"} if both.tolerance else set())
    if both.a.site(ours).op_type.replace("_.", ".") != both.b.site(theirs).op_type.replace("_.", "."):
        ignored |= first.keys() ^ second.keys()  # Two forms of one op have their own parameters.
    shown = {
        name: _shown_apart(first.get(name, _DEFAULT), second.get(name, _DEFAULT))
        for name in {**first, **second}
        if name not in ignored and first.get(name) != second.get(name)
    }
    return {name: (in_a, in_b) for name, (in_a, in_b) in shown.items() if in_a != in_b}


def _shown_apart(first: Any, second: Any) -> tuple[str, str]:
    """With all their digits, if it takes that to tell them apart."""
    digits = 7 if _show(first, 7) != _show(second, 7) else 17
    return _show(first, digits), _show(second, digits)


def _show(value: Any, digits: int) -> str:
    if value is _DEFAULT:
        return "the default"
    if value == sys.maxsize:  # As PyTorch spells the open end of a slice.
        return "the end"
    if isinstance(value, dict) and isinstance(value.get("slice"), list):
        return ":".join("" if bound is None else _show(bound, digits) for bound in value["slice"]).removesuffix(":")
    if isinstance(value, dict):
        return "a tensor"
    if isinstance(value, list):
        if len(value) > 1 and all(isinstance(item, dict) and "slice" not in item for item in value):
            return f"{len(value)} tensors"
        return f"[{', '.join(_show(item, digits) for item in value)}]"
    return f"{value:.{digits}g}" if isinstance(value, float) else repr(value)


def _brief(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
