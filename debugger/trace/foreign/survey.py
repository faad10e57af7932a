"""A first pass over foreign ops, which infers what our own recorder would have noted.

A dump does not say what a constant or a variable held, nor which results the program looked at. So a NaN or an infinity
that an op cannot have made is put down to an operand that has no record, and one that no op took in counts as read.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from eagerdbg import families
from eagerdbg.log.layout import INF, MASK, NAN, NEG_INF, NONFINITE, POS_INF, Arrival, Role
from eagerdbg.trace.columns import MAX_NUMBER
from eagerdbg.trace.foreign.ops import Key, Op, writes_variable
from eagerdbg.vocabulary import common_name

_PASS_INFINITIES = families.MOVES | families.SELECTIONS | {"const", "constant"}
_PASS_NANS = _PASS_INFINITIES | families.ELEMENTWISE - families.SINGULAR | {"addmm", "conv", "matmul", "softmax", "sum"}
_TAKE_MASKS_LAST = {"add", "fill", "where"}
_USE_NO_VALUES = {"ones_like", "rank", "read", "shape", "shape_n", "size", "zeros_like"}
_TESTS = {"is_finite", "is_inf", "is_nan", "isfinite", "isinf", "isnan"}
_CONSTANTS = {NAN: math.nan, POS_INF: math.inf, NEG_INF: -math.inf}
_DONORS = 64


@dataclass(slots=True)
class Stranger:
    """An operand that no recorded op made."""

    frames: tuple[str, ...]  # Of its first use.
    flags: int = 0
    arrival: Arrival = Arrival.ENTERED
    parent: Key | None = None


class Survey:
    def __init__(self) -> None:
        self.count = 0
        self.keeps_ids = True  # The ids rise from op to op, as our format needs, so they can stay as they are.
        self.strangers: dict[Key, Stranger] = {}
        self.constants: dict[int, list[float]] = {}  # By index: what an op must have been given to write.
        self.marks: defaultdict[int, list[tuple[Key, Role]]] = defaultdict(list)  # By index.
        self.rejected: set[Key] = set()  # Gradients that a loss scaler found bad, and what was made of them.
        self._highest = -1
        self._last_rejection = -1
        self._made: set[Key] = set()
        self._kinds: dict[Key, int] = {}  # Of the non-finite tensors.
        self._unused: dict[Key, tuple[int, bool, int]] = {}  # Those that no op took in: index, visible, size.
        self._finite_since_loss: set[tuple[str, tuple[str, ...]]] | None = None

    def add(self, op: Op) -> None:
        name = common_name(op.op_type)
        if op.follows_loss:
            self._finite_since_loss = set()
        for key in op.inputs:
            if key not in self._made and key not in self.strangers:
                self.strangers[key] = Stranger(op.frames)
        self.keeps_ids = self.keeps_ids and self._continues_ids(op)
        self._made.update(op.outputs)
        given = [key for key in op.inputs if key in self._kinds]
        made = {key: each for key, each in zip(op.outputs, op.summaries, strict=True) if each.flags & NONFINITE}
        if made:
            self._account_for(op, name, _joined([each.flags for each in made.values()]), given)
        elif self._finite_since_loss is not None:
            self._finite_since_loss.add((op.op_type, op.frames))
        for key in given:
            self._take_in(op, name, key)
        if name == "unscale" and given:
            self._reject_gradients(given)
        rejected = bool(made) and any(key in self.rejected for key in op.inputs)
        for key, summary in made.items():
            self._kinds[key] = summary.flags & NONFINITE
            self._unused[key] = self.count, op.visible and not rejected, summary.size
        if rejected:
            self.rejected.update(made)
        self.count += 1

    def finish(self) -> None:
        for key, (index, visible, _) in self._unused.items():
            if visible:
                self.marks[index].append((key, Role.READ))

    def _reject_gradients(self, gradients: list[Key]) -> None:
        """A loss scaler skips this update. Of what the backward pass has left over, only a loss would be read."""
        self.rejected.update(gradients)
        for key, (index, visible, size) in reversed(self._unused.items()):
            if index < self._last_rejection:
                break
            self._unused[key] = index, visible and size == 1, size
        self._last_rejection = self.count

    def _continues_ids(self, op: Op) -> bool:
        ids = [key for key in (*op.inputs, *op.outputs) if isinstance(key, int) and 0 <= key < MAX_NUMBER]
        if len(ids) < len(op.inputs) + len(op.outputs):
            return False
        results, before = ids[len(op.inputs) :], max([self._highest, *ids[: len(op.inputs)]])
        self._highest = results[-1] if results else before
        return not results or (results[0] > before and results == list(range(results[0], results[0] + len(results))))

    def _take_in(self, op: Op, name: str, key: Key) -> None:
        if writes_variable(op.op_type):
            self.marks[self.count].append((key, Role.BUFFER if op.op_type == "AssignVariableOp" else Role.PARAMETER))
        # Testing a lone number, such as the loss, does not make it harmless.
        if key in self._unused and name not in _USE_NO_VALUES and not (name in _TESTS and self._unused[key][2] == 1):
            del self._unused[key]

    def _account_for(self, op: Op, name: str, kinds: int, given: list[Key]) -> None:
        held = _joined([self._kinds[key] for key in given])
        if held & INF and not (op.relays and kinds & NAN):
            return
        kinds &= ~(held | INF * bool(held & INF))
        if not kinds:
            return
        passes_on = op.relays or _cannot_make(name, kinds)
        strangers = [key for key in op.inputs if key in self.strangers and key not in self._kinds]
        if not strangers:
            if name in _PASS_INFINITIES:
                self.constants[self.count] = [value for kind, value in _CONSTANTS.items() if kinds & kind]
            return
        key = strangers[-1 if op.relays or (kinds != NAN and name in _TAKE_MASKS_LAST) else 0]
        stranger, donor = self.strangers[key], self._donor(kinds & NAN, key)
        if donor is None and name not in families.SINGULAR:
            donor = self._donor(kinds & INF or INF, key)
        if donor is not None:
            stranger.arrival, stranger.parent, stranger.flags = Arrival.DERIVED, donor, self._kinds[donor]
            del self._unused[donor]
            self.rejected.update([key] * (donor in self.rejected))
        elif self._finite_since_loss is not None and (op.op_type, op.frames) not in self._finite_since_loss:
            stranger.arrival, stranger.flags = Arrival.CARRIED, kinds
        elif passes_on:
            stranger.flags = kinds if kinds & NAN else kinds | MASK
        if stranger.flags:
            self._kinds[key] = stranger.flags & NONFINITE

    def _donor(self, kinds: int, stranger: Key) -> Key | None:
        """The same values under another name: `Identity`, and the way into or out of a graph, leave no record."""
        for key in itertools.islice(reversed(self._unused), _DONORS):
            older = not (isinstance(key, int) and isinstance(stranger, int)) or key < stranger
            if older and self._kinds[key] & kinds:
                return key
        return None


def _cannot_make(name: str, kinds: int) -> bool:
    if kinds == NAN:
        return name in _PASS_NANS
    return name in _PASS_INFINITIES or (name == "add" and bool(kinds & NEG_INF))


def _joined(flags: list[int]) -> int:
    return sum(kind for kind in _CONSTANTS if any(each & kind for each in flags))
