"""Where each NaN and infinity came from, and whether it did harm.

The recorder applies these rules as the run goes and `explain` applies them to the trace, so the two agree.
A tensor has one Blame for each kind that it holds: NaN, inf and -inf.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from eagerdbg import families
from eagerdbg.log.layout import INF, KIND_NAMES, MASK, NAN, NEG_INF, NONFINITE, POS_INF, Arrival, Role


class Source(IntEnum):
    """Ordered by suspicion: where several meet, the highest takes the blame."""

    MASK = 0  # An infinity written on purpose.
    DATA = 1  # It came in from outside, or is a NaN written on purpose: often the marker of a missing value.
    UNKNOWN = 2  # It was made in a part of the run that the trace lacks.
    UNWRITTEN = 3
    COMPUTED = 4


class Blame(NamedTuple):
    source: Source
    origin: int  # The tensor in which it began.
    kind: int  # What it was there.
    parent: tuple[int, int] | None = None  # The operand, and the kind in it, that passed it to this tensor.
    spread: bool = False  # It has been mixed with other elements.
    backward: bool = False  # This tensor was made in a backward pass.
    revived: int = 0  # The first tensor of a backward pass to pick it up from the forward pass.
    mask: int = 0  # The origin of the mask that the origin turned into a NaN.
    masklike: bool = False  # A computed -inf that may be meant as a mask: the log of 0, or -1e9 cast to float16.
    habitual: bool = False  # Its call site gave the same kind in an earlier step.
    doubtful: bool = False  # An op such as `where` may have dropped it, and passed on a mask or a marker instead.
    evidence: tuple[Any, ...] = ()  # The recorder's capsules, to be written if it does harm.


Blames = dict[int, Blame]
SAVED = "saved"  # The name on the mark of a tensor that is read out to be written to a file.


class Suspect(NamedTuple):
    """What the rules need to know of a tensor."""

    id: int
    flags: int
    size: int
    nans: int
    infinities: int = 0  # Both counts are 0 where they are not known.


Operands = Sequence[tuple[Suspect, Blames]]
_MAKES_MASKS = families.LOGARITHMS | {"cast"}


class Operation(NamedTuple):
    name: str  # From the common vocabulary.
    backward: bool
    constants: int  # The kinds among its scalar arguments.
    habits: int = 0  # The kinds that its call site gave in earlier steps. They only decide between equal suspects.


def kinds_in(flags: int) -> list[int]:
    return [kind for kind in KIND_NAMES if flags & kind]


def constant_kinds(argument: object) -> int:
    """The flags of the non-finite numbers in an op's arguments."""
    if isinstance(argument, float):
        return NAN if math.isnan(argument) else {math.inf: POS_INF, -math.inf: NEG_INF}.get(argument, 0)
    flags = 0
    if isinstance(argument, (dict, list)):
        for item in argument.values() if isinstance(argument, dict) else argument:
            flags |= constant_kinds(item)
    return flags


def blame_result(op: Operation, result: Suspect, operands: Operands) -> Blames:
    """`operands` are the non-finite ones."""
    if op.name in families.ENTRIES:
        entered = blame_arrival(Arrival.ENTERED, result, operands)
        return {kind: each._replace(habitual=each.habitual or bool(op.habits & kind)) for kind, each in entered.items()}
    return {kind: _blame_kind(op, result, kind, operands) for kind in kinds_in(result.flags)}


def blame_arrival(arrival: int, tensor: Suspect, parents: Operands) -> Blames:
    """For a tensor that no recorded op made. `parents` are the non-finite tensors that it links to."""
    return {kind: _worst(parents, kind) or _arrived(arrival, tensor, kind) for kind in kinds_in(tensor.flags)}


def _arrived(arrival: int, tensor: Suspect, kind: int) -> Blame:
    if arrival == Arrival.UNWRITTEN:
        return Blame(Source.UNWRITTEN, tensor.id, kind)
    if arrival == Arrival.RECEIVED:
        return Blame(Source.UNKNOWN, tensor.id, kind)
    if tensor.flags & MASK:
        return Blame(Source.MASK, tensor.id, kind)
    return Blame(Source.UNKNOWN if arrival == Arrival.CARRIED else Source.DATA, tensor.id, kind)


