"""Records one op: its operands before it runs, and its results afterwards."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from eagerdbg.blame import constant_kinds
from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import NAN, NONFINITE, Role
from eagerdbg.recorder.adapters.calls import new_call
from eagerdbg.recorder.adapters.numpy.arguments import Arguments, has_foreign_data, tensors_in
from eagerdbg.recorder.adapters.numpy.backend import SCALARS, is_tensor
from eagerdbg.recorder.adapters.numpy.callees import Callee, Kind, operators
from eagerdbg.recorder.adapters.numpy.gates import Gate
from eagerdbg.recorder.adapters.numpy.knowledge import Knowledge
from eagerdbg.recorder.adapters.numpy.pending import Op
from eagerdbg.recorder.adapters.numpy.training import Training
from eagerdbg.recorder.events import Call
from eagerdbg.recorder.signatures import OPERAND, by_name
from eagerdbg.recorder.tensors import Effect, Tensors
from eagerdbg.recorder.values import Value

_MAX_RESULTS = 256
_REUSED_BYTES = 1 << 18  # From this size on, NumPy computes in a temporary's own memory.
_LOADERS = {
    "load", "loadtxt", "genfromtxt", "fromfile", "frombuffer", "fromiter", "fromstring", "from_dlpack", "memmap",
}  # fmt: skip
_CONSTRUCTORS = {"array", "asarray", "asanyarray", "ascontiguousarray"}
_DECIDERS = {"argmax", "argmin"}  # A NaN wins them, and so becomes an answer that looks valid.
_MAX_UNPACKED = 8  # Non-finite arrays that are remembered to have been iterated over.
_PROGRAM_FRAME = 4  # Counted from a method here, past the observer and two frames of the gate.
_ndarray, _getframe = np.ndarray, sys._getframe


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.name = threading.current_thread().name


class Ops:
    def __init__(self, tensors: Tensors, known: Knowledge, training: Training) -> None:
        self.tensors = tensors
        self.known = known
        self.recorder = tensors.recorder
        self.training = training
        self.failed: list[tuple[Call, list[Value]]] = []  # Until we learn what they raised.
        self._unpacked: deque[Value] = deque(maxlen=_MAX_UNPACKED)
        self._thread = _ThisThread()
        self._arguments = Arguments(known.is_worth_a_look)
        self._iter = operators()["iter"]
        self._latest_nonfinite: tuple[int, Value] | None = None  # With the number of executions before it.

    def fail(self, error: Exception) -> None:
        if not isinstance(error, RecursionError):  # The program is at its limit, and is about to find that out itself.
            self.recorder.fail(error)

    def here(self) -> Stack:
        return self.recorder.stacks.capture(_getframe(_PROGRAM_FRAME))

    def begin(
        self,
        gate: Gate,
        callee: Callee,
        given: Sequence[Any],
        keywords: tuple[str, ...] = (),
        written: Sequence[Any] = (),
    ) -> Op:
        """Python's own speed decides the overhead here, hence the loops and the shortcuts."""
        recorder, op = self.recorder, Op()
        op.ops = op.after = op.scatters_into = op.copies = None
        if self.failed:
            self.report_failures(None)
        stack = recorder.stacks.capture(_getframe(_PROGRAM_FRAME))
        if recorder.steps.updated_at is not None:  # Another adapter counts the steps.
            recorder.steps.before_op(stack)
        operands: list[Any] = []
        signature = self._arguments.split(given, operands)
        key = stack, signature, keywords, self._thread.name
        op.call = call = callee.calls.get(key) or self._new_call(callee, key, given, operands)
        op.values = values = []
        op.is_simple, reads = callee.is_simple, callee.reads
        for tensor in operands:
            if type(tensor) is _ndarray:
                values.append(self.tensors.operand(tensor, stack, reads or not tensor.ndim))
                op.is_simple &= not (callee.is_operator and tensor.nbytes >= _REUSED_BYTES and _may_be_reused(tensor))
            else:
                values.append(self.operand(tensor, stack, reads))
        if callee.writes_first and not written and operands:
            written = _first_array(callee, given)
        if written:
            op.copies = self.tensors.copy_ahead(call, operands, values)
        elif callee.is_operator and not op.is_simple:
            operands = [weakref.ref(each) if _may_be_reused(each) else each for each in operands]
        op.gate, op.callee, op.operands, op.written = gate, callee, operands, written
        op.start, op.ops = recorder.executions, self
        if operands:
            gate.stay_awake()
        return op

    def _new_call(self, callee: Callee, key: tuple[Any, ...], given: Sequence[Any], operands: list[Any]) -> Call:
        stack, signature, keywords, _ = key
        positions = range(len(signature) - len(keywords))
        names = [callee.parameters[at] if at < len(callee.parameters) else str(at) for at in positions]
        described = by_name([*names, *keywords], signature)
        if not operands and _brings_data_in(callee, given, described):
            name, phase = f"{callee.name}.enter", "data"
        else:
            name, phase = callee.name, self.training.phase_of(stack)
        return callee.calls.add(key, new_call(self.recorder, name, phase, stack, described))

    def finish(self, op: Op, result: Any) -> None:
        if op.is_simple and op.values and op.start == self.recorder.executions:
            if op.written:
                if result is op.written[0] and len(op.written) == 1:
                    return self._record(op, Effect.COMPUTES, op.operands, op.values, (), op.written, result)
            elif _is_fresh(result, op.operands):
                return self._record(op, Effect.COMPUTES, op.operands, op.values, (result,), (), result)
        return self._finish_any(op, result)

    def _finish_any(self, op: Op, result: Any) -> None:
        values, written = op.values, list(op.written)
        operands = [each() if type(each) is weakref.ref else each for each in op.operands]
        made = [result] if is_tensor(result) else list(tensors_in(result, 2))[:_MAX_RESULTS]
        if op.scatters_into is not None:
            array, key = op.scatters_into
            made = [array[key]]
        elif op.callee.kind is Kind.LIBRARY:
            written = [each for each, old in zip(operands, values, strict=True) if self.known.has_changed(each, old)]
        elif op.callee.draws and type(result) in (int, float):
            made = list(tensors_in(np.asarray(result)[()]))
        ran_callbacks = self.recorder.executions > op.start
        fresh = [each for each in made if self._is_new(each, op, operands, written, ran_callbacks)]
        # A draw moves its stream on even if it gives no number, as when it shuffles a list.
        if fresh or written or op.callee.draws or (values and not made and op.callee.kind is Kind.LIBRARY):
            op.gate.stay_awake()
            if (ran_callbacks or not values) and (source := self._unlisted_source(op, fresh)):
                operands, values = [*operands, None], [*values, source]
            self._record(op, self._effect(op, fresh, written), operands, values, fresh, written, result)

    def _unlisted_source(self, op: Op, results: list[Any]) -> Value | None:
        """The origin of non-finite results, if a callback or an iterator handed it to the callee as it ran."""
        if self._latest_nonfinite is None:
            return None
        index, value = self._latest_nonfinite
        return value if index >= op.start and any(map(self.known.nonfinite_kinds, results)) else None

    def _record(
        self,
        op: Op,
        effect: Effect,
        operands: list[Any],
        values: list[Value],
        made: Sequence[Any],
        written: Sequence[Any],
        result: Any,
    ) -> None:
        index, _, _, call, _, _, outputs, flags = self.tensors.record(
            op.call, effect, operands, values, made, written, None, op.copies
        )
        if flags & NONFINITE:
            self._latest_nonfinite = index, next(each for each in outputs if each.flags & NONFINITE)
        if op.scatters_into is not None:
            array, _ = op.scatters_into
            self.known.add_piece(array, outputs[0])
        if op.callee.short_name in _DECIDERS and values and values[0].flags & NAN:
            self.recorder.mark(values[0], Role.READ, call.site.stack)
        if op.after is not None and is_tensor(result):
            op.after(result)

    def _is_new(self, result: Any, op: Op, operands: list[Any], written: list[Any], ran_callbacks: bool) -> bool:
        for held, operand in zip(op.operands, operands, strict=True):
            if result is operand:
                if type(held) is weakref.ref and not written:
                    written.append(result)  # NumPy has reused a temporary.
                return type(result) is np.bool_
        if any(result is each for each in written):
            return False
        if op.callee.kind is Kind.NUMPY and not ran_callbacks:
            return True
        # A library may hand back an array that it was given earlier, or that a callback has made.
        return not (self.known.has_met(result) and self.known.is_current(result)) or type(result) is np.bool_

    def _effect(self, op: Op, made: list[Any], written: list[Any]) -> Effect:
        if op.call.operation.name == "enter":
            return Effect.ENTERS
        if op.callee.allocates:
            return Effect.ALLOCATES
        if made and op.values and not written:
            home = op.values[0].home
            if all(each.base is not None and self.tensors.storages.home_of(each) is home for each in made):
                return Effect.VIEWS
        return Effect.COMPUTES

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        if type(tensor) in SCALARS and self._unpacked and not self.known.has_met(tensor):
            self._trace_to_unpacked_array(tensor, stack)
        return self.tensors.operand(tensor, stack, reads)

    def note_unpacking(self, array: Any, stack: Stack) -> None:
        """Iteration dispatches no op, so remember where the NaNs that are about to turn up come from."""
        value = self.tensors.operand(array, stack, reads=not self.known.is_blank(array))
        if value.flags & NONFINITE:
            self._unpacked.appendleft(value)
            self._latest_nonfinite = self.recorder.executions, value

    def _trace_to_unpacked_array(self, scalar: Any, stack: Stack) -> None:
        kind = self.known.nonfinite_kinds(scalar)
        if (source := next((value for value in list(self._unpacked) if value.flags & kind), None)) is not None:
            key = stack, (OPERAND,), (), self._thread.name
            call = self._iter.calls.get(key) or self._new_call(self._iter, key, (), [source])
            self.tensors.record(call, Effect.COMPUTES, [None], [source], [scalar])

    def report_failures(self, error: BaseException | None) -> None:
        while self.failed and self.recorder.recording:
            call, values = self.failed.pop(0)
            with suppress(RecursionError):
                self.recorder.commit_failure(call, None, values, error or Exception("caught inside a library"))
        self.failed.clear()


