"""The processes of one replica, which start together and end together."""

import math
import signal
from collections.abc import Iterator, Mapping

import torch.distributed as dist

from multiworld._launcher.arguments import Job
from multiworld._launcher.descendants import Guard
from multiworld._launcher.environment import environment_of, label_of, serve_on_loopback
from multiworld._launcher.output import Console
from multiworld._launcher.process import Member, Process, describe_status, name_of
from multiworld._launcher.restarts import LONG_LIFE, SHORT_LIFE, Outcome

# How long a process that is expected to exit may take, such as one whose partner has failed.
EXIT_TIMEOUT = 2.0
_DUMP_TIMEOUT = 5.0  # A process may ignore SIGABRT, or block while it prints its stacks.

# A death by one of these is the program's own error. Any other signal comes from outside.
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL


class Replica:
    """All times are those of the supervisor's clock."""

    def __init__(self, job: Job, slot: int, start: int, console: Console, now: float) -> None:
        self.label = label_of(job, slot, start)
        self.processes: list[Process] = []
        self.is_extra = False  # Whether it was started beyond `--replicas`.
        self.signals: set[int] = set()  # Those that have been passed on to it.
        self.working_since = now  # Its start, and later its admission.
        self._job, self._slot, self._start, self._console = job, slot, start, console
        self._store: dist.TCPStore | None = None
        self._verdict: Outcome | None = None  # Set if the launcher has chosen to end it.
        self._abort_at = self._kill_at = math.inf
        self._abort_reason = ""
        self._stopped_since: dict[Process, float] = {}

    def start(self, store: str, guard: Guard) -> None:
        try:
            # A new store each time, so that no key of an earlier start is read.
            self._store = serve_on_loopback()
            for rank in range(self._job.procs_per_replica):
                place = self._slot, self._start, rank
                variables = environment_of(self._job, store, *place, self._store.port)
                label = variables["MULTIWORLD_LABEL"]
                process = Process(label, self._job.program, variables, self._console, guard)
                self.processes.append(process)
                self._console.event(f"{label} started (pid {process.pid})")
        except (OSError, dist.DistError) as error:
            self._console.event(f"cannot start {self.label}: {error}")
            self.kill(Outcome.ERROR)

    def members(self) -> Iterator[Member]:
        for process in self.processes:
            yield from process.members.values()

    @property
    def is_running(self) -> bool:
        return any(process.status is None for process in self.processes)

    @property
    def was_admitted(self) -> bool:
        return any(member.generation for member in self.members())

    @property
    def is_spare(self) -> bool:
        return not self.was_admitted and any(member.is_spare for member in self.members())

    @property
    def is_joining(self) -> bool:
        return any(self.members()) and not (self.was_admitted or self.is_spare)

    @property
    def knows_live_world(self) -> bool:
        return self._verdict is None and any(
            (member.generation or member.is_spare) and not member.has_left
            for member in self.members()
        )

    def has_worked(self, now: float) -> bool:
        """Whether it shows that the script can run: it has lasted, or has joined a live world."""
        if any(member.generation and not member.is_founder for member in self.members()):
            return True
        return now - self.working_since >= (SHORT_LIFE if self.was_admitted else LONG_LIFE)

    def is_finishing(self, worlds: Mapping[str, str]) -> bool:
        """Whether it has worked on the run that ended in these worlds, given with their generation.

        If not, it could only begin the run again.
        """
        if not self.was_admitted:
            return not (worlds or self.is_extra or self.is_spare)
        return any(
            member.has_left or worlds.get(member.world, member.generation) == member.generation
            for member in self.members()
            if member.generation
        )

    def send_signal(self, number: int) -> None:
        self.signals.add(number)
        for process in self.processes:
            process.send_signal(number)

    def abort_by(self, deadline: float, reason: str) -> None:
        """Dumps the stacks of the processes that still run at `deadline`, and ends them."""
        if deadline < self._abort_at:
            self._abort_at, self._abort_reason = deadline, reason

    def give_up(self, now: float, reason: str) -> None:
        """Ends a replica that has been evicted or is frozen."""
        self._verdict = self._verdict or Outcome.KILLED
        self.abort_by(now, reason)

    def kill(self, verdict: Outcome) -> None:
        self._verdict = self._verdict or verdict
        for process in self.processes:
            process.kill()

    def on_exit(self, process: Process, now: float) -> None:
        assert process.status is not None
        if process.was_ended:
            self._console.event(f"{process.label} has been ended")
        elif not _ended_well(process):
            self._console.event(f"{process.label} {describe_status(process.status)}")
            self.abort_by(now + EXIT_TIMEOUT, f"{process.label} has failed")
        elif process.drained_by is not None:
            cause = f" after {name_of(process.drained_by)}" if process.drained_by else ""
            self._console.event(f"{process.label} drained{cause}")
            self.abort_by(now + self._job.grace_period, f"{process.label} has drained")
        else:
            self._console.event(f"{process.label} {describe_status(0)}")

    def enforce_deadlines(self, now: float, stop_timeout: float) -> None:
        self._stopped_since = {
            each: self._stopped_since.get(each, now) for each in self.processes if each.is_stopped
        }
        for process, since in self._stopped_since.items():
            if now - since >= stop_timeout:
                self.give_up(now, f"{process.label} has been stopped for {stop_timeout:g} s")
        if now >= self._kill_at:
            for process in self.processes:
                process.kill()
        elif now >= self._abort_at and self._kill_at == math.inf:
            self._kill_at = now + _DUMP_TIMEOUT
            for process in self.processes:
                if process.status is None and not process.was_ended:
                    self._console.event(
                        f"dumping the stacks of {process.label} and ending it, because"
                        f" {self._abort_reason}"
                    )
                    if process.is_stopped:  # Then any error of its partners is only a consequence.
                        self._verdict = self._verdict or Outcome.KILLED
                    process.abort()

    def close(self) -> Outcome:
        """Call it once no process runs."""
        self._store = None
        for process in self.processes:
            process.notices.close()
        if self._verdict is not None:
            return self._verdict
        if all(map(_ended_well, self.processes)):
            if any(process.drained_by is not None for process in self.processes):
                return Outcome.DRAINED
            # A script may catch a JoinError, and exit without having done any work.
            if self.is_joining:
                self._console.event(f"{self.label} has failed, because it never joined its world")
            elif not self.is_spare:
                return Outcome.FINISHED
        elif any(map(_was_killed, self.culprits())):
            return Outcome.KILLED
        return Outcome.RELEASED if self.is_spare else Outcome.ERROR

    def culprits(self) -> list[Process]:
        """The processes that failed by themselves, or else those that the launcher ended."""
        failed = [process for process in self.processes if not _ended_well(process)]
        return [process for process in failed if not process.was_ended] or failed


def _ended_well(process: Process) -> bool:
    number = process.drained_by
    return process.status == 0 or (number is not None and process.status in (128 + number, -number))


def _was_killed(process: Process) -> bool:
    number = -(process.status or 0)
    return process.was_ended or (number > 0 and number not in _CRASHES)
