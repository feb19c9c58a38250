"""The collectives by which replicas agree: a vote per step, and a status exchange after a change.

A collective can succeed on some members and fail on others, so no failure here is final. A replica
that sees one aborts the epoch, which brings all replicas to a status exchange.

Each shard of a replica has its own world, with the same shard of the other replicas. After each
collective the shards compare results, and it counts only if it succeeded in all their worlds. The
rest of the protocol can therefore treat a replica as one process.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._regrouper import Regrouper
from multiworld.training._replica_group import ReplicaGroup, wait_polling
from multiworld.training._spares import AdmissionWatch
from multiworld.training._status import Status, SyncState
from multiworld.training._transfer import Peer
from multiworld.training._watchdog import Watchdog


class _Message(NamedTuple):
    """What one process sends in a status exchange. The order of the fields is the wire format."""

    shard: int
    shards: int
    leader_rank: int  # The world rank of shard 0, by which every world orders the replicas.
    leader_id: int  # The member id of shard 0, which identifies the replica.
    status: Status


class Quorum:
    def __init__(self, world: mw.World, shards: ReplicaGroup, watchdog: Watchdog) -> None:
        self._world, self._shards, self.watchdog = world, shards, watchdog
        # The id and the label of each replica's member of this world, as of the last exchange.
        self.members: list[str] = []
        self.labels: list[str] = []
        self.needs_sync = True  # Whether a status exchange is due. Equal on all of the shards.
        self._active_epoch = world.epoch  # Collectives that ran in another epoch count as failed.
        self._synced_epoch = -1  # The epoch in which the last status exchange ended.
        self._rank = 0  # This replica's rank in `_synced_epoch`.
        self._world_ranks: list[int] = []  # Maps replica ranks to ranks in `_synced_epoch`.
        self.regrouper = Regrouper(world, shards)
        self.admission = AdmissionWatch(world)

    @property
    def rank(self) -> int:
        """This replica's rank, which may differ from the ranks of its shards in their worlds."""
        return self._rank if self._synced_epoch == self._world.epoch else self._world.rank

    def peer(self, replica: int) -> Peer:
        """Returns that replica's shard in this world, as of the last status exchange."""
        return Peer(self._world, self._synced_epoch, self._world_ranks[replica])

    def check_membership(self) -> None:
        """Requests a sync if the members have changed, which saves an attempt that would fail.

        A replica of several shards skips this, since its shards might not all see the change yet.
        """
        world = self._world
        if self._shards.count == 1 and not self.needs_sync:
            if world.epoch != self._synced_epoch:
                self.needs_sync = True
            elif world.error or world.departed:
                self.abort("a member has left")

    def abort(self, reason: str) -> None:
        """Brings every replica to a status exchange by breaking the epoch."""
        self.needs_sync = True
        if self._world.epoch == self._active_epoch:
            self._world.abort(reason)

    def request_regroup(self) -> None:
        """Schedules a status exchange after a vote whose result sends every replica there.

        An abort could keep that result from some replicas, which might then commit.
        """
        self.needs_sync = self.regrouper.is_requested = True

    def try_on_all_shards(self, action: Callable[[], object], abort_reason: str) -> bool:
        """Runs `action`. Returns whether it and all earlier communication succeeded everywhere."""
        failed = not self._succeeds(action)
        # This is needed after a failure too: it orders the current stream after aborted kernels.
        failed |= not self._succeeds(self._world.synchronize)
        self._shards.synchronize()
        if self._shards.max([failed])[0]:
            self.abort(abort_reason)
            return False
        return True

    def vote(self, values: Sequence[int], wants_sync: bool) -> list[int] | None:
        """Returns each value's maximum over this world, or None if any shard's vote failed.

        If any process `wants_sync`, a status exchange follows the step.
        """
        world = self._world
        numbers = [world.waiting, wants_sync, *values]
        ballot = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        counted = self._succeeds(lambda: dist.all_reduce(ballot, dist.ReduceOp.MAX, world.group))
        waiting, wanted, *reduced = ballot.tolist()
        failed, lacks_newcomer, wanted = self._shards.max([not counted, not waiting, bool(wanted)])
        if failed:
            self.abort("a vote failed")
            return None
        self.regrouper.is_requested = not lacks_newcomer  # A newcomer must wait in every world.
        self.needs_sync = bool(self.regrouper.is_requested or wanted)
        return reduced

    def exchange_status(self, own: Callable[[], Status]) -> list[Status]:
        """Regroups until every replica has reported, and returns the statuses by replica rank.

        The replicas must attempt the exchange in the same epoch of every world. If two of them are
        in the same epoch of one world but not of another, each failed attempt can break the other's
        next one, without end. Two rules prevent that. A replica starts no attempt while it knows
        that one of its worlds is broken, and a failed attempt breaks the current epoch of them all.
        """
        while True:
            self._exclude_partial_replicas()
            if self._world.error or self.regrouper.is_requested:
                self.regrouper.regroup()
            self._exclude_partial_replicas()
            if (message := self._prepare_message(own())) is None:
                continue
            if (statuses := self._try_exchange(message)) is not None:
                return statuses
            self._abort_exchange()

    def finish_sync(self) -> None:
        """Waits until all replicas have left the exchange. The next step notices a failure here."""
        self._succeeds(lambda: dist.barrier(self._world.group))
        self.needs_sync = False

    def wait_for_shards(self) -> None:
        """Returns once every shard of this replica has been admitted to its world."""

        def on_poll(waited: float) -> None:
            self.admission.raise_if_evicted()
            self.regrouper.while_waiting(waited)

        self._shards.max([0], on_poll)
        self.admission.stop()
        self.regrouper.await_background_regroups()

    def _succeeds(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except mw.BrokenWorldError as error:
            if error.world != self._world.name:
                raise
            return False
        return self._world.epoch == self._active_epoch

    def _exclude_partial_replicas(self) -> None:
        """Drops a replica from this world at once if another shard's world has dropped it.

        Its shard here is blocked by the one that hangs, and would cost a second `step_timeout`.
        """
        if self._shards.count == 1 or self.watchdog.timeout == math.inf or not self.members:
            return
        present = set(self._world.members) - self.watchdog.excluded()

        def exclude(gone: Sequence[int]) -> set[str]:
            dropped = present.intersection(itertools.compress(self.members, gone))
            for member in dropped:
                self.watchdog.exclude(member)
            return dropped

        absent = [each not in present for each in self.members]
        gone = self._shards.max(absent, self.regrouper.while_waiting)
        exclude(gone)  # A background regroup may need this exclusion to end.
        self.regrouper.await_background_regroups()
        # An exclusion lasts for one epoch, and the regroup may have begun another.
        if not exclude(gone).isdisjoint(self._world.members):
            self._world.abort("another shard of a replica has been dropped")

    def _prepare_message(self, own: Status) -> _Message | None:
        """Waits for the other shards. Returns None if any shard's world broke in the meantime."""
        world, shards, regrouper = self._world, self._shards, self.regrouper
        epoch = world.epoch
        member_id = int(world.members[world.rank], 16) >> 1  # It must fit in an int64.
        leader = [world.rank, member_id] if shards.index == 0 else [0, 0]
        regrouper.may_have_partial_replicas = world.epoch != self._synced_epoch
        leader_rank, leader_id, regrouped, *last_attempt = shards.max(
            [*leader, regrouper.may_have_partial_replicas, *own[4:]], regrouper.while_waiting
        )
        regrouper.await_background_regroups()
        own = Status(*own[:4], *last_attempt)  # These fields may differ between the shards.
        regrouper.may_have_partial_replicas |= bool(regrouped)
        # A world may have broken during the wait, after its shard sent the values above.
        if shards.max([world.error is not None or world.epoch != epoch])[0]:
            return None
        return _Message(shards.index, shards.count, leader_rank, leader_id, own)

    def _try_exchange(self, mine: _Message) -> list[Status] | None:
        world, shards, regrouper = self._world, self._shards, self.regrouper
        self._active_epoch, epoch, world_rank = world.epoch, world.epoch, world.rank
        members, labels = world.members, [world._core.epoch.label(r) for r in range(world.size)]
        messages = self._all_gather(mine)
        # The exchange counts only if all shards have heard the same from the same replicas.
        order = sorted(range(len(messages)), key=lambda rank: messages[rank][2:])
        digest = zlib.crc32(repr([messages[rank][2:] for rank in order]).encode())
        failed, high, minus_low = shards.max(
            [not messages, digest, -digest], regrouper.while_waiting
        )
        has_regrouped = regrouper.has_background_regroup or world.epoch != epoch
        if failed or high != -minus_low or shards.max([has_regrouped])[0]:
            return None
        self._synced_epoch, self._rank = epoch, order.index(world_rank)
        self._world_ranks = order
        self.members, self.labels = ([each[rank] for rank in order] for each in (members, labels))
        if messages.count(mine) > 1:  # A fake world echoes this message, and has nobody to heal.
            return [mine.status._replace(sync_state=SyncState.CURRENT)] * len(messages)
        return [messages[rank].status for rank in order]

    def _abort_exchange(self) -> None:
        """Breaks the epoch of a failed attempt, and any epoch that began during it."""
        # Abort before waiting for the regroups. They may need a replica whose own attempt has
        # succeeded, and which is now blocked in this world.
        self.abort("a status exchange failed")
        self.regrouper.await_background_regroups()
        self._active_epoch = self._world.epoch  # Others may have begun an attempt in a new epoch.
        self.abort("a status exchange failed")

    def _all_gather(self, mine: _Message) -> list[_Message]:
        """Returns all members' messages, or none if the epoch broke or a member is incompatible."""
        row = torch.tensor([*mine[:-1], *mine.status], dtype=torch.int64, device="cpu")
        rows = [torch.empty_like(row) for _ in range(self._world.size)]
        try:
            work = dist.all_gather(rows, row, self._world.group, async_op=True)
            wait_polling(work, self.regrouper.admit_late_shards if self._shards.count > 1 else None)
        except mw.BrokenWorldError:
            if not self._world.error:  # This process has left the world, so retrying is pointless.
                raise
            return []
        numbers = [each.tolist() for each in rows]
        messages = [_Message._make([*each[:4], Status(*each[4:])]) for each in numbers]
        return messages if self._check_compatible(mine, messages) else []

    def _check_compatible(self, mine: _Message, messages: list[_Message]) -> bool:
        """Returns whether all members have the same shard index and number of shards.

        If this process is the one that differs, it leaves the world and raises.
        """
        reference = max(messages, key=lambda each: each.status.sync_state == SyncState.CURRENT)
        if mine[:2] == reference[:2]:
            return all(each[:2] == reference[:2] for each in messages)
        problem = (
            f"it is shard {mine.shard} of {mine.shards}, and the others are shard"
            f" {reference.shard} of {reference.shards}. Each shard needs a world of its own"
        )
        self._world.destroy()
        raise ValueError(f"this process cannot train in world {self._world.name!r}: {problem}")
