"""Regroups a process's world, also while that process waits for the other shards of its replica.

Each shard of a replica has its own world. A shard that only waited for its siblings could hold up a
regroup in its world, on which another replica, and through it those siblings, may depend.
"""

import math
from concurrent.futures import Future

import torch

import multiworld as mw
from multiworld._threads import run_in_thread
from multiworld.training._device import gpu_of
from multiworld.training._replica_group import ReplicaGroup

# After this many failed epochs in a row among the same members, the program must be the cause.
_MAX_FAILED_EPOCHS = 20
# The replicas that are the likeliest cause leave earlier, so that the others can continue.
_MAX_FAILED_EPOCHS_OF_SUSPECT = 10

# Seconds after which the other shards of a replica are assumed to be blocked, and not just slow.
_SHARD_GRACE_PERIOD = 0.25


class Regrouper:
    def __init__(self, world: mw.World, shards: ReplicaGroup) -> None:
        self._world, self._shards = world, shards
        self.is_requested = False  # Whether a regroup is due even if the world is healthy.
        # After any shard's world regroups, a new replica may have only some of its shards admitted.
        self.may_have_partial_replicas = True
        self.is_suspect = world.epoch > 0  # A newcomer is one until its first status exchange.
        self.timeout: float | None = None  # None is the world's own.
        self._late_shard_epoch = -1  # The last epoch that this process aborted to admit a shard.
        self._background: Future[None] | None = None  # See `while_waiting`.
        self._failed_epochs = 0  # In a row, all among `_failed_members`.
        self._failed_members: tuple[str, ...] = ()

    @property
    def has_background_regroup(self) -> bool:
        """Whether `while_waiting` has started a regroup whose result has not been collected."""
        return self._background is not None

    def regroup(self) -> None:
        """Regroups the world, or raises if too many epochs in a row have failed."""
        world = self._world
        if error := world.error:
            self._count_failed_epoch(error)
        self.is_requested, self.may_have_partial_replicas = False, True
        admits_late_shard = world.epoch == self._late_shard_epoch
        world.regroup(self._late_shard_timeout() if admits_late_shard else self.timeout)

    def reset_failed_epochs(self) -> None:
        self._failed_epochs = 0

    def while_waiting(self, waited: float) -> None:
        """Takes part in this world's regroups. Poll it while this shard waits for its siblings.

        They may be waiting for a replica whose shard in this world is regrouping or has yet to be
        admitted: a new replica reports no status until all its shards are members. The regroup runs
        on a thread, so that this shard can tell the others of it in `await_background_regroups`.
        """
        if self._background is not None:
            if not self._background.done():
                return
            self._join_background()
        self.admit_late_shards(waited)
        if waited > _SHARD_GRACE_PERIOD and self._world.error:
            self._background = self._start_background()

    def await_background_regroups(self) -> None:
        """Returns once no shard is in a regroup that `while_waiting` has started. All must call it.

        If a shard went on instead, it could block while its sibling regroups. Two replicas that did
        so in different worlds would wait for each other.
        """
        while self._shards.max([self.has_background_regroup])[0]:
            self._join_background()
            self._shards.max([0], self.while_waiting)

    def admit_late_shards(self, waited: float) -> None:
        """Breaks the epoch if a long wait may be for a replica with a shard outside this world."""
        # If all replicas are known to be complete, a long wait only means that one is healing.
        if self.may_have_partial_replicas and waited > _SHARD_GRACE_PERIOD and self._world.waiting:
            self._late_shard_epoch = self._world.epoch
            self._world.abort("a shard of a new replica waits to be admitted")

    def _count_failed_epoch(self, error: mw.BrokenWorldError) -> None:
        world = self._world
        members = world.members
        self._failed_epochs = self._failed_epochs + 1 if members == self._failed_members else 1
        self._failed_members = members
        if self._failed_epochs > _MAX_FAILED_EPOCHS:
            raise error
        if self.is_suspect and self._failed_epochs > _MAX_FAILED_EPOCHS_OF_SUSPECT:
            world.destroy()
            raise ValueError(
                f"this replica has left world {world.name!r}, since {self._failed_epochs} epochs in"
                " a row failed and it is the likeliest cause: it is the newest, or it averages"
                " unlike most. All replicas must make the same collective calls. The last failure:"
                f" {error}"
            ) from error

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

    def _start_background(self) -> Future[None]:
        # A regroup orders the current stream after the old epoch's kernels. That must be the
        # program's stream, and not the new thread's default one.
        stream = torch.cuda.current_stream(gpu) if (gpu := gpu_of(self._world)) else None

        def regroup() -> None:
            if stream is not None:
                torch.cuda.set_stream(stream)
            self.regroup()

        return run_in_thread(regroup, "mw-regroup")

    def _join_background(self) -> None:
        regroup, self._background = self._background, None
        if regroup is not None:
            regroup.result()
