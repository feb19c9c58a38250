"""The launcher's loop: it starts replicas, reacts to what happens to them, and ends the run.

It does not use `torch.distributed.elastic.multiprocessing`, which blocks while it ends a group,
takes over the signal handlers, and cannot pass a socket on. Threads do whatever may block.

The launcher fails in three cases:

- No slot is left.
- There is no --max-restarts, every slot has had two errors, and no replica has worked yet.
- A slot has been given up on some host, this host's other slots have had errors too, and their
  replicas wait in vain to found a world.
"""

import math
import signal
import time

from multiworld._launcher.arguments import Job
from multiworld._launcher.descendants import Guard
from multiworld._launcher.membership import Membership
from multiworld._launcher.output import Console, Output
from multiworld._launcher.process import name_of
from multiworld._launcher.record import Event, SharedRecord
from multiworld._launcher.replica import Replica
from multiworld._launcher.restarts import Outcome
from multiworld._launcher.signals import STOPPING, Signals
from multiworld._launcher.slot import Slot, report_first_failure
from multiworld._options import Settings

_TICK = 0.1
# The clock skips the rest of a longer pause, so that no deadline passes while a job is suspended.
_LONGEST_TICK = 1.0
# Python's start takes much CPU time, so the next spare waits until the last one has its state.
_PAUSE_AFTER_SPARE = 1.0
_STUCK_TIMEOUT = 10.0  # How long replicas wait to found a world after others have been given up.
_FOUNDING_TIMEOUT = 60.0
_ERRORS_AT_START = 2  # In every slot. One retry covers a passing fault, such as a failed download.
_FLUSH_TIMEOUT = 30.0  # How long the exit waits for a store that has not taken the last news.


