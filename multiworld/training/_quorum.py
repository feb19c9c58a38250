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
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._threads import run_in_thread
from multiworld.training._device import gpu_of
from multiworld.training._replica_group import ReplicaGroup, wait_polling
from multiworld.training._spares import AdmissionWatch
from multiworld.training._status import Status, SyncState
from multiworld.training._transfer import Peer
from multiworld.training._watchdog import Watchdog

# After this many failed epochs in a row among the same members, the program must be the cause.
_MAX_FAILED_EPOCHS = 20
# The replicas that are the likeliest cause leave earlier, so that the others can continue.
_MAX_FAILED_EPOCHS_OF_SUSPECT = 10

# Seconds after which the other shards of a replica are assumed to be blocked, and not just slow.
_SHARD_GRACE_PERIOD = 0.25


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
        self._needs_regroup = False  # Whether to regroup before it, even if the world is healthy.
        # After any shard's world regroups, a new replica may have only some of its shards admitted.
        self._may_have_partial_replicas = True
        self._active_epoch = world.epoch  # Collectives that ran in another epoch count as failed.
        self._late_shard_epoch = -1  # The last epoch that this process aborted to admit a shard.
        self._synced_epoch = -1  # The epoch in which the last status exchange ended.
        self._rank = 0  # This replica's rank in `_synced_epoch`.
        self._world_ranks: list[int] = []  # Maps replica ranks to ranks in `_synced_epoch`.
        self._background_regroup: Future[None] | None = None  # See `_service_world`.
        self._failed_epochs = 0  # In a row, all among `_failed_members`.
        self._failed_members: tuple[str, ...] = ()
        self.regroup_timeout: float | None = None  # None is the world's own.
        self.admission = AdmissionWatch(world)
        self.is_suspect = world.epoch > 0  # A newcomer is one until its first status exchange.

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
        self.needs_sync = self._needs_regroup = True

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
        self._needs_regroup = not lacks_newcomer  # Admit once a newcomer waits in every world.
        self.needs_sync = bool(self._needs_regroup or wanted)
        return reduced

    def reset_failed_epochs(self) -> None:
        self._failed_epochs = 0

    def exchange_status(self, own: Callable[[], Status]) -> list[Status]:
        """Regroups until every replica has reported, and returns the statuses by replica rank.

        The replicas must attempt the exchange in the same epoch of every world. If two of them are
        in the same epoch of one world but not of another, each failed attempt can break the other's
        next one, without end. Two rules prevent that. A replica starts no attempt while it knows
        that one of its worlds is broken, and a failed attempt breaks the current epoch of them all.
        """
        while True:
            self._exclude_partial_replicas()
            if self._world.error or self._needs_regroup:
                self._regroup()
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
            self._service_world(waited)

        self._shards.max([0], on_poll)
        self.admission.stop()
        self._finish_servicing()

    def _succeeds(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except mw.BrokenWorldError as error:
            if error.world != self._world.name:
                raise
            return False
        return self._world.epoch == self._active_epoch

    def _regroup(self) -> None:
        world = self._world
        if error := world.error:
            members = world.members
            self._failed_epochs = self._failed_epochs + 1 if members == self._failed_members else 1
            self._failed_members = members
            if self._failed_epochs > _MAX_FAILED_EPOCHS:
                raise error
            if self.is_suspect and self._failed_epochs > _MAX_FAILED_EPOCHS_OF_SUSPECT:
                world.destroy()
                raise ValueError(
                    f"this replica has left world {world.name!r}, since {self._failed_epochs}"
                    " epochs in a row failed and it is the likeliest cause: it is the newest, or it"
                    " averages unlike most. All replicas must make the same collective calls. The"
                    f" last failure: {error}"
                ) from error
        self._needs_regroup, self._may_have_partial_replicas = False, True
        admits_late_shard = world.epoch == self._late_shard_epoch
        world.regroup(self._late_shard_timeout() if admits_late_shard else self.regroup_timeout)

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
        gone = self._shards.max(absent, self._service_world)
        exclude(gone)  # `_service_world` may be in a regroup that only the exclusion can end.
        self._finish_servicing()
        # An exclusion lasts for one epoch, and the regroup may have begun another.
        if not exclude(gone).isdisjoint(self._world.members):
            self._world.abort("another shard of a replica has been dropped")

    def _late_shard_timeout(self) -> float:
        """Returns how long a regroup that admits a late shard waits for members that do not call.

        Such a member has no `Replicas` yet. It may be waiting for a shard of its own that another
        world cannot admit for the same reason. Evicting it breaks this deadlock, and must happen
        well before the late shards time out. Higher shards wait longer, so only one replica goes.
        """
        settings, shards = self._world._settings, self._shards
        usual = settings.timeout if settings.timeout < math.inf else settings.join_timeout
        shortest = max(min(settings.join_timeout / 10, 30), settings.heartbeat_timeout)
        return min(shortest * (1 + 4 * shards.index / shards.count), usual)

    def _service_world(self, waited: float) -> None:
        """Takes part in this world's regroups while this shard waits for the replica's others.

        They may be waiting for a replica whose shard in this world is regrouping or has yet to be
        admitted: a new replica reports no status until all its shards are members. The regroup runs
        on a thread, so that this shard can tell the others of it in `_finish_servicing`.
        """
        if self._background_regroup is not None:
            if not self._background_regroup.done():
                return
            self._join_background_regroup()
        self._admit_late_shards(waited)
        if waited > _SHARD_GRACE_PERIOD and self._world.error:
            self._background_regroup = self._start_background_regroup()

    def _start_background_regroup(self) -> Future[None]:
        # A regroup orders the current stream after the old epoch's kernels. That must be the
        # program's stream, and not the new thread's default one.
        stream = torch.cuda.current_stream(gpu) if (gpu := gpu_of(self._world)) else None

        def regroup() -> None:
            if stream is not None:
                torch.cuda.set_stream(stream)
            self._regroup()

        return run_in_thread(regroup, "mw-regroup")

    def _finish_servicing(self) -> None:
        """Returns once no shard is in a regroup that `_service_world` has started.

        If a shard went on instead, it could block while its sibling regroups. Two replicas that did
        so in different worlds would wait for each other.
        """
        while self._shards.max([self._background_regroup is not None])[0]:
            self._join_background_regroup()
            self._shards.max([0], self._service_world)

    def _join_background_regroup(self) -> None:
        regroup, self._background_regroup = self._background_regroup, None
        if regroup is not None:
            regroup.result()

    def _admit_late_shards(self, waited: float) -> None:
        # If all replicas are known to be complete, a long wait only means that one is healing.
        if self._may_have_partial_replicas and waited > _SHARD_GRACE_PERIOD and self._world.waiting:
            self._late_shard_epoch = self._world.epoch
            self._world.abort("a shard of a new replica waits to be admitted")

    def _prepare_message(self, own: Status) -> _Message | None:
        """Waits for the other shards. Returns None if any shard's world broke in the meantime."""
        world, shards, epoch = self._world, self._shards, self._world.epoch
        member_id = int(world.members[world.rank], 16) >> 1  # It must fit in an int64.
        leader = [world.rank, member_id] if shards.index == 0 else [0, 0]
        self._may_have_partial_replicas = world.epoch != self._synced_epoch
        leader_rank, leader_id, regrouped, *last_attempt = shards.max(
            [*leader, self._may_have_partial_replicas, *own[4:]], self._service_world
        )
        self._finish_servicing()
        own = Status(*own[:4], *last_attempt)  # These fields may differ between the shards.
        self._may_have_partial_replicas |= bool(regrouped)
        # A world may have broken during the wait, after its shard sent the values above.
        if shards.max([world.error is not None or world.epoch != epoch])[0]:
            return None
        return _Message(shards.index, shards.count, leader_rank, leader_id, own)

    def _try_exchange(self, mine: _Message) -> list[Status] | None:
        world, shards = self._world, self._shards
        self._active_epoch, epoch, world_rank = world.epoch, world.epoch, world.rank
        members, labels = world.members, [world._core.epoch.label(r) for r in range(world.size)]
        messages = self._all_gather(mine)
        # The exchange counts only if all shards have heard the same from the same replicas.
        order = sorted(range(len(messages)), key=lambda rank: messages[rank][2:])
        digest = zlib.crc32(repr([messages[rank][2:] for rank in order]).encode())
        failed, high, minus_low = shards.max([not messages, digest, -digest], self._service_world)
        has_regrouped = self._background_regroup is not None or world.epoch != epoch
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
        self._finish_servicing()
        self._active_epoch = self._world.epoch  # Others may have begun an attempt in a new epoch.
        self.abort("a status exchange failed")

    def _all_gather(self, mine: _Message) -> list[_Message]:
        """Returns all members' messages, or none if the epoch broke or a member is incompatible."""
        row = torch.tensor([*mine[:-1], *mine.status], dtype=torch.int64, device="cpu")
        rows = [torch.empty_like(row) for _ in range(self._world.size)]
        try:
            work = dist.all_gather(rows, row, self._world.group, async_op=True)
            wait_polling(work, self._admit_late_shards if self._shards.count > 1 else None)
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
