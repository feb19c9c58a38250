"""The progress of a replica whose steps are local, and which meets the others only in rounds.

At the end of a round the replicas finish their average, vote to confirm that they all hold it, and
only then apply it. So if one replica has applied a round, every other one can.

The members change only at the end of a round. A replica that learns of a failure earlier goes on
with its steps. If the round then fails, the survivors repeat its average among themselves.

A vote, or the barrier that ends a sync, can succeed on some replicas and fail on the rest. The
former take steps until their next round, while the rest wait in a status exchange. The rest then
learn that they are behind, and take the same steps on their own shares of the batches. So no
survivor's work is lost or repeated.
"""

import dataclasses
import logging
import math
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from multiworld.training import _status
from multiworld.training._diloco.exchange import Exchange
from multiworld.training._diloco.outer import Outer
from multiworld.training._diloco.schedule import Round, Schedule
from multiworld.training._position import SAME_DATA
from multiworld.training._progress import Outcome, Progress
from multiworld.training._startup import leaving_on_error
from multiworld.training._status import NO_STEP, Draining, Status, SyncState
from multiworld.training._vote import slowest_rank, tagged_pace

# `Status.terms` holds three digests of this size: of the round, the learning rates and the data.
_TERM_BITS = 20

_log = logging.getLogger("multiworld.training")


@dataclasses.dataclass
class _Result:
    """The result of a round, which is kept until it is applied."""

    round: Round
    gradient: torch.Tensor | None = None
    buffers: torch.Tensor | None = None