class Supervisor:
    def __init__(
        self, job: Job, settings: Settings, store: str, console: Console, guard: Guard
    ) -> None:
        self._job, self._settings, self._store = job, settings, store
        self._console, self._guard = console, guard
        self._signals = Signals()
        self._record = SharedRecord(
            store, settings.secret, job.run_id, not job.may_be_late, self._signals.wake
        )
        self._slots = [Slot(job, index) for index in range(job.replicas + job.spares)]
        self._outputs: list[Output] = []  # Those that may not have been written to their end.
        self._now, self._last_tick = 0.0, time.monotonic()
        self._membership = Membership(console, self._record)
        self._store_is_lost = False
        self._limit_was_reached = False  # On any host.
        self._stuck_since = math.inf
        self._has_worked = False  # Whether any replica of this host has.
        # Once one of these three is set, nothing more is started.
        self._is_finished = self._has_failed = False
        self._stop_signal = 0

    def run(self) -> int:
        """Returns the launcher's exit status."""
        try:
            while not self._is_ending or self._replicas():
                self._tick()
            deadline = self._now + _FLUSH_TIMEOUT
            while not self._record.is_flushed and self._now < deadline and not self._stop_signal:
                self._tick()
        finally:
            for replica in self._replicas():  # There are none, unless the launcher has raised.
                replica.kill(Outcome.CANCELLED)
            for output in self._outputs:
                output.end()
            self._record.close()
        self._signals.release()
        for output in self._outputs:
            output.thread.join()
        return self._conclude()

    @property
    def _is_ending(self) -> bool:
        return self._is_finished or self._has_failed or bool(self._stop_signal)

    @property
    def _has_started(self) -> bool:
        return any(slot.starts for slot in self._slots)

    def _replicas(self) -> list[Replica]:
        return [slot.replica for slot in self._slots if slot.replica is not None]

    def _tick(self) -> None:
        replicas = self._replicas()
        processes = [(replica, each) for replica in replicas for each in replica.processes]
        numbers = self._signals.wait((process.notices for _, process in processes), _TICK)
        last, self._last_tick = self._last_tick, time.monotonic()
        self._now += min(self._last_tick - last, _LONGEST_TICK)
        for number in numbers:
            self._on_signal(number)

        # Notices are read last, so that all those from before an exit or a finish are known.
        has_read, news = self._record.has_read, self._record.take_news()
        exited = [(replica, process) for replica, process in processes if process.poll()]
        self._membership.update(replicas, news, self._now)
        for replica, process in exited:
            replica.on_exit(process, self._now)
        for event in news:
            self._on_news(event)
        self._has_worked |= any(replica.has_worked(self._now) for replica in replicas)

        for slot in self._slots:
            if slot.replica is not None and not slot.replica.is_running:
                self._on_end(slot, slot.replica)
            elif slot.replica is not None:
                slot.replica.enforce_deadlines(self._now, 2 * self._settings.heartbeat_timeout)
        self._guard.keep_alive()
        self._check_store(has_read)
        if has_read and not self._is_ending:
            self._start_replicas()
            self._check_for_failure()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT == self._stop_signal:
            self._console.event("got SIGINT again: killing all replicas")
            for replica in self._replicas():
                replica.kill(Outcome.CANCELLED)
            return
        self._console.event(f"got {name_of(number)}: passing it on")
        for replica in self._replicas():
            replica.send_signal(number)
        if number in STOPPING:
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._stop_signal = self._stop_signal or number
        grace = self._job.grace_period
        for replica in self._replicas():
            if number not in replica.signals:
                replica.send_signal(number)
            reason = f"it still runs {grace:g} s after {name_of(number)}"
            replica.abort_by(self._now + grace, reason)

    def _on_news(self, event: Event) -> None:
        if event["kind"] == "failed":
            self._limit_was_reached |= event["run"] == self._job.run_id
        elif event["kind"] == "finished":
            shares_world = self._membership.generations & set(map(str, event["worlds"].values()))
            if event["run"] == self._job.run_id or shares_world:
                if not self._has_started:
                    self._on_late_start(event)
                self._finish(event["by"], event["worlds"])

    def _on_late_start(self, finish: Event) -> None:
        """A host that is late for a run has the same command as one that is to repeat the run."""
        age = max(time.time() - finish["time"], 0)
        message = (
            f"nothing is started, because {finish['by']!r} finished run {self._job.run_id}"
            f" {age:.0f} s ago: to run it again, give a new --run-id"
        )
        if age > self._settings.join_timeout and not self._job.is_named:
            raise ValueError(message)
        self._console.event(message)

    def _on_end(self, slot: Slot, replica: Replica) -> None:
        slot.replica, outcome = None, replica.close()
        drained_by = {process.drained_by or 0 for process in replica.processes}
        if passed_on := drained_by & replica.signals:
            self._stop(min(passed_on))  # The launcher itself has been preempted.
        about = {"run": self._job.run_id, "by": replica.label}
        # After a signal, a status of 0 may come from a handler of the script's own.
        if outcome is Outcome.FINISHED and not self._stop_signal and not self._is_finished:
            worlds = {each.world: each.generation for each in replica.members() if each.generation}
            self._record.publish({"kind": "finished", **about, "worlds": worlds})
            self._finish(replica.label, worlds)
        if self._is_ending:
            return
        slot.schedule(replica, outcome, self._now)
        if slot.is_exhausted or self._fails_everywhere():
            why = "the restart limit is reached" if slot.is_exhausted else "every replica fails"
            self._console.event(f"{replica.label} is not replaced: {why}")
            self._record.publish({"kind": "failed", **about})
            self._limit_was_reached = True
            if self._fails_everywhere():
                self._fail("it would fail too")
            return
        if sum(each.knows_live_world for each in self._replicas()) >= self._job.replicas:
            slot.due = max(slot.due, self._now + _PAUSE_AFTER_SPARE)
        pause = slot.due - self._now
        self._console.event(f"replacing {replica.label}" + (f" in {pause:.1f} s" if pause else ""))

    def _fails_everywhere(self) -> bool:
        """Whether the script has failed in every slot from the start, as one with a bug does."""
        return (
            self._job.max_restarts is None
            and not self._has_worked
            and all(each.restarts.errors >= _ERRORS_AT_START for each in self._slots if each.starts)
        )

    def _finish(self, label: str, worlds: dict[str, str]) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        if self._has_started:
            self._console.event(f"{label} has finished run {self._job.run_id}")
        for replica in self._replicas():
            if replica.is_running and not replica.is_finishing(worlds):
                self._console.event(f"ending {replica.label}, which is no longer needed")
                replica.kill(Outcome.CANCELLED)

    def _check_store(self, has_read: bool) -> None:
        error = self._record.error
        if not has_read and not self._is_ending:
            if isinstance(error, ValueError):
                raise error
            if self._now > self._settings.join_timeout:
                raise ConnectionError(str(error or "the store does not answer"))
        if self._store_is_lost != (error is not None):
            self._store_is_lost = error is not None
            problem = str(error).partition("\n")[0]
            self._console.event(
                f"waiting for the store: {problem}" if error else "the store answers"
            )

    def _start_replicas(self) -> None:
        job = self._job
        for slot in self._slots:
            if slot.replica is not None or slot.due > self._now:
                continue
            is_extra = len(self._replicas()) >= job.replicas
            if is_extra and not self._may_start_spare():
                continue
            slot.replica = Replica(job, slot.index, slot.starts, self._console, self._now)
            slot.replica.is_extra = is_extra
            slot.starts += 1
            slot.replica.start(self._store, self._guard)
            self._outputs = [each for each in self._outputs if each.thread.is_alive()]
            self._outputs += [process.output for process in slot.replica.processes]

    def _may_start_spare(self) -> bool:
        """Without a live world, a spare competes with the replicas to found one."""
        replicas = self._replicas()
        if any(each.knows_live_world for each in replicas):
            return True
        if any(each.was_admitted for each in replicas):  # The run may be over.
            return False
        # The worlds of the shards could be founded by different replicas. So such a spare starts
        # only once the replicas seem to lack founders, as after the loss of a host.
        return self._job.procs_per_replica == 1 or all(
            each.is_joining and self._now - each.working_since > _FOUNDING_TIMEOUT
            for each in replicas
        )

    def _check_for_failure(self) -> None:
        """Gives up when no slot is left, or when the rest wait for replicas that will not come."""
        left = [slot for slot in self._slots if not slot.is_exhausted]
        is_stuck = (
            self._limit_was_reached
            and all(each.is_joining for each in self._replicas())
            and all(slot.due <= self._now for slot in left)
            and sum(not slot.restarts.errors for slot in left) <= self._job.spares
        )
        # A world that lives on other hosts may take long to admit a replica.
        awaited = (each.world for replica in self._replicas() for each in replica.members())
        is_stuck &= self._record.are_unformed(awaited if is_stuck else ())
        self._stuck_since = min(self._stuck_since, self._now) if is_stuck else math.inf
        if not left or self._now - self._stuck_since >= _STUCK_TIMEOUT:
            self._fail("too few are left to found its world")

    def _fail(self, reason: str) -> None:
        self._has_failed = True
        for replica in self._replicas():
            self._console.event(f"ending {replica.label}: {reason}")
            replica.kill(Outcome.CANCELLED)

    def _conclude(self) -> int:
        restarts = sum(max(slot.starts - 1, 0) for slot in self._slots)
        summary = f"after {self._now:.0f} s and {restarts} restart{'s' * (restarts != 1)}"
        if self._is_finished:
            if not self._record.is_flushed:
                self._console.event("the store is lost, so other hosts may not hear of the finish")
            if self._has_started:
                self._console.event(f"the run has finished, {summary}")
            return 0
        if self._has_failed:
            self._console.event(f"the run has failed, {summary}")
            return report_first_failure(self._slots, self._console)
        self._console.event(f"stopped by {name_of(self._stop_signal)}, {summary}")
        return 128 + self._stop_signal