def _blame_kind(op: Operation, result: Suspect, kind: int, operands: Operands) -> Blame:
    own = Blame(Source.COMPUTED, result.id, kind, backward=op.backward, habitual=bool(op.habits & kind))
    constants = 0 if op.name in families.TAKES_INFINITE_SETTING else op.constants
    passing = kind if kind == NAN or op.name in families.KEEPS_SIGN else INF
    is_overwritten = op.name == "fill" and constants & kind  # As in `full_like(x, inf)`, where x gives only a shape.
    carried = None if is_overwritten else _worst(operands, passing)
    if carried and not (_is_expected(carried) and _adds_more(op, result, kind, operands)):
        return _pass_on(op, result, kind, carried, operands)
    if constants & passing:
        return own._replace(source=Source.DATA if kind == NAN else Source.MASK)
    if kind != NAN and not result.flags & NAN and (hidden := _worst(_may_hide_infinities(operands), NAN)):
        return _pass_on(op, result, kind, hidden, operands)
    if kind != NAN:
        masklike = kind == NEG_INF and op.name in _MAKES_MASKS and result.size > 1 and not op.backward
        return own._replace(masklike=masklike)
    # One inf ruins a softmax, where it takes a whole row of -inf.
    infinity = (op.name in families.SOFTMAXES and _worst(operands, POS_INF)) or _worst(operands, INF)
    if infinity is None:
        return own
    if infinity.source is Source.MASK:
        return own._replace(mask=infinity.origin)
    return _pass_on(op, result, kind, infinity, operands)


def _may_hide_infinities(operands: Operands) -> Operands:
    """An accelerator's summary shows none beside a NaN, until an op drops the NaNs."""
    return [
        (each, blames)
        for each, blames in operands
        if each.flags & NONFINITE == NAN and each.size > 1 and (each.infinities or not each.nans)
    ]


def _is_expected(blame: Blame) -> bool:
    return blame.source <= Source.DATA or blame.habitual


def _adds_more(op: Operation, result: Suspect, kind: int, operands: Operands) -> bool:
    """Whether the result has more of this kind than the masks and markers in the operands can account for."""
    counts = [_count(operand, kind) * (result.size // operand.size) for operand, _ in operands if operand.size]
    are_counted = all(operand.nans or operand.infinities for operand, _ in operands)
    return op.name in families.ELEMENTWISE and are_counted and 0 < sum(counts) < _count(result, kind)


def _count(tensor: Suspect, kind: int) -> int:
    return tensor.nans if kind == NAN else tensor.infinities


def _worst(operands: Operands, kinds: int) -> Blame | None:
    return most_suspect(
        blame._replace(parent=(operand.id, kind))
        for operand, blames in operands
        for kind, blame in blames.items()
        if kind & kinds
    )


def most_suspect(blames: Iterable[Blame]) -> Blame | None:
    return max(blames, key=_suspicion, default=None)


def _suspicion(blame: Blame) -> tuple[int, ...]:
    return blame.source, not blame.habitual, blame.backward, blame.spread, not blame.masklike, -blame.origin


def _pass_on(op: Operation, result: Suspect, kind: int, blame: Blame, operands: Operands) -> Blame:
    return blame._replace(
        spread=blame.spread or _mixes(op, result, kind, operands),
        backward=op.backward,
        revived=blame.revived or (result.id if op.backward and not blame.backward else 0),
        masklike=blame.masklike and kind == NEG_INF and result.size > 1,
    )


def _mixes(op: Operation, result: Suspect, kind: int, operands: Operands) -> bool:
    """Whether a non-finite element has spoiled a result that other elements went into."""
    if op.name in families.MOVES or op.name in families.ELEMENTWISE:
        return False
    if kind != NAN and op.name in families.SELECTIONS:
        return False
    if op.name in ("addmm", "baddbmm") and result.flags & NONFINITE == NEG_INF and result.size > 1:
        return False  # A mask as the added term. As a factor it would have changed its sign here and there.
    if op.name in families.PRODUCTS or result.size == 1:
        return True
    if kind == NEG_INF and op.name in ("sum", "cumsum"):
        return False  # Log-probabilities add up, and what was impossible stays so.
    # An op of no known family works element by element if it leaves as many as it was given.
    return not any(each.size == result.size and _may_have_as_many(each, result, kind) for each, _ in operands)


def _may_have_as_many(one: Suspect, other: Suspect, kind: int) -> bool:
    return _count(one, kind) == _count(other, kind) or not all(each.nans or each.infinities for each in (one, other))


def harmful(role: int, blames: Blames, step_skipped: bool) -> Blame | None:
    """The blame for the damage, if a tensor with these blames is damaged when it plays this role."""
    return most_suspect(blame for kind, blame in blames.items() if _is_harmful(role, kind, blame, step_skipped))


def _is_harmful(role: int, kind: int, blame: Blame, step_skipped: bool) -> bool:
    # Masks and markers are kept in buffers, looked at and printed. They do harm once they mix with other numbers.
    intended = (blame.source <= Source.DATA or (blame.masklike and role != Role.READ)) and not blame.spread
    if role == Role.LOSS:
        return True
    if role == Role.GRADIENT:
        return not step_skipped
    if role in (Role.PARAMETER, Role.FATAL):
        return kind == NAN or not intended
    if role == Role.BUFFER:
        # A cache or a replay memory may have room that is not written yet.
        at_rest = not blame.spread and (blame.source is Source.UNWRITTEN or kind == blame.kind == NEG_INF)
        return not intended and not at_rest
    if role == Role.READ:
        # A logged gradient norm is not finite in a step that the loss scaler skips.
        return not intended and not (step_skipped and (blame.backward or blame.spread))
    return role == Role.OUTPUT and not intended
