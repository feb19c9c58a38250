"""How far a replica has come, and how it gets to where the others are."""

import logging
import time
from typing import Any

import multiworld as mw
from multiworld.training import _roll, _transfer
from multiworld.training._manifest import MismatchError
from multiworld.training._quorum import Quorum
from multiworld.training._roll import Report, Standing
from multiworld.training._shards import Shards
from multiworld.training._state import State

_log = logging.getLogger("multiworld.training")


class Progress:
    def __init__(self, world: mw.World, shards: Shards, quorum: Quorum, state: State) -> None:
        self._world, self._shards, self._quorum, self._state = world, shards, quorum, state
        self.step = 0
        self.standing = Standing.NEW

    def decide(self, batch_size: int, is_last: bool) -> bool:
        """Whether the step commits. This replica holds its whole gradient."""
        tally = self._quorum.vote(batch_size, is_last)
        if tally is None:
            own = Report(self.standing, self.step, ready=True, fingerprint=0)
            committed = _roll.commits(own, self._quorum.call_roll(own))
        elif not (committed := tally.batch_sizes_agree):
            self._quorum.reconvene()
            if batch_size != tally.batch_size:
                self._world.destroy()
                raise ValueError(
                    f"this replica shared out a batch of {batch_size} in step {self.step}, but the"
                    f" first one of {tally.batch_size}: all must pass share() the global size"
                )
        self.step += committed
        return committed

    def settle(self) -> None:
        """Regroups and heals until all replicas hold the same state. Each round doubles those."""
        fingerprint = 0
        if self.standing == Standing.NEW:
            self._quorum.await_shards()
            fingerprint = self._shards.most([self._state.fingerprint()])[0]
        while True:
            roll = self._quorum.call_roll(Report(self.standing, self.step, False, fingerprint))
            if any(each.ready for each in roll):
                continue  # They have an optimizer step to take first, or a gradient to drop.
            if not (donors := _roll.donors(roll)):
                self._world.destroy()
                raise mw.RegroupError(
                    f"every replica that held the state of world {self._world.name!r} is gone:"
                    " restart from a checkpoint"
                )
            rank, step = self._quorum.rank, roll[donors[0]].step
            if rank in donors:
                self.standing = Standing.CURRENT
            elif self.step != step:
                self.standing = Standing.BEHIND
            patients = [each for each in range(len(roll)) if each not in donors]
            if not patients:
                return self._quorum.adjourn()
            for donor, patient in zip(donors, patients, strict=False):
                if rank == donor:
                    self._donate(self._quorum.world_rank(patient))
                elif rank == patient:
                    self._heal(self._quorum.world_rank(donor), step)

    def _donate(self, peer: int) -> None:
        self._quorum.together(
            lambda: _transfer.send(self._state, self._world, peer), "a transfer failed"
        )

    def _heal(self, peer: int, step: int) -> None:
        values: dict[str, Any] = {}
        refusal, began = None, time.monotonic()

        def receive() -> None:
            nonlocal refusal
            # At the same step its own state is as good, and must stay so in case the donor dies.
            careful = self.standing == Standing.NEW
            try:
                values.update(_transfer.receive(self._state, self._world, peer, careful=careful))
            except MismatchError as error:
                refusal = str(error)

        received = self._quorum.together(receive, "a transfer failed")
        try:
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
