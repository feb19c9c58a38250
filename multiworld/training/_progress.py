"""How far a replica has come, and how it gets to where the others are."""

import logging
import time
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.manifest import MismatchError
from multiworld.training import _status, _transfer
from multiworld.training._attempt import Attempt
from multiworld.training._comparison import DriftDetector
from multiworld.training._device import gpu_of, mark_end_of_attempt
from multiworld.training._quorum import Quorum
from multiworld.training._shards import Shards
from multiworld.training._startup import leaving_on_error
from multiworld.training._state import State
from multiworld.training._status import FULL_SENIORITY, Objection, Report, Standing, Verdict
from multiworld.training._transfer import Peer
from multiworld.training._vote import Ballot, Outcome, vote

_log = logging.getLogger("multiworld.training")


class Progress:
    def __init__(
        self, world: mw.World, shards: Shards, quorum: Quorum, state: State, attempt: Attempt
    ) -> None:
        self._world, self._shards, self._quorum = world, shards, quorum
        self._state, self._attempt = state, attempt
        self.step = 0
        self.standing = Standing.NEW
        self.trained: list[tuple[str, torch.Tensor]] = []  # See `State.trained`.
        self._seniority = 0
        self._drift = DriftDetector()

    def decide(self, is_last: bool) -> bool:
        """Ends the attempt, and returns whether its step commits."""
        attempt, quorum = self._attempt, self._quorum
        unaveraged = attempt.unaveraged(self.trained)

        def finish() -> None:
            attempt.finish()
            if gpu_of(self._world) and any(parameter.is_cuda for _, parameter in self.trained):
                mark_end_of_attempt(self._world)

        outcome = Outcome(is_known=False, is_ready=False)
        if quorum.together(finish, "an attempt failed"):
            self._drift.observe(self.step, self.trained)
            changes = self._drift.readings()
            ballot = Ballot(attempt.batch_size, attempt.digest, changes, self.trained, unaveraged)
            outcome = vote(quorum, self._shards, ballot, is_last)
            if not outcome.objection:
                outcome = outcome._replace(value=ballot.digest)
        if not outcome.is_ready:
            # A replica that skips DDP's reductions breaks the epoch with its next collective.
            is_bypassed = bool(unaveraged) and attempt.is_bypassed()
            if not all(self._shards.most([is_bypassed, self._is_named_in_mismatch()])):
                return False
            outcome = outcome._replace(objection=Objection.BYPASSED)
        if outcome.objection or not outcome.is_known:
            name = outcome.name or (self.trained[unaveraged[0]][0] if unaveraged else "")
            if not self._resolve(outcome._replace(name=name)):
                return False
        self.step += 1
        self._seniority = min(self._seniority + 1, FULL_SENIORITY)
        quorum.note_progress()
        attempt.reset()
        return True

    def _report(self, ready: bool, fingerprint: int = 0) -> Report:
        attempt = self._attempt
        fields = self.standing, self.step, ready, fingerprint, self._seniority, attempt.reductions
        return Report(*fields, attempt.has_unaveraged, value=attempt.digest)

    def _is_named_in_mismatch(self) -> bool:
        error = self._world.error
        return error is not None and error.cause == "mismatch" and self._world.rank in error.ranks

    def _resolve(self, outcome: Outcome) -> bool:
        """Decides at a roll call what the vote did not. Raises if this replica is at fault."""
        if outcome.is_known:
            self._quorum.reconvene()
        if outcome.objection == Objection.BATCH_SIZE:
            most, least = self._shards.most([outcome.value, -outcome.value])
            if most != -least:
                raise ValueError(
                    f"the shards of this replica shared out batches of {-least} and {most} in step"
                    f" {self.step}: all must pass share() the global size"
                )
        own = self._report(ready=True)._replace(objection=outcome.objection, value=outcome.value)
        roll = self._quorum.call_roll(own)
        own = roll[self._quorum.rank]  # It speaks for all shards.
        if _status.commits(own, roll):
            return True
        if (verdict := _status.judge(own, roll)) is None:
            return False
        if verdict.must_leave:
            self._world.destroy()
        raise ValueError(self._explain(outcome, verdict, roll[0]))

    def _explain(self, outcome: Outcome, verdict: Verdict, first: Report) -> str:
        name = outcome.name or "a parameter of another shard"
        if outcome.objection == Objection.BATCH_SIZE:
            others = "the first one" if first.value == verdict.expected else "the others"
            return (
                f"this replica shared out a batch of {outcome.value} in step {self.step}, but"
                f" {others} of {verdict.expected}: all must pass share() the global size"
            )
        if outcome.objection == Objection.REDUCTIONS:
            return (
                f"in step {self.step} this replica averaged other gradients than the others, or in"
                " another order: all must run backward through the same models and parameters"
            )
        if outcome.objection == Objection.DRIFT:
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

    def settle(self) -> None:
        """Regroups and heals until all replicas hold the same state. Each round doubles those."""
        fingerprint = 0
        if self.standing == Standing.NEW:
            self._quorum.await_shards()
            with leaving_on_error(self._world):
                fingerprint = self._shards.most([self._state.fingerprint()])[0]
        while True:
            roll = self._quorum.call_roll(self._report(False, fingerprint))
            if any(each.ready for each in roll):
                continue  # They have an optimizer step to take first, or a gradient to drop.
            if not (donors := _status.donors(roll)):
                self._world.destroy()
                raise mw.RegroupError(
                    f"every replica that held the state of world {self._world.name!r} is gone:"
                    " restart from a checkpoint"
                )
            rank, step = self._quorum.rank, roll[donors[0]].step
            self._quorum.is_suspect = rank in _status.suspects(roll)
            if rank in donors:
                self.standing = Standing.CURRENT
            elif self.step != step:
                self.standing = Standing.BEHIND
            patients = [each for each in range(len(roll)) if each not in donors]
            if not patients:
                self.trained = self._state.trained()
                self._attempt.reset()
                return self._quorum.adjourn()
            for donor, patient in zip(donors, patients, strict=False):
                if rank == donor:
                    self._donate(self._quorum.peer(patient))
                elif rank == patient:
                    self._heal(self._quorum.peer(donor), step)

    def _donate(self, peer: Peer) -> None:
        self._quorum.together(lambda: _transfer.send(self._state, peer), "a transfer failed")

    def _heal(self, peer: Peer, step: int) -> None:
        values: dict[str, Any] = {}
        refusal, began = None, time.monotonic()

        def receive() -> None:
            nonlocal refusal
            # At the same step its own state is as good, and must stay so in case the donor dies.
            careful = self.standing == Standing.NEW
            try:
                values.update(_transfer.receive(self._state, peer, careful=careful))
            except MismatchError as error:
                refusal = str(error)

        try:
            received = self._quorum.together(receive, "a transfer failed")
            if self._shards.most([refusal is not None])[0]:
                raise ValueError(
                    f"this replica's state does not match that of world {self._world.name!r}:"
                    f" {refusal or 'another of its shards says why'}"
                )
            if received:
                self._state.load(values)
                self.step, self.standing = step, Standing.CURRENT
                _log.info("healed to step %d in %.3f s", step, time.monotonic() - began)
        except Exception:
            self._world.destroy()
            raise