def _first_array(callee: Callee, given: Sequence[Any]) -> Sequence[Any]:
    """The first argument, if it is an array. A receiver such as the one of `rng.shuffle(a)` is passed over."""
    has_other_receiver = callee.parameters[:1] == ("self",) and not is_tensor(given[0])
    target = given[1] if has_other_receiver else given[0]
    return [target] if issubclass(type(target), _ndarray) and is_tensor(target) else ()


def _is_fresh(result: Any, operands: list[Any]) -> bool:
    """Whether it is one new array of numbers with memory of its own, or a float."""
    kind = type(result)
    if not (kind is np.float64 or (kind is _ndarray and result.base is None and result.dtype.kind in "fbi")):
        return False
    for operand in operands:  # noqa: SIM110 (a generator takes twice as long)
        if operand is result:
            return False
    return True


def _may_be_reused(operand: Any) -> bool:
    """A reference from us would stop NumPy from reusing it, and the result would then have another memory order."""
    return (
        type(operand) is np.ndarray
        and operand.nbytes >= _REUSED_BYTES
        and not operand.flags.c_contiguous
        and operand.base is None
    )


def _brings_data_in(callee: Callee, given: Sequence[Any], described: dict[str, Any]) -> bool:
    if callee.kind is Kind.LIBRARY or has_foreign_data(given) or callee.short_name in _LOADERS:
        return True
    # Infinities that are spelled out in a list are there on purpose.
    constants = constant_kinds(described)
    return callee.short_name in _CONSTRUCTORS and (not constants or bool(constants & NAN))
