"""What replicas do together between two steps besides healing: resume, save, skip and drain.

Each decision follows from the statuses of one exchange, so all replicas make the same one. A wait
for a save or for signals is spread over many exchanges. A death during it is then handled like any
other, and nobody waits long in one collective.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence

import multiworld as mw
from multiworld.training._checkpoints import Checkpoints, Restorer, Saver
from multiworld.training._device import gpu_of
from multiworld.training._drain import Drain
from multiworld.training._losses import SUSPICIOUS, Losses
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._startup import leaving_on_error
from multiworld.training._state import State
from multiworld.training._status import NO_STEP, UNKNOWN_STEP, Draining, Status, SyncState

# Seconds between two exchanges while the replicas wait for a save or for more signals.
_POLL_PERIOD = 0.02


class Upkeep:
    def __init__(
        self,
        world: mw.World,
        shards: ReplicaGroup,
        quorum: Quorum,
        state: State,
        checkpoints: Checkpoints | None,
        skip_after: int | None,
        drain: Drain,
    ) -> None:
        if not isinstance(checkpoints, Checkpoints | None):
            raise TypeError(f"checkpoints must be a Checkpoints, not {checkpoints!r}")
        if world._settings.transport == "fake":
            checkpoints = None  # Its weights mean nothing, and must not replace a real run's.
        self._world, self._shards, self._quorum, self.drain = world, shards, quorum, drain
        self.losses = Losses(world, skip_after, checkpoints._folder if checkpoints else None)
        self._saver = Saver(checkpoints, state, shards) if checkpoints else None
        self._restorer = Restorer(checkpoints, state, shards) if checkpoints else None
        self._stored = UNKNOWN_STEP  # The latest checkpoint, looked up only if the state is lost.
        if checkpoints:
            state.settings["checkpoints"] = "given"

    @property
    def _is_saver(self) -> bool:
        return self._quorum.rank == 0

    def wants_sync(self, next_step: int) -> bool:
        """Returns whether the replicas must exchange statuses once this step has ended."""
        return bool(self.drain.state) or self.losses.is_charged(next_step)

    def report(self, own: Status, is_finished: bool) -> Status:
        """Adds this class's fields to a status."""
        losses = self.losses.count(own.step)
        return own._replace(
            rejects=not is_finished and (own.rejects or self.losses.is_over_limit(own.step)),
            losses=0 if is_finished else losses,
            finished=is_finished,
            draining=Draining.NO if is_finished else self.drain.state,
            saved=self._saver.ended if self._saver else NO_STEP,
            stored=self._stored if self._restorer else NO_STEP,
        )

    def select_restorer(self, statuses: Sequence[Status]) -> int | None:
        """Returns the rank that must load a checkpoint, or -1 if the next exchange tells."""
        if any(each.sync_state == SyncState.CURRENT for each in statuses):
            self._stored = UNKNOWN_STEP
            return None
        if any(each.stored == UNKNOWN_STEP for each in statuses):
            if self._restorer:
                with leaving_on_error(self._world), self._paused():
                    self._stored = self._restorer.latest()
            return -1
        stored = [each.stored for each in statuses]
        loaded = [each.step for each in statuses if each.sync_state == SyncState.NEW]
        if max(stored) >= max(loaded, default=0):
            return stored.index(max(stored))
        self._read_losses()  # The run starts without a checkpoint, but it may have started before.
        return None

    def restore(self) -> int:
        """Loads a checkpoint, and returns its step."""
        assert self._restorer
        assert self._saver
        with leaving_on_error(self._world):
            self._saver.join()
            step = self._restorer.restore(gpu_of(self._world))
        self._read_losses()
        return step

    def count_losses(self, statuses: Sequence[Status], donors: Sequence[int]) -> None:
        members = self._quorum.members
        staying = (members[rank] for rank in donors if not statuses[rank].draining)
        count = max(statuses[rank].losses for rank in donors)
        self.losses.agree(statuses[donors[0]].step, count, staying)

    def settle(self, statuses: Sequence[Status]) -> bool:
        """Returns False if another exchange must follow. All replicas hold the same state."""
        step = statuses[0].step
        is_finished = any(each.finished for each in statuses)
        is_stopping = all(each.draining for each in statuses)
        if not is_finished:
            self.losses.warn(step)
            if self._is_saver and self._saver:
                with self._paused():
                    if self._shards.index == 0:
                        self.losses.record(step, is_attempted=not is_stopping)
        if not is_stopping and any(each.draining == Draining.RECENTLY for each in statuses):
            time.sleep(_POLL_PERIOD)
            return False
        must_save = is_finished or is_stopping or max(s.losses for s in statuses) >= SUSPICIOUS
        if self._saver and must_save and not any(each.saved == step for each in statuses):
            if self._is_saver:
                with self._paused():
                    self._saver.save(step, _POLL_PERIOD)
            return False
        if statuses[self._quorum.rank].draining:
            self.leave()
        elif any(each.draining for each in statuses):
            self._quorum.request_regroup()  # It returns as soon as they have left.
            return False
        return True

    def before_step(self, step: int) -> None:
        """Lets the first replica start a periodic save."""
        if self._saver and self._is_saver and self._saver.is_due(step):
            with self._shards.in_lockstep():
                # The clock must run while this waits for a shard that may hang in the program.
                self._shards.max([0])
                with self._paused():
                    self._saver.save_if_due(step)

    def outdate_checkpoint(self, step: int) -> None:
        """Notes that the state has changed without a step, so any save of `step` is repeated."""
        if self._saver:
            self._saver.outdate(step)

    def save_alone(self, step: int) -> None:
        """Saves when no regroup is possible. Several shards cannot: their replica has broken up."""
        if self._saver and self._shards.count == 1:
            self._saver.save(step, None)

    def leave(self) -> None:
        self.drain.leave()
        self._world.destroy()

    def end_loop(self) -> None:
        if self._saver:
            self._saver.join()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Stops the clocks of all shards until the slowest is done, since it blocks the rest."""
        with self._quorum.watchdog.paused():
            yield
            self._shards.max([0])

    def _read_losses(self) -> None:
        with leaving_on_error(self._world):
            self.losses.read_records()
