"""Records one op: its operands before it runs, and its results afterwards."""

import cmath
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
from eagerdbg.recorder.adapters.numpy.arguments import Arguments, has_foreign_data, tensors_in
from eagerdbg.recorder.adapters.numpy.backend import SCALARS, NumpyBackend, is_tensor
from eagerdbg.recorder.adapters.numpy.callees import Callee, Kind, operators
from eagerdbg.recorder.adapters.numpy.gates import Gate
from eagerdbg.recorder.adapters.numpy.pending import Op
from eagerdbg.recorder.adapters.numpy.training import Training
from eagerdbg.recorder.events import Call, Value
from eagerdbg.recorder.signatures import OPERAND, by_name
from eagerdbg.recorder.summaries import summarise
from eagerdbg.recorder.tensors import Effect, Tensors

_MAX_CALLS = 1 << 12  # Remembered for one callee. An index or a learning rate may be new every time.
_MAX_RESULTS = 256
_REUSED_BYTES = 1 << 18  # From this size on, NumPy computes in a temporary's own memory.
_LOADERS = {
    "load",
    "loadtxt",
    "genfromtxt",
    "fromfile",
    "frombuffer",
    "fromiter",
    "fromstring",
    "from_dlpack",
    "memmap",
}
_CONSTRUCTORS = {"array", "asarray", "asanyarray", "ascontiguousarray"}
_DECIDERS = {"argmax", "argmin"}  # A NaN wins them, and so becomes an answer that looks valid.
_MAX_PIECES = 64
_ndarray, _getframe = np.ndarray, sys._getframe


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.name = threading.current_thread().name


