"""Tracks a replica's step, decides whether an attempt commits, and heals replicas that lag."""

import contextlib
import enum
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.manifest import MismatchError
from multiworld.training import _status
from multiworld.training._attempt import Attempt
from multiworld.training._comparison import DriftDetector, measure_gradients
from multiworld.training._device import gpu_of, mark_end_of_attempt
from multiworld.training._position import SAME_DATA
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._spares import is_unhealed_spare, mark_healed
from multiworld.training._startup import leaving_on_error
from multiworld.training._state import State
from multiworld.training._stats import Stats
from multiworld.training._status import Divergence, Status, SyncState
from multiworld.training._transfer import Peer, receive_state, send_state
from multiworld.training._upkeep import Upkeep
from multiworld.training._vote import Ballot, VoteResult, extremes, vote

_log = logging.getLogger("multiworld.training")


class Outcome(enum.Enum):
    COMMITTED = enum.auto()
    SKIPPED = enum.auto()  # The step is over, and nothing of it is applied.
    DROPPED = enum.auto()  # A sync follows, which decides whether the step is repeated.


class Progress:
    def __init__(
        self,
        world: mw.World,
        shards: ReplicaGroup,
        quorum: Quorum,
        state: State,
        attempt: Attempt,
        upkeep: Upkeep,
    ) -> None:
        self._world, self._shards, self._quorum = world, shards, quorum
        self._state, self._attempt, self._upkeep = state, attempt, upkeep
        self.step = 0
        # The step at which the loop ends. A stream's is infinite until its last batch is read.
        self.total: Callable[[], float] = lambda: 0
        self.sync_state = SyncState.NEW
        self.trained: list[tuple[str, torch.Tensor]] = []  # Caches `State.trained_parameters()`.
        self.stats = Stats()
        self.has_finished_peer = False  # Whether the last sync found a loop that had ended.
        self._seniority = 0
        self._drift = DriftDetector()
        self._has_skipped = False  # Whether the previous step was skipped.
        self._rejected_step = -1  # The last step that this replica rejected in a vote that failed.

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total()

    @property
    def place(self) -> tuple[int, int]:
        """This replica's rank among those that share a batch, and their number."""
        return self._quorum.rank, self._world.size

    def commit(self, ok: bool) -> Outcome:
        """Ends the attempt."""
        attempt, quorum = self._attempt, self._quorum
        pace = self.stats.end_work(attempt.waited)
        if not ok:  # The program may have given up in the middle of its backward.
            attempt.discard()
        unaveraged = attempt.find_unaveraged(self.trained) if ok else []

        def finish() -> None:
            attempt.finish()
            if gpu_of(self._world) and any(parameter.is_cuda for _, parameter in self.trained):
                mark_end_of_attempt(self._world)

        result = VoteResult(completed=False, is_ready=False)
        if quorum.try_on_all_shards(finish, "an attempt failed"):
            self._drift.observe(self.step, self.trained)
            changes = self._drift.measurements()
            ballot = Ballot(attempt.batch_size, attempt.digest, changes, self.trained, unaveraged)
            ballot = ballot._replace(data=attempt.data, rejects=not ok, pace=pace)
            # The last step ends with a sync, so that nobody leaves while a vote is in doubt.
            wants_sync = self.step + 1 >= self.total() or self._upkeep.wants_sync(self.step + 1)
            result = vote(quorum, self._shards, ballot, wants_sync)
            if not result.divergence:
                result = result._replace(value=ballot.digest)
        if result.is_rejected:
            who = "another" if ok else "this"
            return self._end_step(Outcome.SKIPPED, f", because {who} process passed ok=False")
        if not result.completed and self._shards.max([not ok])[0]:
            self._rejected_step = self.step
            return Outcome.DROPPED
        if result.slowest is not None:
            self.stats.slowest = quorum.labels[result.slowest]
        return (
            self._end_step(Outcome.COMMITTED)
            if self._commits(result, unaveraged)
            else Outcome.DROPPED
        )

    def sync(self) -> None:
        """Regroups and heals until all replicas hold the same state, or this one is drained."""
        quorum, fingerprint = self._quorum, 0
        is_new = self.sync_state == SyncState.NEW
        with quorum.watchdog.paused() if is_new else contextlib.nullcontext():
            if is_new:
                quorum.wait_for_shards()
                with leaving_on_error(self._world):
                    fingerprint = self._shards.max([self._state.fingerprint()])[0]
                # A spare joins a run that is under way, and must not start it again from nothing.
                if self._shards.max([is_unhealed_spare(self._world) and self.step == 0])[0]:
                    self.sync_state = SyncState.STALE
            own = functools.partial(self._own_status, False, fingerprint)
            while not self._act_on(quorum.exchange_status(own)):
                pass
        if not self._upkeep.drain.has_left:
            mark_healed(self._world)
            self.trained = self._state.trained_parameters()
            self._attempt.reset()
            self._finish_sync()

    def _finish_sync(self) -> None:
        self._quorum.finish_sync()

    def _align(self, statuses: Sequence[Status]) -> bool:
        """Takes over from `_act_on` while replicas that use `diloco` differ in step or round.

        `LocalProgress` overrides it. Any other replica only waits for them.
        """
        return False

    def _commits(self, result: VoteResult, unaveraged: list[int]) -> bool:
        if not result.is_ready:
            # A replica that skips DDP's reductions causes a mismatch with its next collective.
            is_bypassed = bool(unaveraged) and self._attempt.is_bypassed()
            if not all(self._shards.max([is_bypassed, self._is_blamed_for_mismatch()])):
                return False
            result = result._replace(divergence=Divergence.BYPASSED)
        if result.completed and not result.divergence:
            return True
        name = result.name or (self.trained[unaveraged[0]][0] if unaveraged else "")
        return self._resolve(result._replace(name=name))

    def _end_step(self, outcome: Outcome, reason: str = "") -> Outcome:
        self._has_skipped = outcome == Outcome.SKIPPED
        if self._has_skipped:
            self.stats.skips += 1
            losses = self._upkeep.losses.count(self.step)
            cost = f", which has cost {losses} replica{'s' * (losses > 1)}" if losses else ""
            _log.warning(
                "skipped step %d of world %r%s%s", self.step, self._world.name, cost, reason
            )
        else:
            self.stats.steps += 1
            self._seniority = min(self._seniority + 1, _status.MAX_SENIORITY)
        self._upkeep.losses.end_step(self.step, self._has_skipped)
        self.step += 1
        self._quorum.regrouper.reset_failed_epochs()
        self._attempt.reset()
        return outcome

    def _act_on(self, statuses: Sequence[Status]) -> bool:
        """Does what one status exchange calls for, and returns whether the sync is over."""
        quorum, upkeep, rank = self._quorum, self._upkeep, self._quorum.rank
        if any(each.ready for each in statuses):
            return False  # Those replicas must first apply or drop their gradients.
        if busy := [each for each in statuses if each.task]:
            return self._meet_task(busy)
        if not _status.are_aligned(statuses):
            return self._align(statuses)
        if (restorer := upkeep.select_restorer(statuses)) is not None:
            if restorer == rank:
                with quorum.watchdog.paused():
                    self.sync_state = SyncState.STALE
                    self._adopt(upkeep.restore())
                    self._shards.max([0])  # No shard's clock runs while another still loads.
            return False
        if (skipped := _status.select_skipped_step(statuses)) is not None:
            if (self.sync_state, self.step) == (SyncState.CURRENT, skipped):
                self._end_step(Outcome.SKIPPED)
            return False
        if not (donors := _status.select_donors(statuses)):
            self._world.destroy()
            raise mw.RegroupError(
                f"every replica that held the state of world {self._world.name!r} is gone:"
                " restart from a checkpoint"
            )
        quorum.regrouper.is_suspect = rank in _status.select_suspects(statuses)
        upkeep.count_losses(statuses, donors)
        if rank in donors:
            self.sync_state = SyncState.CURRENT
        elif self.step != statuses[donors[0]].step:
            self.sync_state = SyncState.STALE
        if len(donors) < len(statuses):
            self._heal_some(statuses, donors)
            return False
        self.has_finished_peer = any(each.finished for each in statuses)
        # A replica that starts a run alone has yet to report what the step cost an earlier run.
        return statuses[0].sync_state == SyncState.CURRENT and upkeep.settle(statuses)

    def _meet_task(self, busy: Sequence[Status]) -> bool:
        """Returns False to wait until the `busy` replicas have finished their task.

        It does not wait for a task after the run's last step, since no sync would follow that.
        """
        if not any(each.finished for each in busy):
            return False
        if (self.sync_state, self.step) == (SyncState.CURRENT, busy[0].step):
            self.has_finished_peer = True
        else:
            _log.info("the run of world %r has ended without this replica", self._world.name)
            self._upkeep.leave()
        return True

    def _heal_some(self, statuses: Sequence[Status], donors: Sequence[int]) -> None:
        """Has every donor heal one replica, so that the number of donors doubles."""
        quorum = self._quorum
        recipients = [each for each in range(len(statuses)) if each not in donors]
        if any(statuses[each].seniority for each in donors):  # Otherwise the run only starts.
            self.stats.heals += min(len(donors), len(recipients))
        for donor, recipient in zip(donors, recipients, strict=False):
            if quorum.rank in (donor, recipient):
                with quorum.watchdog.paused():
                    if quorum.rank == donor:
                        send = functools.partial(send_state, self._state, quorum.peer(recipient))
                        quorum.try_on_all_shards(send, "a transfer failed")
                    else:
                        self._heal(quorum.peer(donor), statuses[donor].step)
                        self._shards.max([0])  # No shard's clock runs while another still loads.

    def _adopt(self, step: int) -> None:
        self.step, self.sync_state = step, SyncState.CURRENT
        self._has_skipped, self._rejected_step = False, -1

    def _own_status(self, ready: bool, fingerprint: int = 0) -> Status:
        attempt = self._attempt
        fields = self.sync_state, self.step, ready, fingerprint, self._seniority, attempt.reductions
        own = Status(*fields, attempt.has_unaveraged, value=attempt.digest)
        own = own._replace(skipped=self._has_skipped, rejects=self._rejected_step == self.step)
        return self._upkeep.report(own, self.is_finished)

    def _is_blamed_for_mismatch(self) -> bool:
        error = self._world.error
        return error is not None and error.cause == "mismatch" and self._world.rank in error.ranks

    def _resolve(self, result: VoteResult) -> bool:
        """Decides by a status exchange whether to commit. Raises if this replica is at fault."""
        if result.completed:
            self._quorum.request_regroup()
        if result.divergence == Divergence.BATCH_SIZE:
            high, minus_low = self._shards.max([result.value, -result.value])
            if high != -minus_low:
                raise ValueError(
                    f"the shards of this replica shared out batches of {-minus_low} and {high} in"
                    f" step {self.step}: all must pass share() the global size"
                )
        if (
            result.divergence == Divergence.DATA
            and sum(self._shards.max(extremes(result.value))) > 0
        ):
            raise ValueError(
                f"the shards of this replica shared out different batches in step {self.step}."
                f" {SAME_DATA}"
            )
        not_finite = not all(math.isfinite(each.value) for each in measure_gradients(self.trained))
        statuses = self._quorum.exchange_status(
            lambda: self._own_status(True)._replace(
                divergence=result.divergence, value=result.value, not_finite=not_finite
            )
        )
        own = statuses[self._quorum.rank]  # This one combines all shards of the replica.
        if _status.should_commit(own, statuses):
            return True
        if (fault := _status.find_fault(own, statuses)) is None:
            return False
        if fault.must_leave:
            self._world.destroy()
        raise ValueError(self._error_message(result, fault.expected, statuses[0]))

    def _error_message(self, result: VoteResult, expected: int, first: Status) -> str:
        name = result.name or "a parameter of another shard"
        if result.divergence == Divergence.BATCH_SIZE:
            others = "the first one" if first.value == expected else "the others"
            return (
                f"this replica shared out a batch of {result.value} in step {self.step}, but"
                f" {others} of {expected}: all must pass share() the global size"
            )
        if result.divergence == Divergence.DATA:
            return (
                f"this replica shared out another batch than the others in step {self.step}."
                f" {SAME_DATA}"
            )
        if result.divergence == Divergence.REDUCTIONS:
            return (
                f"in step {self.step} this replica averaged other gradients than the others, or in"
                " another order: all must run backward through the same models and parameters"
            )
        if result.divergence == Divergence.DRIFT:
            return (
                f"this replica's weights drift from the others': step {self.step - 1} changed"
                f" {name} differently. All must apply the same update after commit(), and `state`"
                " must hold all that it depends on, such as the optimizer and the scheduler"
            )
        return (
            f"the gradient of {name} was never averaged in step {self.step}. Call the module that"
            " replicas.ddp() returned, and run the last backward outside no_sync(). Before"
            " commit(), average any other gradient, or set it to None if the step does not apply it"
        )

    def _heal(self, donor: Peer, step: int) -> None:
        values: dict[str, Any] = {}
        mismatch, began = None, time.monotonic()

        def receive() -> None:
            nonlocal mismatch
            # A new replica at the donor's step can replace a dead donor, if its state stays valid.
            keep_valid = self.sync_state == SyncState.NEW
            try:
                values.update(receive_state(self._state, donor, keep_valid=keep_valid))
            except MismatchError as error:
                mismatch = str(error)

        try:
            received = self._quorum.try_on_all_shards(receive, "a transfer failed")
            if self._shards.max([mismatch is not None])[0]:
                raise ValueError(
                    f"this replica's state does not match that of world {self._world.name!r}:"
                    f" {mismatch or 'another of its shards says why'}"
                )
            if received:
                self._state.load(values)
                self._adopt(step)
                _log.info("healed to step %d in %.3f s", step, time.monotonic() - began)
        except Exception:
            self._world.destroy()
            raise
