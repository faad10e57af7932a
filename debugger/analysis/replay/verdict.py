"""Chooses the op to replay, runs it both ways, and says what that shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eagerdbg.analysis.explain import Explanation, explain_run
from eagerdbg.analysis.lifting import Lifting, ancestry, lift
from eagerdbg.analysis.lifting.graph import INPUT, Unsupported
from eagerdbg.analysis.processes import blamed_process
from eagerdbg.analysis.replay.comparison import compare
from eagerdbg.analysis.replay.doubt import doubtful_leaves, spurious_differences
from eagerdbg.analysis.replay.findings import Replay
from eagerdbg.analysis.replay.recovery import Recovery
from eagerdbg.analysis.replay.running import Arrays, Runner
from eagerdbg.analysis.replay.script import write_script
from eagerdbg.analysis.replay.trial import try_rewrite
from eagerdbg.analysis.wording import line_of, number, op_at_line, op_phrase
from eagerdbg.blame import constant_kinds
from eagerdbg.engine.shapes import Array
from eagerdbg.errors import EagerdbgError
from eagerdbg.families import ELEMENTWISE, MOVES, TAKES_INFINITE_SETTING
from eagerdbg.log.layout import NAN, NONFINITE
from eagerdbg.modes import Mode
from eagerdbg.text import plural
from eagerdbg.trace.model import Execution, Tensor
from eagerdbg.trace.processes import working_processes
from eagerdbg.trace.trace import Trace

_MAX_OPS = 256
_MAX_ELEMENTS = 1 << 25  # Of all the op's ancestors together.
_NAMED_DOUBTS = 3


def replay_run(traces: Sequence[Trace], index: int | None = None, since: int | None = None) -> Replay:
    """The fault that `explain` finds, or execution `index` of the first process that has executions.

    Its ancestors are replayed too, as far back as `since` if that is given.
    """
    if index is None:
        explanation = explain_run(list(traces))
        trace = blamed_process(traces, explanation)
        result = _replay_fault(trace, explanation, since)
    else:
        trace = working_processes(traces)[0]
        result = _replay_execution(trace, trace.execution(index), since)
    return replace(result, rank=trace.rank) if result.execution else result


def replay(trace: Trace, index: int | None = None, since: int | None = None) -> Replay:
    return replay_run([trace], index, since)


def _replay_execution(trace: Trace, execution: Execution, since: int | None) -> Replay:
    if not execution.outputs:
        raise EagerdbgError(f"execution {execution.index} has no result to replay")
    results = [trace.tensor(each) for each in execution.outputs]
    return _replay(trace, execution, next((each for each in results if each.nonfinite), results[0]), since)


def _replay_fault(trace: Trace, explanation: Explanation, since: int | None) -> Replay:
    if explanation.cause is None:
        if explanation.verdict == "healthy":
            first = "" if trace.mode is Mode.FULL_TENSOR else "record with --mode full-tensor, then "
            return Replay("nothing", "there is no fault to replay", advice=f"{first}choose an op with --index N")
        return Replay("unknown", explanation.summary, advice=explanation.advice)
    fault = None if explanation.cause.kind == "bad-data" else _first_computed(trace, explanation)
    if fault is None:
        return Replay("nothing", f"no op computed a NaN or an infinity: {explanation.cause.reason}")
    result = _replay(trace, *fault, since)
    if explanation.cause.kind == "runaway-growth":
        result.notes.append("the parameters are running away, so a wider dtype only puts the overflow off")
    return result


def _first_computed(trace: Trace, explanation: Explanation) -> tuple[Execution, Tensor] | None:
    """Where it began, unless that is a mask or data: then the op that `explain` blames for making it harmful."""
    candidates = [trace.producer(trace.tensor(link.tensor)) for link in explanation.path[:1]]
    cause = explanation.cause
    blamed = trace.execution(cause.place.index) if cause and cause.place.site.op_type else None
    for execution in filter(None, [*candidates, blamed]):
        if _computes_its_fault(trace, execution):
            carried = {link.tensor for link in explanation.path}
            results = [each for each in map(trace.tensor, execution.outputs) if each.nonfinite]
            return execution, next((each for each in results if each.id in carried), results[0])
    return _chosen_by_framework(trace, explanation, blamed) if blamed else None


def _chosen_by_framework(trace: Trace, explanation: Explanation, blamed: Execution) -> tuple[Execution, Tensor] | None:
    """A function such as `logdet` computes finite parts, and then picks a NaN where they show that it has no value."""
    if blamed.flags or not blamed.inputs:
        return None
    first_users = (row for link in explanation.path for row in trace.consumers(link.tensor)[:1].tolist())
    for user in map(trace.execution_at, first_users):
        if user.site.name == "where" and user.site.stack is blamed.site.stack and user.flags:
            return user, trace.tensor(user.outputs[0])
    return None


def _computes_its_fault(trace: Trace, execution: Execution) -> bool:
    """As opposed to bringing a NaN or an infinity in, or writing one that the program spelled out."""
    name, written = execution.site.name, constant_kinds(trace.arguments(execution))
    only_moves = name in MOVES and not any(trace.tensor(each).nonfinite for each in execution.inputs)
    is_spelled_out = bool(written & NAN) or (written == execution.flags and name not in TAKES_INFINITE_SETTING)
    return bool(execution.inputs and execution.flags) and not (only_moves or is_spelled_out or name == "enter")


def _replay(trace: Trace, execution: Execution, result: Tensor, since: int | None) -> Replay:
    if since is not None and since > execution.index:
        raise EagerdbgError(f"--since {since} is after the op to replay, which is {execution.index}")
    starts = [execution, *filter(None, [trace.forward_of(execution)])]
    indexes = ancestry(trace, starts, _MAX_OPS, _MAX_ELEMENTS)
    lifting = lift(trace, [index for index in indexes if index >= (since or 0)])
    if result.id not in lifting.node_of:
        return Replay("unknown", f"{execution.site.op_type} has too many results to replay", execution)
    roots = [lifting.node_of[result.id], *(lifting.node_of.get(each) for each in starts[-1].outputs[:1])]
    for use_framework in (False, True):
        recovery = Recovery(lifting, [root for root in roots if root is not None], use_framework)
        outcome = _judge(recovery, execution, result)
        if outcome.finite_in_float64 or not recovery.needs_framework:
            break
    if outcome.reproduced and result.nonfinite:
        outcome = replace(outcome, rewrite=try_rewrite(trace, execution, use_framework))
    return _with_rewrite(outcome)


def _judge(recovery: Recovery, execution: Execution, result: Tensor) -> Replay:
    lifting, notes = recovery.lifting, []
    target = lifting.node_of[result.id]
    if (term := _failing_term(recovery, target)) is not None:
        target = term
        notes.append("the op overwrote its first operand, which was finite; the term that it added is replayed")
    if target not in recovery.computed:
        return _not_replayed(recovery, execution, target)
    offending = _offending(recovery, target, result.flags & NONFINITE)
    position = tuple(map(int, np.unravel_index(offending.argmax(), offending.shape))) if offending.any() else None
    corner = recovery.corner or (0,) * offending.ndim
    if recovery.dims:
        notes.append("only a part of the tensors was kept, and that part is replayed")
    outcome = Replay("unknown", "", execution, True, notes=notes)
    if position is not None:
        outcome = replace(outcome, position=tuple(map(sum, zip(position, corner, strict=False))))
    try:
        wide, finite, doubtful = _in_float64(recovery, target, offending, execution.step)
    except Unsupported as error:
        script = None if position is None else write_script(recovery, execution, target, position)
        return replace(outcome, script=script, summary=f"it runs again as recorded, but not in float64: {error}")
    outcome = replace(outcome, ops=compare(recovery, wide, execution, target, position))
    if position is None:
        return _conclude_finite(outcome)
    first = outcome.first_beyond_tolerance if finite else None
    lost_at = lifting.node_of.get(first.execution.outputs[0]) if first else None
    outcome = replace(outcome, script=write_script(recovery, execution, target, position, lost_at))
    what = f"{op_phrase(execution.site)} gives {number(float(recovery.values[target][position]))}"
    return _conclude(replace(outcome, finite_in_float64=None if doubtful else finite), what, recovery, doubtful)


def _in_float64(recovery: Recovery, target: int, offending: Array, step: int) -> tuple[Arrays, bool, list[int]]:
    """The values, whether the offending elements are finite, and if not, the leaves whose rounding may be to blame."""
    for at in set(spurious_differences(recovery, target, step)) - {target}:
        del recovery.computed[at]
    runner, leaves = Runner(recovery.lifting, wide=True, dims=recovery.dims), recovery.leaves([target])

    def is_cured(given: Arrays) -> bool:
        return bool(np.isfinite(runner.run([target], given)[target][offending]).all())

    wide = runner.run([target], leaves)
    finite = bool(np.isfinite(wide[target][offending]).all())
    return wide, finite, [] if finite else doubtful_leaves(recovery.lifting, leaves, step, is_cured)


def _conclude_finite(outcome: Replay) -> Replay:
    first = outcome.first_beyond_tolerance
    summary = f"{plural(len(outcome.ops), 'op')} replayed, all within tolerance of float64"
    if first is not None:
        summary = f"the result is finite, but {op_at_line(first.execution.site)} is beyond tolerance of float64"
    return replace(outcome, verdict="finite", summary=summary, finite_in_float64=True)


def _conclude(outcome: Replay, what: str, recovery: Recovery, doubtful: list[int]) -> Replay:
    first = outcome.first_beyond_tolerance or outcome.ops[-1]
    if outcome.finite_in_float64:
        summary = f"the precision ran out: {what} in {first.dtype}, and is finite in float64"
        return replace(outcome, verdict="precision", summary=summary)
    if not doubtful:
        also = "in float64" if outcome.ops[-1].dtype == "float64" else "in float64 too"
        return replace(outcome, verdict="formula", summary=f"the formula fails on these numbers: {what} {also}")
    outcome.notes.extend(dict.fromkeys(_why_no_earlier(recovery, at) for at in doubtful[-_NAMED_DOUBTS:]))
    summary = f"{what} again, but the values kept do not reach back far enough to try float64"
    return replace(outcome, summary=summary, advice=_advice(recovery.lifting.trace, first.execution))


def _with_rewrite(outcome: Replay) -> Replay:
    """If the same function, written another way, is finite, then even float64 was only too narrow."""
    trial = outcome.rewrite
    if not (trial and trial.kind == "exact" and trial.before and trial.after and outcome.verdict == "formula"):
        return outcome
    if trial.rule.startswith("masked-") or all(trial.before) or not all(trial.after):
        return outcome
    _, _, what = outcome.summary.partition(": ")
    summary = f"the precision ran out: {what}, but an exact rewrite is finite"
    return replace(outcome, verdict="precision", summary=summary)


def _failing_term(recovery: Recovery, target: int) -> int | None:
    """An update in place destroys the weights, but if they were finite, a term that is not finite is the fault."""
    node, lifting = recovery.graph.nodes[target], recovery.lifting
    if target in recovery.computed or node.op not in ("add", "sub"):
        return None
    old, term = node.operands
    was_finite = old not in recovery.values and [each.health for each in lifting.tensors.get(old, ())][:1] == ["finite"]
    is_own = term in recovery.computed and term not in lifting.tensors
    return term if was_finite and is_own and not np.isfinite(recovery.computed[term]).all() else None


def _offending(recovery: Recovery, target: int, kinds: int) -> Array:
    """The elements that the op spoiled, as opposed to a mask or a missing value that it passed on."""
    value, node = recovery.values[target], recovery.graph.nodes[target]
    if not kinds or value.dtype.kind != "f":
        return np.zeros(value.shape, bool)
    operands = [recovery.values[at] for at in node.operands] if node.op in ELEMENTWISE | {"log_softmax"} else []
    fresh = ~np.isfinite(value)
    for operand in operands:
        fresh = fresh & ~np.isnan(operand) & (np.isnan(value) | np.isfinite(operand))
    return np.asarray(fresh if fresh.any() else ~np.isfinite(value))


def _not_replayed(recovery: Recovery, execution: Execution, target: int) -> Replay:
    if target in recovery.obstacles:
        return Replay("unknown", _why_no_earlier(recovery, target), execution)
    summary = f"the values that {op_at_line(execution.site)} worked on were not kept"
    return Replay("unknown", summary, execution, advice=_advice(recovery.lifting.trace, execution))


def _why_no_earlier(recovery: Recovery, at: int) -> str:
    lifting = recovery.lifting
    maker = _maker(lifting, at)
    if maker is None:
        return recovery.obstacles.get(at, "a tensor that was written through a view was kept without its history")
    if at in recovery.obstacles:
        return f"{maker.site.op_type} ({line_of(maker.site.stack)}) cannot be replayed: {recovery.obstacles[at]}"
    reach = "is beyond the replayed ops" if lifting.graph.nodes[at].op == INPUT else "was kept without its operands"
    return f"the result of {op_at_line(maker.site)} {reach}"


def _maker(lifting: Lifting, at: int) -> Execution | None:
    tensors = lifting.tensors.get(at)
    return lifting.trace.producer(tensors[0]) if tensors else None


def _advice(trace: Trace, execution: Execution) -> str:
    if trace.mode is Mode.FULL_TENSOR:
        return ""
    return f"record with --mode full-tensor --steps {execution.step}, which keeps every value of that step"