class Ops:
    def __init__(self, tensors: Tensors, backend: NumpyBackend, training: Training) -> None:
        self.tensors = tensors
        self.recorder = tensors.recorder
        self.training = training
        self.failed: list[tuple[Call, list[Value]]] = []  # Until we learn what they raised.
        self._unpacked: deque[Value] = deque(maxlen=8)
        self._backend = backend
        self._thread = _ThisThread()
        self._arguments = Arguments(self.is_worth_a_look)
        self._iter = operators()["iter"]
        self._latest_nonfinite: tuple[int, Value] | None = None

    def fail(self, error: Exception) -> None:
        if not isinstance(error, RecursionError):  # The program is at its limit, and is about to find that out itself.
            self.recorder.fail(error)

    def here(self) -> Stack:
        return self.recorder.stacks.capture(sys._getframe(4))  # Past the observer and the gate.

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
        stack = recorder.stacks.capture(_getframe(4))  # Past the observer and the gate.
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
            target = given[callee.parameters[:1] == ("self",) and not is_tensor(given[0])]
            written = [target] if issubclass(type(target), _ndarray) and is_tensor(target) else ()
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
        stack, signature, keywords, thread = key
        positions = range(len(signature) - len(keywords))
        names = [callee.parameters[at] if at < len(callee.parameters) else str(at) for at in positions]
        described = by_name([*names, *keywords], signature)
        if not operands and _brings_data_in(callee, given, described):
            name, phase = f"{callee.name}.enter", "data"
        else:
            name, phase = callee.name, self.training.phase_of(stack)
        if len(callee.calls) >= _MAX_CALLS:
            callee.calls.clear()
        site = self.recorder.site(name, phase, stack, None, "", "", thread)
        return callee.calls.setdefault(key, self.recorder.call(site, described))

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
            made = [op.scatters_into[0][op.scatters_into[1]]]
        elif op.callee.kind is Kind.LIBRARY:
            written = [each for each, value in zip(operands, values, strict=True) if self._has_changed(each, value)]
        ran_callbacks = self.recorder.executions > op.start
        fresh = [each for each in made if self._is_new(each, op, operands, written, ran_callbacks)]
        if fresh or written or (values and not made and op.callee.kind is Kind.LIBRARY):
            op.gate.stay_awake()
            latest = self._latest_nonfinite
            if latest and latest[0] >= op.start and (ran_callbacks or not values) and self._is_tainted(fresh):
                # What a callback or an iterator hands to the callee is not among its arguments.
                operands, values = [*operands, None], [*values, latest[1]]
            self._record(op, self._effect(op, fresh, written), operands, values, fresh, written, result)

    def _is_tainted(self, results: list[Any]) -> bool:
        arrays = [array for array in map(self._backend.to_numpy, results) if array is not None]
        return any(summarise(array)[0] & NONFINITE for array in arrays)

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
            self._add_piece(op.scatters_into[0], outputs[0])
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
        return not (self._backend.knows(result) and self.is_current(result)) or type(result) is np.bool_

    def _effect(self, op: Op, made: list[Any], written: list[Any]) -> Effect:
        if op.call.operation.name == "enter":
            return Effect.ENTERS
        if op.callee.allocates:
            return Effect.ALLOCATES
        if made and op.values and not written:
            home = op.values[0].home
            if all(each.base is not None and self.tensors.storage_of(each) is home for each in made):
                return Effect.VIEWS
        return Effect.COMPUTES

    def _has_changed(self, array: Any, before: Value) -> bool:
        """A library does not say what it writes, so compare the summaries."""
        elements = self._backend.to_numpy(array) if type(array) is np.ndarray and array.dtype.kind == "f" else None
        if elements is None or not self.recorder.mode.checks_health or not self.is_current(array):
            return False
        flags, norm, detail = summarise(elements)
        if (flags | before.flags) & NONFINITE:
            return (detail and detail.counts) != (before.detail and before.detail.counts)
        return abs(norm - before.norm) > 1e-6 * abs(norm)

    def _add_piece(self, array: Any, piece: Value) -> None:
        """The elements written are not a window on the array, and the rest must not be looked at yet."""
        if (home := self.tensors.storage_of(array)) is not None:
            home.windows.clear()
            allocation, *pieces = home.contents
            tainted = [old for old in pieces if old.flags & NONFINITE]
            home.contents = [allocation, *tainted[-_MAX_PIECES:], piece]
            home.blank = home.blank and self._backend.fingerprint(home())

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        if type(tensor) in SCALARS and self._unpacked and not self._backend.knows(tensor):
            self._trace_to_unpacked_array(tensor, stack)
        return self.tensors.operand(tensor, stack, reads)

    def note_unpacking(self, array: Any, stack: Stack) -> None:
        """Iteration dispatches no op, so remember where the NaNs that are about to turn up come from."""
        value = self.tensors.operand(array, stack, reads=not self.is_blank(array))
        if value.flags & NONFINITE:
            self._unpacked.appendleft(value)
            self._latest_nonfinite = self.recorder.executions, value

    def _trace_to_unpacked_array(self, scalar: Any, stack: Stack) -> None:
        kind = summarise(np.asarray(scalar))[0] & NONFINITE
        if (source := next((value for value in list(self._unpacked) if value.flags & kind), None)) is not None:
            key = stack, (OPERAND,), (), self._thread.name
            call = self._iter.calls.get(key) or self._new_call(self._iter, key, (), [source])
            self.tensors.record(call, Effect.COMPUTES, [None], [source], [scalar])

    def is_worth_a_look(self, tensor: Any) -> bool:
        """A finite scalar that no op made, such as a loop's index, is just a number."""
        return type(tensor) not in SCALARS or self._backend.knows(tensor) or not cmath.isfinite(tensor)

    def is_current(self, tensor: Any) -> bool:
        home = self.tensors.storage_of(tensor)
        return home is not None and self._backend.locate(tensor)[1] in home.windows

    def is_blank(self, array: Any) -> bool:
        home = self.tensors.storage_of(array)
        return home is not None and home.blank is not None

    def release(self, array: Any) -> None:
        self._backend.release(array)

    def report_failures(self, error: BaseException | None) -> None:
        while self.failed and self.recorder.recording:
            call, values = self.failed.pop(0)
            with suppress(RecursionError):
                self.recorder.commit_failure(call, None, values, error or Exception("caught inside a library"))
        self.failed.clear()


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
