"""The vote on a step: whether all replicas are ready, and whether they did the same."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from multiworld.training import _comparison
from multiworld.training._comparison import POSITIONS, Difference, DriftDetector, Reading
from multiworld.training._quorum import Quorum
from multiworld.training._shards import Shards
from multiworld.training._status import Objection

_NO_INDEX = 2**62


class Ballot(NamedTuple):
    """What this process did in an attempt."""

    batch_size: int
    reductions: int  # A digest of which gradients `ddp()` and `hsdp()` averaged, in which order.
    changes: list[Reading]  # Of the weights, in the step before.
    trained: Sequence[tuple[str, torch.Tensor]]  # The same parameters on every replica.
    unaveraged: list[int]  # The indices of those with a gradient that neither has averaged.

    @property
    def digest(self) -> int:
        return zlib.crc32(b"%d %d" % (self.batch_size, self.reductions))


class Outcome(NamedTuple):
    """The same on all shards of a replica, except for `name`."""

    objection: Objection = Objection.NONE
    value: int = 0  # See `Objection`.
    name: str = ""  # Of a parameter in which the replicas differ, if this shard found one.
    is_known: bool = True  # Whether the exchange succeeded.
    is_ready: bool = True  # False if it failed before this replica's gradients were verified.


def vote(quorum: Quorum, shards: Shards, ballot: Ballot, is_last: bool) -> Outcome:
    """It takes one all_reduce, and two more if some gradients were left to the program to average.

    Those gradients are compared by value, since a program may average them in any way.
    """
    pairs = [ballot.batch_size, -ballot.batch_size, ballot.reductions, -ballot.reductions]
    span = [-min(ballot.unaveraged, default=_NO_INDEX), max(ballot.unaveraged, default=-1)]
    reduced = quorum.vote([*pairs, *span, *_comparison.encode(ballot.changes)], is_last)
    if reduced is None:
        return Outcome(is_known=False, is_ready=not shards.most([len(ballot.unaveraged)])[0])

    first, last = -reduced[4], reduced[5]
    drift = DriftDetector.drift(_comparison.differences(ballot.changes, reduced[6:]))
    most, least, is_reordered, has_unaveraged, position = shards.most(
        [*reduced[:2], reduced[2] != -reduced[3], last >= 0, _position(drift, shards)]
    )
    if most != -least:
        return Outcome(Objection.BATCH_SIZE, ballot.batch_size)
    if is_reordered:
        # Each shard contributes its own digest, since any of them may be the one that differs.
        digests = [ballot.reductions * (index == shards.index) for index in range(shards.count)]
        return Outcome(Objection.REDUCTIONS, zlib.crc32(repr(shards.most(digests)).encode()))
    if position:
        return Outcome(Objection.DRIFT, _or_zero(position), drift.name if drift else "")
    if not has_unaveraged:
        return Outcome()

    readings = _comparison.gradient_readings(ballot.trained[first : last + 1])
    if (reduced := quorum.vote(_comparison.encode(readings), is_last)) is None:
        return Outcome(is_known=False, is_ready=False)
    difference = _comparison.greatest(_comparison.differences(readings, reduced))
    if position := shards.most([_position(difference, shards)])[0]:
        name = difference.name if difference else ""
        return Outcome(Objection.GRADIENTS, _or_zero(position), name)
    # A replica may commit only once it knows that all the others are ready too.
    return Outcome(is_known=quorum.vote([], is_last) is not None)


def _position(difference: Difference | None, shards: Shards) -> int:
    """Its greatest over a replica's shards is that of the last shard that found a difference."""
    return 0 if difference is None else (shards.index + 1) * POSITIONS + difference.position


def _or_zero(position: int) -> int:
    """Zero stands for a replica that has no value to compare, such as one that was just healed."""
    return position if position % POSITIONS else 0
