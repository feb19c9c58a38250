"""The vote on a step, which checks that all replicas are ready and that they did the same work."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from multiworld.training import _comparison
from multiworld.training._comparison import POSITIONS, Difference, Measurement
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._status import Divergence

_NO_INDEX = 2**62
_RANKS = 2**16  # The largest size of a world.


class Ballot(NamedTuple):
    """What this process did in an attempt."""

    batch_size: int
    reductions: int  # A digest of which gradients `ddp()` and `hsdp()` averaged, in which order.
    changes: list[Measurement]  # How the previous step changed the sampled weights.
    trained: Sequence[tuple[str, torch.Tensor]]  # The same parameters on every replica.
    unaveraged: list[int]  # Indices into `trained` of the gradients that were not averaged.
    data: int = 0  # A digest of the global batch, or 0 if `batches()` did not load it.
    rejects: bool = False  # Whether the program has passed `ok=False`.
    pace: float = 0  # The seconds that this process usually works on a step.

    @property
    def digest(self) -> int:
        return zlib.crc32(b"%d %d %d" % (self.batch_size, self.reductions, self.data))


class VoteResult(NamedTuple):
    """All shards of a replica get the same result, except for `name`."""

    divergence: Divergence = Divergence.NONE
    value: int = 0  # See `Divergence`.
    name: str = ""  # A parameter in which the replicas differ, if this shard found one.
    completed: bool = True  # False if a collective of the vote failed.
    is_ready: bool = True  # False if it failed before this replica's gradients were verified.
    is_rejected: bool = False  # Whether any process has rejected the step.
    slowest: int | None = None  # The rank of the replica with the slowest process.


def vote(quorum: Quorum, shards: ReplicaGroup, ballot: Ballot, wants_sync: bool) -> VoteResult:
    """Runs one all_reduce, and two more if `ddp()` and `hsdp()` did not average every gradient."""
    # The reduction is MAX, so a value is also sent negated to get its minimum.
    pairs = [ballot.batch_size, -ballot.batch_size, ballot.reductions, -ballot.reductions]
    span = [-min(ballot.unaveraged, default=_NO_INDEX), max(ballot.unaveraged, default=-1)]
    verdict = [ballot.rejects, tagged_pace(ballot.pace, quorum.rank)]
    changes = _comparison.encode(ballot.changes)
    reduced = quorum.vote([*pairs, *span, *extremes(ballot.data), *verdict, *changes], wants_sync)
    if reduced is None:
        return VoteResult(completed=False, is_ready=not shards.max([len(ballot.unaveraged)])[0])

    first, last = -reduced[4], reduced[5]
    drift = _comparison.find_drift(_comparison.differences(ballot.changes, reduced[10:]))
    found = [reduced[2] != -reduced[3], last >= 0, _tagged_position(drift, shards)]
    high, minus_low, is_reordered, has_unaveraged, position, *data, is_rejected, pace = shards.max(
        [*reduced[:2], *found, *reduced[6:10]]
    )
    if is_rejected:  # Nothing is applied, so the replicas may have done different work.
        return VoteResult(is_rejected=True)
    if sum(data) > 0:
        return VoteResult(Divergence.DATA, ballot.data)
    if high != -minus_low:
        return VoteResult(Divergence.BATCH_SIZE, ballot.batch_size)
    if is_reordered:
        # Each shard contributes its own digest, since any of them may be the one that differs.
        digests = [ballot.reductions * (index == shards.index) for index in range(shards.count)]
        return VoteResult(Divergence.REDUCTIONS, zlib.crc32(repr(shards.max(digests)).encode()))
    if position:
        return _differing_values(Divergence.DRIFT, position, drift)
    result = VoteResult()
    if has_unaveraged:
        result = _compare_gradients(quorum, shards, ballot.trained[first : last + 1], wants_sync)
    return result._replace(slowest=slowest_rank(pace))


def _compare_gradients(
    quorum: Quorum,
    shards: ReplicaGroup,
    parameters: Sequence[tuple[str, torch.Tensor]],
    wants_sync: bool,
) -> VoteResult:
    """Compares them by value, since a program may average them in any way."""
    gradients = _comparison.measure_gradients(parameters)
    if (reduced := quorum.vote(_comparison.encode(gradients), wants_sync)) is None:
        return VoteResult(completed=False, is_ready=False)
    difference = _comparison.largest(_comparison.differences(gradients, reduced))
    if position := shards.max([_tagged_position(difference, shards)])[0]:
        return _differing_values(Divergence.GRADIENTS, position, difference)
    # A replica may commit only once it knows that all the others are ready too.
    return VoteResult(completed=quorum.vote([], wants_sync) is not None)


def tagged_pace(seconds: float, rank: int) -> int:
    """Returns a number whose maximum over the replicas tells `slowest_rank` the slowest."""
    return round(seconds * 1e6) * _RANKS + rank


def slowest_rank(tagged: int) -> int:
    return tagged % _RANKS


def extremes(digest: int) -> list[int]:
    """After MAX, the sum of the result is positive if two digests other than 0 differed."""
    return [digest, -digest] if digest else [-_NO_INDEX, -_NO_INDEX]


def _tagged_position(difference: Difference | None, shards: ReplicaGroup) -> int:
    """Prefixes the shard's index, so that MAX selects the last shard that found a difference."""
    return 0 if difference is None else (shards.index + 1) * POSITIONS + difference.position


def _differing_values(kind: Divergence, tagged_position: int, own: Difference | None) -> VoteResult:
    # A replica that has nothing to compare, for example because it was just healed, reports zero.
    value = tagged_position if tagged_position % POSITIONS else 0
    return VoteResult(kind, value, own.name if own else "")
