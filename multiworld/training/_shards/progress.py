"""Tracks the step of a sharded run, and keeps its members at one step of one state.

A failure leaves the shards at different steps, or in the middle of one, so none of them is used
again: all ranks build the state anew and load it from one snapshot. A rank takes its part of a
snapshot only after a vote has shown that every rank's step has succeeded.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import multiworld as mw
from multiworld._world import wrap
from multiworld.training._attempt import Attempt
from multiworld.training._device import gpu_of, mark_end_of_attempt
from multiworld.training._quorum import Quorum
from multiworld.training._shards.majority import most_common
from multiworld.training._shards.messages import gather
from multiworld.training._shards.mirrors import Mirrors
from multiworld.training._shards.recovery import Recovery
from multiworld.training._shards.shares import Shares
from multiworld.training._shards.state import ShardedState
from multiworld.training._shards.upkeep import ShardUpkeep
from multiworld.training._spares import mark_healed
from multiworld.training._startup import leaving_on_error
from multiworld.training._stats import Stats
from multiworld.training._status import Draining, Status, SyncState
from multiworld.training._vote import slowest_rank, tagged_pace

_NO_EPOCH = -1

_log = logging.getLogger("multiworld.training")


class ShardProgress:
    def __init__(
        self,
        quorum: Quorum,
        state: ShardedState,
        attempt: Attempt,
        upkeep: ShardUpkeep,
        copies: int,
        every: int,
    ) -> None:
        self._world = world = attempt.world
        self._quorum, self._state, self._attempt, self._upkeep = quorum, state, attempt, upkeep
        self._copies, self._every = copies, every
        self.mirrors = Mirrors(world, state, copies)
        saves = (
            f"checkpoints every {upkeep.saves_every}" if upkeep.saves_every else "no checkpoints"
        )
        settings = f"copies={copies}, every={every} and {saves}"
        self._recovery = Recovery(world, quorum, state, self.mirrors, upkeep, settings)
        self.step = 0
        self.total: Callable[[], float] = lambda: 0
        self.stats = Stats()
        self.shares: Shares | None = None
        self._epoch: int | None = None  # The one in which the state is valid, once there is one.
        self._waited = 0.0  # The value of `_total_wait` when the attempt began.
        self._seconds_committed = 0.0

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total()

    @property
    def is_valid(self) -> bool:
        """Whether the state is that of `step`, and not left by a failed attempt or recovery."""
        return self._state.is_loaded and self._epoch not in (None, _NO_EPOCH)

    @contextlib.contextmanager
    def surviving_failure(self) -> Iterator[None]:
        """Ends the block quietly if the world breaks, after which a sync is due."""
        world = self._world
        try:
            yield
        except mw.RegroupError:
            raise
        except RuntimeError as error:  # DDP and futures wrap a BrokenWorldError in this type.
            broken = error.world if isinstance(error, mw.BrokenWorldError) else ""
            if not (world.error or broken.startswith(f"{world.name}/")):
                raise
            _log.debug("a failure in world %r has raised %r", world.name, error)
            self._quorum.abort("a group of a mesh has failed")

    def before_step(self) -> None:
        """Starts the snapshot and the checkpoint that are due. Both go on during the step."""
        with self._leaving_on_own_error():
            latest = self.mirrors.latest_step
            if latest is None or self.step // self._every > latest // self._every:
                self._world.synchronize()  # The program may have communicated since its attempt.
                self.mirrors.start(self.step)
            self._upkeep.before_step(self.step)
        self._waited = self._total_wait()

    def commit(self, began: float) -> bool:
        """Returns whether every rank has completed the attempt, which began at that time."""
        world, quorum, size = self._world, self._quorum, self._attempt.batch_size
        pace = self.stats.end_work(self._total_wait() - self._waited)
        self._attempt.finish()
        if gpu_of(world):
            mark_end_of_attempt(world)
        world.synchronize()
        wants_sync = self.step + 1 >= self.total() or self._upkeep.wants_sync(self.step + 1)
        ballot = size, -size, tagged_pace(pace, world.rank)
        if (reduced := quorum.vote(ballot, wants_sync)) is None:
            return False
        if reduced[0] != -reduced[1]:
            self._exclude_other_batch_sizes(size)
            return False
        self.mirrors.forget_earlier_members()
        self.step += 1
        self.stats.steps += 1
        self.stats.slowest = quorum.labels[slowest_rank(reduced[2])]
        self._seconds_committed += time.monotonic() - began
        if self.step > self._recovery.reached:  # Only a new step shows that a fault has passed.
            self._recovery.reached = self.step
            quorum.regrouper.reset_failed_epochs()
        return True

    def drop(self) -> None:
        """Ends an attempt that has failed, and may have changed any part of the state."""
        self._epoch = _NO_EPOCH
        if not self._quorum.needs_sync:
            self._quorum.abort("a member left in the middle of a step")

    def sync(self) -> None:
        """Returns once all members hold one step and have mirrored it, or this one is drained."""
        began, epoch = time.monotonic(), self._epoch
        with self._quorum.watchdog.paused():
            while not self._try_sync():
                pass
        if not self._upkeep.drain.has_left:
            mark_healed(self._world)
            self._quorum.regrouper.is_suspect = False
            self._quorum.finish_sync()
            if epoch is not None and epoch != self._epoch:
                self.stats.seconds_lost += time.monotonic() - began

    def _try_sync(self) -> bool:
        world, mirrors = self._world, self.mirrors
        with self._leaving_on_own_error():
            # The present step is mirrored first, so that neither a newcomer nor the end of the run
            # makes the members go back to an earlier one.
            if self._epoch == world.epoch and not world.error:
                if mirrors.latest_step != self.step:
                    world.synchronize()
                    mirrors.start(self.step)
                mirrors.finish()
        with leaving_on_error(world):
            mirrors.abandon()
        self._quorum.regrouper.timeout = self._regroup_timeout()
        statuses = self._quorum.exchange_status(self._own_status)
        with self._leaving_on_own_error():
            if self._epoch == world.epoch:
                return self._settle(statuses)
            self._recover()
        return False

    def _own_status(self) -> Status:
        return self._upkeep.report(Status(SyncState.CURRENT, self.step, False, 0), self.is_finished)

    def _settle(self, statuses: Sequence[Status]) -> bool:
        """Ranks that are about to leave first hand their shards to those that stay."""
        leaving = {rank for rank, each in enumerate(statuses) if each.draining}
        is_early = any(each.draining == Draining.RECENTLY for each in statuses)
        if 0 < len(leaving) < len(statuses) and not is_early:
            self.mirrors.start(self.step, leaving)
            self.mirrors.finish()
        return self._upkeep.settle(statuses)

    def _recover(self) -> None:
        self._attempt.discard()
        self.shares, self._attempt.averagers = None, []
        if (recovered := self._recovery.run(self.stats.steps > 0)) is None:
            self._quorum.request_regroup()  # It returns once the member that differs has left.
            return
        self.shares = Shares(self._state, self._attempt)
        self._attempt.averagers.append(self.shares)
        self._quorum.watchdog.watch_parts(self._mesh_worlds())
        if self.stats.steps and recovered.step < self.step:
            usual = self._seconds_committed / self.stats.steps
            self.stats.seconds_lost += usual * (self.step - recovered.step)
        self.stats.heals += recovered.is_from_mirrors
        self.step, self._epoch, self._state.is_loaded = recovered.step, self._world.epoch, True

    def _exclude_other_batch_sizes(self, own: int) -> None:
        """At most `copies` ranks leave at once, so no shard is lost. The rest follow in a retry."""
        sizes, have_committed = zip(*gather(self._world, [own, self.stats.steps > 0]), strict=True)
        expected = most_common(sizes, have_committed)
        others = [rank for rank, size in enumerate(sizes) if size != expected]
        self._quorum.request_regroup()
        if self._world.rank in others[: self._copies]:
            self._world.destroy()
            raise ValueError(
                f"this process shared out a batch of {own} in step {self.step}, but the others of"
                f" {expected}: all must pass share() the global size"
            )

    def _regroup_timeout(self) -> float | None:
        """A rank that stalls a group of a mesh breaks the world, but is not excluded from it."""
        error = self._world.error
        return self._quorum.watchdog.patience if error and error.cause == "timeout" else None

    @contextlib.contextmanager
    def _leaving_on_own_error(self) -> Iterator[None]:
        with leaving_on_error(self._world), self.surviving_failure():
            yield

    def _mesh_worlds(self) -> list[mw.World]:
        return [wrap(each) for each in self._world._state.mesh_subworlds(self._world.epoch)]

    def _total_wait(self) -> float:
        """Returns the seconds for which this process has waited for others in this epoch."""
        worlds = self._world, *self._mesh_worlds()
        return float(sum(sum(each.stats()["waited_for"].values()) for each in worlds))