class LocalProgress(Progress):
    """Replaces `previous` before the first step.

    Args:
        data_shards: How many processes of a replica take different samples.
    """

    def __init__(
        self,
        previous: Progress,
        schedule: Schedule,
        outer: Outer,
        bits: int | None,
        data_shards: int,
    ) -> None:
        parts = previous._world, previous._shards, previous._quorum, previous._state
        super().__init__(*parts, previous._attempt, previous._upkeep)
        self.step, self.stats = previous.step, previous.stats
        self._schedule, self._outer, self._bits = schedule, outer, bits
        self._data_shards = data_shards
        outer.reserve_optimizer()
        self._upkeep.losses.is_counting = False  # Counts matter only if a step is repeated.
        self._exchanges: dict[Round, Exchange] = {}  # Of the rounds that are under way.
        self._result: _Result | None = None
        self._place: tuple[int, int] | None = None
        self._strays: list[tuple[str, torch.Tensor]] = []  # Trained, but not part of the model.
        self._pace = 0.0
        self._own_rounds = 0  # Those that this replica has applied itself.
        self._adopted_at = NO_STEP  # The step at which it last copied a state.
        self._is_behind = False  # Whether the last sync found that the others have gone on.
        self._terms = self._digest = 0  # See `Status`.

    @property
    def is_finished(self) -> bool:
        return super().is_finished and self._due_round() is None

    @property
    def place(self) -> tuple[int, int]:
        return self._place or super().place

    def commit(self, ok: bool) -> Outcome:
        """Ends the attempt. Only the processes of this replica take part."""
        attempt, outer = self._attempt, self._outer
        if self.step >= self.total():  # A stream has turned out to have no batch for it.
            return Outcome.DROPPED
        self._pace = self.stats.end_work(attempt.waited)
        if not ok:
            attempt.discard()
        elif name := next((name for name, each in self._strays if each.grad is not None), None):
            raise ValueError(
                f"{name} has a gradient in step {self.step}, but is never averaged: it is no part"
                " of the model given to replicas.diloco(). Give that an nn.ModuleList of all that"
                " is trained, or set the gradient to None if the step does not apply it"
            )
        attempt.finish()
        outer.include_trained(self.step)
        outer.data = zlib.crc32(b"%d" % attempt.data, outer.data)
        if self._shards.max([not ok])[0]:
            reason = " on this replica, which passed ok=False or did not reach commit()"
            return self._end_step(Outcome.SKIPPED, reason)
        return self._end_step(Outcome.COMMITTED)

    def end_due_round(self) -> bool:
        """Tries to end the round that is due, if one is. Returns whether a sync must follow now."""
        if self.sync_state != SyncState.CURRENT:
            return True
        if (round_ := self._due_round()) is None:
            return False
        with self._shards.in_lockstep():
            self._end_round(round_)
        return self._quorum.needs_sync

    def before_step(self) -> None:
        """Starts a checkpoint if one is due, and the communication that the step can overlap."""
        outer, step = self._outer, self.step
        if not outer.has_begun:
            outer.begin(step)
        if outer.merged_at == step:  # Between rounds, a save would lack the others' steps.
            self._upkeep.before_step(step)
        for round_ in self._schedule.under_way(step):
            # The last round of a loop covers any other that has not ended before it.
            if round_.start > outer.equal_at and round_.end < self.total():
                with self._shards.in_lockstep():
                    exchange = self._exchange(round_, contributes=round_.start == step)
                    self._quorum.check_membership()
                    if not self._quorum.needs_sync:
                        exchange.advance((step - round_.start) / (round_.end - round_.start))

    def sync(self) -> None:
        self._is_behind = False
        while True:
            self._set_patience()
            super().sync()
            if self._is_behind or self._upkeep.drain.has_left or not self._quorum.needs_sync:
                return

    def _due_round(self) -> Round | None:
        """Returns the round that must end before anything else happens at this step."""
        outer, step = self._outer, self.step
        # A newcomer or a resumed run passes through the program's earlier loops, which are over.
        if not outer.has_begun or outer.equal_at == step or step > self.total():
            return None
        regular = self._schedule.ending_at(step)
        if step == self.total():
            # A fragment that has just been set to its global values needs no second outer step.
            is_reset = outer.merged_at == step and not self._schedule.delay
            done = regular.fragments if regular and is_reset else ()
            rest = tuple(each for each in range(self._schedule.fragments) if each not in done)
            return Round(step, step, rest, is_last=True)
        if regular and regular.start > outer.equal_at and outer.merged_at < step:
            return regular
        return None

    def _exchange(self, round_: Round, contributes: bool) -> Exchange:
        """Returns the round's exchange. `contributes` matters only if it has none yet."""
        if round_ not in self._exchanges:
            values = (self._outer.gradient if contributes else self._outer.zeros)(round_)
            with leaving_on_error(self._world):
                if not values.isfinite().all():
                    raise ValueError(
                        f"this replica's parameters are not finite at step {self.step}, and would"
                        " spoil the average. Skip a step whose loss is not finite with"
                        " commit(ok=False)"
                    )
            self._exchanges[round_] = Exchange(self._world, values, contributes, bool(self._bits))
        return self._exchanges[round_]

    def _end_round(self, round_: Round) -> None:
        """Applies the round, or else leaves a sync to follow."""
        quorum = self._quorum
        self._terms = terms = self._terms_of(round_)
        # A replica that has only just copied its model would count the donor's steps twice.
        self._exchange(round_, contributes=round_.start == self.step != self._adopted_at)
        quorum.check_membership()
        if quorum.needs_sync or (result := self._average(round_)) is None:
            return
        self._result = result
        # The last round ends with a sync, so that nobody leaves while its vote is in doubt.
        wants_sync = round_.is_last or self._upkeep.wants_sync(self.step)
        reduced = quorum.vote([terms, -terms, tagged_pace(self._pace, quorum.rank)], wants_sync)
        if reduced is None:
            return
        if reduced[0] != -reduced[1]:
            quorum.request_regroup()
            return
        self.stats.slowest = quorum.labels[slowest_rank(self._shards.max(reduced[2:])[0])]
        self._apply()

    def _terms_of(self, round_: Round) -> int:
        outer, terms = self._outer, 1  # The result must not be 0.
        for value in (round_, outer.names(round_)), outer.learning_rates(), outer.data:
            terms = terms << _TERM_BITS | self._digest_over_shards(value) % 2**_TERM_BITS
        return terms

    def _digest_over_shards(self, value: object) -> int:
        """Returns a digest of the values of all this replica's shards, which each of them gets."""
        own, shards = zlib.crc32(repr(value).encode()), self._shards
        digests = shards.max([own * (index == shards.index) for index in range(shards.count)])
        return zlib.crc32(repr(digests).encode())

    def _average(self, round_: Round) -> _Result | None:
        """Returns None if the round has failed in the world of any shard."""
        result = _Result(round_)

        def finish() -> None:
            result.gradient = self._exchanges[round_].finish()
            if round_.is_last:
                result.buffers = self._outer.packed_buffers()
                dist.broadcast(result.buffers, group=self._world.group, group_src=0)

        while self._quorum.try_on_all_shards(finish, "a round failed"):
            if result.gradient is not None:
                return result
            # Every replica has copied its model since the round started, from a donor or from a
            # checkpoint. The copies hold the steps of that round, so they are averaged instead.
            del self._exchanges[round_]
            self._exchange(round_, contributes=True)
        return None

    def _apply(self) -> None:
        result, self._result, self._terms = self._result, None, 0
        assert result is not None
        assert result.gradient is not None
        del self._exchanges[result.round]
        with leaving_on_error(self._world):  # Half of an outer step cannot be repeated.
            self._outer.apply(result.round, result.gradient)
        self._own_rounds += 1
        self._quorum.regrouper.reset_failed_epochs()
        if result.buffers is not None:
            self._exchanges.clear()
            self._outer.load_buffers(result.buffers)
            self._digest = self._digest_over_shards(self._outer.digest()) + 1
            self._upkeep.outdate_checkpoint(self.step)
        self._set_patience()

    def _set_patience(self) -> None:
        """Lets a regroup wait as long as a collective, since a peer may need a round to come."""
        is_patient = not self.is_finished and self._world._settings.timeout == math.inf
        self._quorum.regrouper.timeout = math.inf if is_patient else None

    def _own_status(self, ready: bool, fingerprint: int = 0) -> Status:
        own = super()._own_status(ready, fingerprint)
        return own._replace(
            seniority=min(self._own_rounds + bool(own.seniority), _status.MAX_SENIORITY),
            draining=Draining.NO if self._due_round() else own.draining,
            rounds=self._outer.rounds,
            terms=self._terms,
            digest=self._digest if self._outer.equal_at == self.step else 0,
        )

    def _align(self, statuses: Sequence[Status]) -> bool:
        """Catches up on a round, or returns True if this replica must catch up on steps first."""
        own = statuses[self._quorum.rank]
        if own.sync_state != SyncState.CURRENT:
            return False
        current = [each for each in statuses if each.sync_state == SyncState.CURRENT]
        if len(rounds := {each.rounds for each in current}) > 1:
            if own.rounds < max(rounds):
                self._apply()
            return False
        step = max(each.step for each in current)
        if any(each.step < step and not each.terms for each in current):
            self._is_behind = own.step < step and not own.terms
            return self._is_behind
        self._judge(own, current)
        return False

    def _judge(self, own: Status, current: Sequence[Status]) -> None:
        """Has the replicas that differ from the rest leave, or copy the model if it is final."""
        steps = [each._replace(value=each.step) for each in current]
        terms = [each._replace(value=each.terms) for each in current if each.terms]
        digests = [each._replace(value=each.digest) for each in current if each.digest]
        if len({each.value for each in steps}) > 1:
            if own.step != (expected := _status.majority_value(steps)[0]):
                self._leave(
                    f"this replica ends a round at step {own.step}, but the others at step"
                    f" {expected}: all loops must end at the same step"
                )
        elif len({each.value for each in terms}) > 1:
            expected, is_majority = _status.majority_value(terms)
            # If the data differs from the start and no majority agrees, each replica has probably
            # split it for itself. All then leave, since a survivor would train on only a part.
            if not (is_majority or own.rounds) and len({t.value >> _TERM_BITS for t in terms}) == 1:
                expected = own.terms ^ 1
            if own.terms not in (0, expected):
                self._leave(self._describe_difference(own.terms ^ expected))
        elif own.digest not in (0, _status.majority_value(digests)[0]):
            _log.warning(
                "the model of this replica differs from the others' after the last round of world"
                " %r, so it copies theirs. Its hardware may round differently",
                self._world.name,
            )
            self.sync_state, self._digest = SyncState.NEW, 0

    def _describe_difference(self, differing_bits: int) -> str:
        if differing_bits >> 2 * _TERM_BITS:
            return (
                f"at step {self.step} this replica averages other parameters than the others: all"
                " must unfreeze the same ones at the same step, and end their loops together"
            )
        if differing_bits >> _TERM_BITS:
            return (
                f"at step {self.step} the outer optimizer's learning rate differs from the other"
                " replicas'. Compute it from the step, since a replica may skip steps alone"
            )
        return (
            f"this replica shared out other batches than the others before step {self.step}."
            f" {SAME_DATA}"
        )

    def _leave(self, reason: str) -> None:
        self._world.destroy()
        raise ValueError(reason)

    def _adopt(self, step: int) -> None:
        super()._adopt(step)
        self._adopted_at, self._terms, self._digest = step, 0, 0
        self._exchanges.clear()

    def _finish_sync(self) -> None:
        quorum, averaged = self._quorum, set(map(id, self._outer.parameters().values()))
        self._strays = [pair for pair in self.trained if id(pair[1]) not in averaged]
        self._result = None
        for exchange in self._exchanges.values():
            exchange.reset()
        if self._is_behind:
            return
        self._place = quorum.rank, len(quorum.members)
        first = quorum.rank * self._data_shards
        self._attempt.averaged_with = range(first, first + self._data_shards)
        # If the barrier fails, some replica may not have learnt its share of the batches, so the
        # sync is repeated. The last sync of a loop is not, since the others may have exited.
        if self.is_finished and self.step == self.total():
            quorum.finish_sync()
        elif quorum.try_on_all_shards(lambda: dist.barrier(self._world.group), "a sync failed"):
            quorum.needs_sync = False
