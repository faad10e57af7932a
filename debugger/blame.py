"""Where each NaN and infinity came from, and whether it did harm.

The recorder applies these rules as the run goes and `explain` applies them to the trace, so the two agree.
A tensor has one Blame for each kind that it holds: NaN, inf and -inf.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from eagerdbg import families
from eagerdbg.log.layout import INF, KIND_NAMES, MASK, NAN, NEG_INF, POS_INF, Arrival, Role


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
    picked: int = 0  # The first tensor to gather or sum a masked element.
    evidence: tuple[Any, ...] = ()  # The recorder's capsules, to be written if it does harm.


Blames = dict[int, Blame]


class Suspect(NamedTuple):
    """What the rules need to know of a tensor."""

    id: int
    flags: int
    size: int
    nans: int


class Operation(NamedTuple):
    name: str  # From the common vocabulary.
    backward: bool
    constants: int  # The kinds among its scalar arguments.


def kinds_in(flags: int) -> list[int]:
    return [kind for kind in KIND_NAMES if flags & kind]


def constant_kinds(argument: object) -> int:
    """The flags of the non-finite numbers in an op's arguments."""
    if isinstance(argument, float):
        return NAN if math.isnan(argument) else {math.inf: POS_INF, -math.inf: NEG_INF}.get(argument, 0)
    flags = 0
    for item in argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list) else ():
        flags |= constant_kinds(item)
    return flags


def blame_result(op: Operation, result: Suspect, operands: Sequence[tuple[Suspect, Blames]]) -> Blames:
    """`operands` are the non-finite ones."""
    if op.name == "enter":
        return blame_arrival(Arrival.ENTERED, result, [])
    return {kind: _blame_kind(op, result, kind, operands) for kind in kinds_in(result.flags)}


def blame_arrival(arrival: int, tensor: Suspect, parents: Sequence[tuple[Suspect, Blames]]) -> Blames:
    """For a tensor that no recorded op made. `parents` are the non-finite tensors that it links to."""
    return {kind: _worst(parents, kind) or _arrived(arrival, tensor, kind) for kind in kinds_in(tensor.flags)}


def _arrived(arrival: int, tensor: Suspect, kind: int) -> Blame:
    if arrival == Arrival.UNWRITTEN:
        return Blame(Source.UNWRITTEN, tensor.id, kind)
    if tensor.flags & MASK:
        return Blame(Source.MASK, tensor.id, kind)
    return Blame(Source.UNKNOWN if arrival == Arrival.CARRIED else Source.DATA, tensor.id, kind)


def _blame_kind(op: Operation, result: Suspect, kind: int, operands: Sequence[tuple[Suspect, Blames]]) -> Blame:
    own = Blame(Source.COMPUTED, result.id, kind, backward=op.backward)
    constants = 0 if op.name in families.TAKES_INFINITE_SETTING else op.constants
    if kind != NAN:
        passing = kind if op.name in families.KEEPS_SIGN else INF
        if carried := _worst(operands, passing):
            return _pass_on(op, result, carried)
        return own._replace(source=Source.MASK) if constants & passing else own
    carried = _worst(operands, NAN)
    if carried and not (carried.source is Source.DATA and _adds_nans(op, result, operands)):
        return _pass_on(op, result, carried)
    if constants & NAN:
        return own._replace(source=Source.DATA)
    if infinity := _worst(operands, INF):
        return own._replace(mask=infinity.origin) if infinity.source is Source.MASK else _pass_on(op, result, infinity)
    return own


def _adds_nans(op: Operation, result: Suspect, operands: Sequence[tuple[Suspect, Blames]]) -> bool:
    """Whether the result has NaNs that the missing-value markers in the operands cannot account for."""
    inherited = sum(operand.nans * (result.size // operand.size) for operand, _ in operands if operand.size)
    return op.name in families.ELEMENTWISE and 0 < inherited < result.nans


def _worst(operands: Sequence[tuple[Suspect, Blames]], kinds: int) -> Blame | None:
    return most_suspect(
        blame._replace(parent=(operand.id, kind))
        for operand, blames in operands
        for kind, blame in blames.items()
        if kind & kinds
    )


def most_suspect(blames: Iterable[Blame]) -> Blame | None:
    return max(blames, key=lambda blame: (blame.source, blame.backward, blame.spread, -blame.origin), default=None)


def _pass_on(op: Operation, result: Suspect, blame: Blame) -> Blame:
    mixes = not any(op.name in family for family in (families.MOVES, families.SELECTIONS, families.ELEMENTWISE))
    return blame._replace(
        spread=blame.spread or mixes,
        backward=op.backward,
        revived=blame.revived or (result.id if op.backward and not blame.backward else 0),
        picked=blame.picked or (result.id if mixes or op.name == "gather" else 0),
    )


def harmful(role: int, blames: Blames, step_skipped: bool) -> Blame | None:
    """The blame for the damage, if a tensor with these blames is damaged when it plays this role."""
    return most_suspect(blame for blame in blames.values() if _is_harmful(role, blame, step_skipped))


def _is_harmful(role: int, blame: Blame, step_skipped: bool) -> bool:
    # Masks and markers are kept in buffers, looked at and printed. They do harm once they mix with other numbers.
    intended = blame.source <= Source.DATA and not blame.spread
    if role == Role.LOSS:
        return True
    if role == Role.PARAMETER:
        return blame.source is not Source.MASK or blame.spread
    if role == Role.GRADIENT:
        return not step_skipped
    if role == Role.READ:
        # A logged gradient norm is not finite in a step that the loss scaler skips.
        return not intended and not (step_skipped and (blame.backward or blame.spread))
    return role in (Role.BUFFER, Role.FATAL) and not intended
