"""Tracks a replica's step, decides whether an attempt commits, and heals replicas that lag."""

import functools
import logging
import time
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.manifest import MismatchError
from multiworld.training import _status
from multiworld.training._attempt import Attempt
from multiworld.training._comparison import DriftDetector
from multiworld.training._device import gpu_of, mark_end_of_attempt
from multiworld.training._position import SAME_DATA
from multiworld.training._quorum import Quorum
from multiworld.training._shards import Shards
from multiworld.training._startup import leaving_on_error
from multiworld.training._state import State
from multiworld.training._status import Divergence, Status, SyncState
from multiworld.training._transfer import Peer, receive_state, send_state
from multiworld.training._vote import Ballot, VoteResult, extremes, vote

_log = logging.getLogger("multiworld.training")


class Progress:
    def __init__(
        self, world: mw.World, shards: Shards, quorum: Quorum, state: State, attempt: Attempt
    ) -> None:
        self._world, self._shards, self._quorum = world, shards, quorum
        self._state, self._attempt = state, attempt
        self.step = 0
        self.sync_state = SyncState.NEW
        self.trained: list[tuple[str, torch.Tensor]] = []  # Caches `State.trained_parameters()`.
        self._seniority = 0
        self._drift = DriftDetector()

    def commit(self, is_last_step: bool) -> bool:
        """Ends the attempt, and returns whether its step commits."""
        attempt, quorum = self._attempt, self._quorum
        unaveraged = attempt.find_unaveraged(self.trained)

        def finish() -> None:
            attempt.finish()
            if gpu_of(self._world) and any(parameter.is_cuda for _, parameter in self.trained):
                mark_end_of_attempt(self._world)

        result = VoteResult(completed=False, is_ready=False)
        if quorum.try_on_all_shards(finish, "an attempt failed"):
            self._drift.observe(self.step, self.trained)
            changes = self._drift.measurements()
            ballot = Ballot(attempt.batch_size, attempt.digest, changes, self.trained, unaveraged)
            ballot = ballot._replace(data=attempt.data)
            result = vote(quorum, self._shards, ballot, is_last_step)
            if not result.divergence:
                result = result._replace(value=ballot.digest)
        if not result.is_ready:
            # A replica that skips DDP's reductions causes a mismatch with its next collective.
            is_bypassed = bool(unaveraged) and attempt.is_bypassed()
            if not all(self._shards.max([is_bypassed, self._is_blamed_for_mismatch()])):
                return False
            result = result._replace(divergence=Divergence.BYPASSED)
        if result.divergence or not result.completed:
            name = result.name or (self.trained[unaveraged[0]][0] if unaveraged else "")
            if not self._resolve(result._replace(name=name)):
                return False
        self.step += 1
        self._seniority = min(self._seniority + 1, _status.MAX_SENIORITY)
        quorum.reset_failed_epochs()
        attempt.reset()
        return True

    def sync(self) -> None:
        """Regroups and heals until all replicas hold the same state.

        In each round every donor heals one replica, so the number of donors doubles.
        """
        quorum, fingerprint = self._quorum, 0
        if self.sync_state == SyncState.NEW:
            quorum.wait_for_shards()
            with leaving_on_error(self._world):
                fingerprint = self._shards.max([self._state.fingerprint()])[0]
        while True:
            statuses = quorum.exchange_status(self._own_status(False, fingerprint))
            if any(each.ready for each in statuses):
                continue  # Those replicas must first apply or drop their gradients.
            if not (donors := _status.select_donors(statuses)):
                self._world.destroy()
                raise mw.RegroupError(
                    f"every replica that held the state of world {self._world.name!r} is gone:"
                    " restart from a checkpoint"
                )
            rank, step = quorum.rank, statuses[donors[0]].step
            quorum.is_suspect = rank in _status.select_suspects(statuses)
            if rank in donors:
                self.sync_state = SyncState.CURRENT
            elif self.step != step:
                self.sync_state = SyncState.STALE
            recipients = [each for each in range(len(statuses)) if each not in donors]
            if not recipients:
                self.trained = self._state.trained_parameters()
                self._attempt.reset()
                return quorum.finish_sync()
            for donor, recipient in zip(donors, recipients, strict=False):
                if rank == donor:
                    send = functools.partial(send_state, self._state, quorum.peer(recipient))
                    quorum.try_on_all_shards(send, "a transfer failed")
                elif rank == recipient:
                    self._heal(quorum.peer(donor), step)

    def _own_status(self, ready: bool, fingerprint: int = 0) -> Status:
        attempt = self._attempt
        fields = self.sync_state, self.step, ready, fingerprint, self._seniority, attempt.reductions
        return Status(*fields, attempt.has_unaveraged, value=attempt.digest)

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
        own = self._own_status(True)._replace(divergence=result.divergence, value=result.value)
        statuses = self._quorum.exchange_status(own)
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
                self.step, self.sync_state = step, SyncState.CURRENT
                _log.info("healed to step %d in %.3f s", step, time.monotonic() - began)
        except Exception:
            self._world.destroy()
            raise
