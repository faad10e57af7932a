"""Faults inside `torch.distributions`, told in terms of the distribution, as the user cannot change its formulas."""

import re
from dataclasses import replace
from itertools import dropwhile, takewhile
from pathlib import PurePath

from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.sources import maker_of
from eagerdbg.families import EXPONENTIALS
from eagerdbg.trace.model import Execution, Frame, Stack, Tensor
from eagerdbg.trace.trace import Trace

REJECTION = re.compile(r"Expected (parameter \w+|value argument) .*(satisfy the constraint|within the support)")
_OPS_EXAMINED = 128
_IMPOSSIBLE = {"log-of-zero", "log-of-negative", "masked-entry-used", "outside-domain"}
_UNDERFLOWS = EXPONENTIALS | {"softplus", "sigmoid"}
_INTO_THE_SUPPORT = (
    "clamp the value to just inside the support, by a margin such as 1e-6, or use a distribution that covers it"
)
# The first whose pattern is in the message of a rejection gives the fix.
_REJECTION_FIXES = [
    (r"value argument", _INTO_THE_SUPPORT),
    (r"PositiveDefinite", "make the matrix symmetric, and add a small multiple of the identity to it"),
    (r"LowerCholesky", "keep only the lower triangle, and make its diagonal positive with softplus(x) + 1e-6"),
    (r"Simplex|parameter probs", "pass the raw scores as `logits=`, or make the probabilities valid first"),
    (r"GreaterThan", "make the parameter positive first, such as softplus(x) + 1e-6"),
    (r"", "bring the parameter into the range that the message gives"),
]


def call_into_distributions(stack: Stack) -> Frame | None:
    return next((each for each in stack.frames if PurePath(each.file).parts[-3:-1] == ("torch", "distributions")), None)


def in_the_users_terms(cause: Cause) -> Cause:
    call = call_into_distributions(cause.place.site.stack)
    if call is None or cause.place.site.derivative or is_in_transform(cause.place.site.stack):
        return cause
    if call.function == "kl_divergence" and cause.kind in _IMPOSSIBLE:
        text = "the KL divergence is infinite: the second distribution gives probability 0 where the first does not"
        fix = "smooth the second distribution (add a small count to each class), or widen its support"
        return replace(cause, kind="zero-probability", reason=text, fix=fix, rule=None)
    if call.function == "log_prob" and cause.kind in _IMPOSSIBLE:
        text = f"the value is on the edge of the distribution's support, or outside it. In log_prob, {cause.reason}"
        return replace(cause, kind="zero-probability", reason=text, fix=_INTO_THE_SUPPORT, rule=None)
    if cause.kind in ("division-by-zero", "zero-over-zero"):
        fix = "put a floor under the distribution's scale, such as scale + 1e-6: its square underflows to 0 early"
        return replace(cause, fix=fix, rule=None)
    return cause


def is_in_transform(stack: Stack) -> bool:
    """Whether the op ran in a transform of a distribution, where the user cannot rewrite it."""
    return any(PurePath(frame.file).parts[-2:] == ("distributions", "transforms.py") for frame in stack.frames)


def failed_check(trace: Trace) -> tuple[Execution, Tensor] | None:
    """The first op of the last check of a constraint, and the tensor that it checked."""
    latest = map(trace.execution_at, reversed(range(len(trace))[-_OPS_EXAMINED:]))
    check = takewhile(_is_in_a_check, dropwhile(lambda execution: not _is_in_a_check(execution), latest))
    for execution in reversed(list(check)):
        if execution.inputs and (checked := trace.tensor(execution.inputs[0])).spec.dtype != "bool":
            return (execution, checked) if call_into_distributions(execution.site.stack) else None
    return None


def _is_in_a_check(execution: Execution) -> bool:
    return any(frame.function == "check" for frame in execution.site.stack.frames)


def rejection_fix(trace: Trace, error: str, checked: Tensor) -> str:
    maker = maker_of(trace, checked)
    if maker and maker.site.name in _UNDERFLOWS and "parameter" in error and "GreaterThan" in error:
        return f"{maker.site.name} has underflowed to 0: clamp its input to at least -20, or add 1e-6 to its result"
    return next(fix for pattern, fix in _REJECTION_FIXES if re.search(pattern, error))
