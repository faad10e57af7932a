"""Records one op: its operands before it runs, and its results afterwards."""

import cmath
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from eagerdbg.blame import constant_kinds
from eagerdbg.log.entries import Stack
from eagerdbg.log.layout import NAN, NONFINITE, Role
from eagerdbg.recorder.adapters.numpy.arguments import Arguments, tensors_in
from eagerdbg.recorder.adapters.numpy.backend import SCALARS, NumpyBackend, is_tensor
from eagerdbg.recorder.adapters.numpy.callees import Callee, Kind, operators
from eagerdbg.recorder.adapters.numpy.gates import Gate
from eagerdbg.recorder.adapters.numpy.training import Training
from eagerdbg.recorder.events import Call, Value
from eagerdbg.recorder.signatures import by_name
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
_ALLOCATORS = {"empty", "empty_like", "ndarray"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size"}
_VIEWERS = {"T", "reshape", "ravel", "transpose", "view", "__getitem__"}
_DECIDERS = {"argmax", "argmin"}  # A NaN wins them, and so becomes an answer that looks valid.


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.name = threading.current_thread().name


class Op:
    """An op in progress. It lies on the evaluation stack, so it is dropped unfinished if the op raises."""

    __slots__ = (
        "after",
        "call",
        "callee",
        "copies",
        "gate",
        "operands",
        "ops",
        "scatters_into",
        "start",
        "values",
        "written",
    )
    ops: "Ops | None"
    gate: Gate
    callee: Callee
    call: Call
    operands: list[Any]
    values: list[Value]
    written: Sequence[Any]
    copies: Any
    start: int  # The number of executions before it.
    after: Callable[[Any], None] | None
    scatters_into: tuple[Any, Any] | None  # An array that is partly uninitialised, and the index written.

    def done(self, result: Any) -> Any:
        ops, self.ops = self.ops, None
        if ops is not None and ops.recorder.recording:
            try:
                ops.finish(self, result)
            except Exception as error:
                ops.fail(error)
        return result

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.done(None)

    def __del__(self) -> None:
        if self.ops is not None and self.values:
            self.ops.failed.append((self.call, self.values))


class Ops:
    def __init__(self, tensors: Tensors, backend: NumpyBackend, training: Training) -> None:
        self.tensors = tensors
        self.recorder = tensors.recorder
        self.training = training
        self.failed: list[tuple[Call, list[Value]]] = []  # Until we learn what they raised.
        self.unpacked: deque[weakref.ref[Any]] = deque(maxlen=8)
        self._backend = backend
        self._thread = _ThisThread()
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
        if self.failed:
            self.report_failures(None)
        arguments = Arguments(given, self.is_worth_a_look)
        stack, operands, name = self.here(), arguments.operands, callee.short_name
        if self.recorder.steps.updated_at is not None:  # Another adapter counts the steps.
            self.recorder.steps.before_op(stack)
        reads = name not in _SHAPE_ONLY and name not in _VIEWERS
        values = [self.operand(tensor, stack, reads) for tensor in operands]
        key = stack, arguments.signature, keywords, self._thread.name
        call = callee.calls.get(key) or self._new_call(callee, arguments, key)
        if callee.writes_first and not written and operands:
            target = given[callee.parameters[:1] == ("self",) and not is_tensor(given[0])]
            written = [target] if issubclass(type(target), np.ndarray) and is_tensor(target) else ()
        if operands:
            gate.stay_awake()
        op = Op()
        op.gate, op.callee, op.call, op.values, op.written = gate, callee, call, values, written
        op.copies = self.tensors.copy_ahead(call, operands, values) if written else None
        op.operands = [weakref.ref(each) if _may_be_reused(each) else each for each in operands]
        op.start, op.after, op.scatters_into, op.ops = self.recorder.executions, None, None, self
        return op

    def _new_call(self, callee: Callee, arguments: Arguments, key: tuple[Any, ...]) -> Call:
        stack, signature, keywords, thread = key
        positions = range(len(signature) - len(keywords))
        names = [callee.parameters[at] if at < len(callee.parameters) else str(at) for at in positions]
        described = by_name([*names, *keywords], signature)
        if not arguments.operands and _brings_data_in(callee, arguments, described):
            name, phase = f"{callee.name}.enter", "data"
        else:
            name, phase = callee.name, self.training.phase_of(stack)
        if len(callee.calls) >= _MAX_CALLS:
            callee.calls.clear()
        site = self.recorder.site(name, phase, stack, None, "", "", thread)
        return callee.calls.setdefault(key, self.recorder.call(site, described))

    def finish(self, op: Op, result: Any) -> None:
        call, values, written = op.call, op.values, list(op.written)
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
            if ran_callbacks and self._latest_nonfinite and self._latest_nonfinite[0] >= op.start:
                # What a callback or a generator hands to the callee is not among its arguments.
                operands, values = [*operands, None], [*values, self._latest_nonfinite[1]]
            effect = self._effect(op, fresh, written)
            execution = self.tensors.record(call, effect, operands, values, fresh, written, None, op.copies)
            if execution[7] & NONFINITE:
                self._latest_nonfinite = execution[0], next(each for each in execution[6] if each.flags & NONFINITE)
            if op.scatters_into is not None:
                self._add_piece(op.scatters_into[0], execution[6][0])
            if op.callee.short_name in _DECIDERS and values and values[0].flags & NAN:
                self.recorder.mark(values[0], Role.READ, call.site.stack)
        if op.after is not None and is_tensor(result):
            op.after(result)

    def _is_new(self, result: Any, op: Op, operands: list[Any], written: list[Any], ran_callbacks: bool) -> bool:
        for held, operand in zip(op.operands, operands, strict=True):
            if result is operand:
                if type(held) is weakref.ref and op.callee.parameters[:1] in (("x",), ("x1",)) and not written:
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
        if op.callee.kind is Kind.NUMPY and op.callee.short_name in _ALLOCATORS:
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
            home.contents = [*(old for at, old in enumerate(home.contents) if not at or old.flags & NONFINITE), piece][
                -64:
            ]
            home.blank = home.blank and self._backend.fingerprint(home())

    def operand(self, tensor: Any, stack: Stack, reads: bool = True) -> Value:
        if type(tensor) in SCALARS and self.unpacked and not self._backend.knows(tensor):
            self._trace_to_unpacked_array(tensor, stack)
        return self.tensors.operand(tensor, stack, reads)

    def _trace_to_unpacked_array(self, scalar: Any, stack: Stack) -> None:
        for array in (array for each in reversed(list(self.unpacked)) if (array := each()) is not None):
            if (np.isnan(array) if np.isnan(scalar) else array == scalar).any():
                arguments = Arguments([array], self.is_worth_a_look)
                key = stack, arguments.signature, (), self._thread.name
                call = self._iter.calls.get(key) or self._new_call(self._iter, arguments, key)
                self.tensors.record(call, Effect.COMPUTES, [array], [self.tensors.operand(array, stack)], [scalar])
                return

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
        self.unpacked.clear()
        self._backend.release(array)

    def report_failures(self, error: BaseException | None) -> None:
        while self.failed and self.recorder.recording:
            call, values = self.failed.pop(0)
            with suppress(RecursionError):
                self.recorder.commit_failure(call, None, values, error or Exception("caught inside a library"))
        self.failed.clear()


def _may_be_reused(operand: Any) -> bool:
    """A reference from us would stop NumPy from reusing it, and the result would then have another memory order."""
    return (
        type(operand) is np.ndarray
        and operand.nbytes >= _REUSED_BYTES
        and not operand.flags.c_contiguous
        and operand.base is None
    )


def _brings_data_in(callee: Callee, arguments: Arguments, described: dict[str, Any]) -> bool:
    if callee.kind is Kind.LIBRARY or arguments.has_foreign_data or callee.short_name in _LOADERS:
        return True
    # Infinities that are spelled out in a list are there on purpose.
    constants = constant_kinds(described)
    return callee.short_name in _CONSTRUCTORS and (not constants or bool(constants & NAN))
