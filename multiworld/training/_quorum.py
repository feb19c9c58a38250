"""The exchanges by which replicas agree: a vote on every step, and a roll call after a change.

A collective can succeed on some members and fail on others, so no failure here is final: whoever
sees one breaks the epoch, and all meet again at a roll call.

Each shard of a replica has its own world, with the same shard of the other replicas. After every
exchange the shards compare results, and it counts only if it succeeded in all their worlds alike.
To the rest of the protocol a replica is therefore one process.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._shards import Shards, await_work
from multiworld.training._status import Report, Standing
from multiworld.training._transfer import Peer

# It covers roll calls, votes and transfers. Replicas that differ in it refuse each other.
PROTOCOL = 2

# So many failures in a row, with nobody coming or going, are the program's and will not stop.
_MOST_FUTILE_EPOCHS = 20
# The replicas that most likely cause them leave after this many, so that the others can go on.
_MOST_FUTILE_EPOCHS_OF_A_SUSPECT = 10

# Shards that are merely slow catch up within this many seconds. See `_attend`.
_SHARD_PATIENCE = 0.25


class _Answer(NamedTuple):
    protocol: int
    shard: int
    shards: int
    seat: int  # The rank of its first shard, which orders the replicas in every world.
    replica: int
    report: Report


# In every protocol a roll call begins with an all_gather of an answer's first nine numbers.
_HEADER = 9


class Quorum:
    def __init__(self, world: mw.World, shards: Shards) -> None:
        self._world, self._shards = world, shards
        self.unsettled = True  # Whether a roll call is due. The same on all shards of a replica.
        self._admitting = False
        self._may_have_halves = True  # Whether some shard's world has regrouped since a roll call.
        self._spoken_epoch = world.epoch
        self._latecomer_epoch = -1  # The last that this process broke to admit a waiting shard.
        self._called_epoch = -1
        self._rank = 0  # This and the next are as of `_called_epoch`.
        self._world_ranks: list[int] = []
        self._peers_epoch = -1  # The epoch in which the replicas had those ranks.
        self._futile: tuple[tuple[str, ...], int] = (), 0
        self.is_suspect = world.epoch > 0  # Until a roll call, one that has joined a live world.

    @property
    def rank(self) -> int:
        """This replica's place. The worlds of its shards may each have admitted it elsewhere."""
        return self._rank if self._called_epoch == self._world.epoch else self._world.rank

    def peer(self, replica: int) -> Peer:
        """That replica's shard in this world, as of the last roll call."""
        return Peer(self._world, self._peers_epoch, self._world_ranks[replica])

    def look_for_change(self) -> None:
        """Saves an attempt that is sure to fail. Shards might not all see what one does."""
        world = self._world
        if self._shards.count == 1 and not self.unsettled:
            if world.epoch != self._called_epoch:
                self.unsettled = True
            elif world.error or world.departed:
                self.give_up("a member has left")

    def give_up(self, reason: str) -> None:
        """Brings every replica to a roll call."""
        self.unsettled = True
        if self._world.epoch == self._spoken_epoch:
            self._world.abort(reason)

    def reconvene(self) -> None:
        """For a result that all are getting. An abort could keep it from some, who might commit."""
        self.unsettled = self._admitting = True

    def together(self, action: Callable[[], object], failure: str) -> bool:
        """Whether `action`, and all earlier communication, succeeded on every shard."""
        failed = not self._succeeds(action)
        # After a failure too, since it puts the current stream behind the aborted kernels.
        failed |= not self._succeeds(self._world.synchronize)
        self._shards.synchronize()
        if self._shards.most([failed])[0]:
            self.give_up(failure)
            return False
        return True

    def vote(self, values: Sequence[int], is_last: bool) -> list[int] | None:
        """The greatest of each value in this shard's world, or None if any shard lacks its own."""
        world = self._world
        ballot = torch.tensor([world.waiting, is_last, *values], dtype=torch.int64, device="cpu")
        counted = self._succeeds(lambda: dist.all_reduce(ballot, dist.ReduceOp.MAX, world.group))
        waiting, last, *reduced = ballot.tolist()
        failed, incomplete, last = self._shards.most([not counted, not waiting, bool(last)])
        if failed:
            self.give_up("a vote failed")
            return None
        self._admitting = not incomplete
        # After the last step a roll call keeps all at hand, in case this vote failed elsewhere.
        self.unsettled = bool(self._admitting or last)
        return reduced

    def note_progress(self) -> None:
        """A step has committed, so the failures before it were not futile."""
        self._futile = (), 0

    def call_roll(self, own: Report) -> list[Report]:
        """Regroups until every replica has answered, and returns the answers by rank."""
        while True:
            if self._world.error or self._admitting:
                self._regroup()
            if (roll := self._try_roll(own)) is not None:
                return roll
            self.give_up("a roll call failed")

    def adjourn(self) -> None:
        """Whoever gets past this knows that nobody is still at the roll call, unless it fails."""
        self._succeeds(lambda: dist.barrier(self._world.group))
        self.unsettled = False

    def await_shards(self) -> None:
        """Returns once every shard of this replica has been admitted to its world."""
        self._shards.most([0], self._attend)

    def _succeeds(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except mw.BrokenWorldError as error:
            if error.world != self._world.name:
                raise
            return False
        return self._world.epoch == self._spoken_epoch

    def _regroup(self) -> None:
        world = self._world
        if error := world.error:
            members, count = self._futile
            self._futile = world.members, count + 1 if members == world.members else 1
            if self._futile[1] > _MOST_FUTILE_EPOCHS:
                raise error
            if self.is_suspect and self._futile[1] > _MOST_FUTILE_EPOCHS_OF_A_SUSPECT:
                world.destroy()
                raise ValueError(
                    f"this replica has left world {world.name!r}, since {self._futile[1]} epochs in"
                    " a row failed and it is the likeliest cause: it is the newest, or it averages"
                    " unlike most. All replicas must make the same collective calls. The last"
                    f" failure: {error}"
                ) from error
        self._admitting, self._may_have_halves = False, True
        world.regroup(self._latecomer_timeout() if world.epoch == self._latecomer_epoch else None)

    def _latecomer_timeout(self) -> float:
        """How long a regroup that admits a waiting shard waits for members that do not call it.

        Such a member has not even made its `Replicas`. It may be waiting for a shard of its own,
        which another world cannot admit for the same reason, so it must give way well before the
        waiting shards give up. Higher shards wait longer, so that only one replica gives way.
        """
        settings, shards = self._world._settings, self._shards
        usual = settings.timeout if settings.timeout < math.inf else settings.join_timeout
        first = max(min(settings.join_timeout / 10, 30), settings.heartbeat_timeout)
        return min(first * (1 + 4 * shards.index / shards.count), usual)

    def _attend(self, waited: float) -> None:
        """Keeps this shard's world moving while it waits for the other shards.

        They may be waiting for a replica whose shard in this world is regrouping, or is yet to be
        admitted: a new replica answers nothing until all its shards are in.
        """
        self._admit_latecomers(waited)
        if waited > _SHARD_PATIENCE and self._world.error:
            self._regroup()

    def _admit_latecomers(self, waited: float) -> None:
        # Otherwise all are known to be whole, and a long wait is for one that is being healed.
        if self._may_have_halves and waited > _SHARD_PATIENCE and self._world.waiting:
            self._latecomer_epoch = self._world.epoch
            self._world.abort("a shard of a new replica waits to be admitted")

    def _try_roll(self, own: Report) -> list[Report] | None:
        world, shards = self._world, self._shards
        identity = [world.rank, int(world.members[world.rank], 16) >> 1]
        self._may_have_halves = world.epoch != self._called_epoch
        seat, replica, regrouped, *attempt = shards.most(
            [*(identity if shards.index == 0 else [0, 0]), self._may_have_halves, *own[4:]],
            self._attend,
        )
        own = Report(*own[:4], *attempt)  # The shards' last attempts may have differed.
        self._may_have_halves |= bool(regrouped)

        self._spoken_epoch, epoch, own_rank = world.epoch, world.epoch, world.rank
        mine = _Answer(PROTOCOL, shards.index, shards.count, seat, replica, own)
        answers = self._gather(mine, self._admit_latecomers if shards.count > 1 else None)
        order = sorted(range(len(answers)), key=lambda rank: answers[rank][3:])
        digest = zlib.crc32(repr([answers[rank][3:] for rank in order]).encode())
        failed, most, least = shards.most([not answers, digest, -digest], self._attend)
        if failed or most != -least:
            return None
        if world.epoch != epoch:  # To the others, this is a failure just after the roll call.
            self._spoken_epoch = world.epoch
            world.abort("a shard regrouped during a roll call")
        self._called_epoch, self._world_ranks = world.epoch, order
        self._peers_epoch = epoch
        self._rank = order.index(own_rank)
        if answers.count(mine) > 1:  # The twins of a fake world have nothing to give each other.
            return [own._replace(standing=Standing.CURRENT)] * len(answers)
        return [answers[rank].report for rank in order]

    def _gather(self, mine: _Answer, meanwhile: Callable[[float], None] | None) -> list[_Answer]:
        """All answers, or none if the epoch broke or a member does not belong here."""

        def gather(numbers: list[int]) -> list[list[int]]:
            row = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            rows = [torch.empty_like(row) for _ in range(self._world.size)]
            await_work(dist.all_gather(rows, row, self._world.group, async_op=True), meanwhile)
            return [each.tolist() for each in rows]

        def answer(numbers: list[int]) -> _Answer:
            return _Answer._make([*numbers[:5], Report(*numbers[5:])])

        own = [*mine[:-1], *mine.report]
        try:
            headers = gather(own[:_HEADER])
            if not self._fit_together(mine, [answer(each) for each in headers]):
                return []
            rests = gather(own[_HEADER:])
        except mw.BrokenWorldError:
            if not self._world.error:  # This process has left it, so no roll call can succeed.
                raise
            return []
        return [answer(header + rest) for header, rest in zip(headers, rests, strict=False)]

    def _fit_together(self, mine: _Answer, answers: list[_Answer]) -> bool:
        """Whether the members are the same shard of like replicas. One that is not leaves."""
        model = max(answers, key=lambda each: each.report.standing == Standing.CURRENT)
        if mine.protocol != model.protocol:
            problem = (
                f"it speaks protocol {mine.protocol}, and the others {model.protocol}. All replicas"
                " need the same release of multiworld"
            )
        elif mine[:3] != model[:3]:
            problem = (
                f"it is shard {mine.shard} of {mine.shards}, and the others are shard"
                f" {model.shard} of {model.shards}. Each shard needs a world of its own"
            )
        else:
            return all(each[:3] == model[:3] for each in answers)
        self._world.destroy()
        raise ValueError(f"this process cannot train in world {self._world.name!r}: {problem}")
