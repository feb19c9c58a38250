"""The loop over steps that `Replicas` and `Shards` share."""

import abc
import contextlib
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, Protocol, TypeVar

import multiworld as mw
from multiworld._checks import large_integer
from multiworld._reporter import Reporter
from multiworld.training._attempt import Attempt
from multiworld.training._quorum import Quorum
from multiworld.training._stats import Stats
from multiworld.training._upkeep import Upkeep

_log = logging.getLogger("multiworld.training")


class LoopProgress(Protocol):
    """How far a run has come."""

    step: int
    total: Callable[[], float]
    stats: Stats

    @property
    def is_finished(self) -> bool: ...


_Progress = TypeVar("_Progress", bound=LoopProgress)


class StepLoop(abc.ABC, Generic[_Progress]):
    """Alternates between attempts at steps and the syncs that failures and newcomers call for."""

    def __init__(
        self, world: mw.World, quorum: Quorum, upkeep: Upkeep, attempt: Attempt, progress: _Progress
    ) -> None:
        self._world, self._quorum, self._upkeep = world, quorum, upkeep
        self._attempt, self._progress = attempt, progress
        self._watchdog, self._drain, self._stats = quorum.watchdog, upkeep.drain, progress.stats
        self._reporter = Reporter(world, self._stats.as_dict)
        self._began = 0.0  # When the last attempt began.

    @property
    def step(self) -> int:
        """The number of steps that have been committed or skipped."""
        return self._progress.step

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Yields step numbers until `total` steps are over, or without end if it is None.

        Between steps, this regroups and restores the state where it is missing. A step that a
        failure has undone is repeated. The loop ends early if this process is drained. It may be
        called again with a larger total.

        Raises:
            ValueError: This process's state does not match the others'. It has left the world.
            RegroupError: A regroup failed, or the state is lost.
            EvictedError: The others went on while this process was frozen, cut off or hung.
        """
        count = math.inf if total is None else large_integer("total", total)
        return self._steps(lambda: count)

    def share(self, batch_size: int) -> slice:
        """Returns this process's share of a global batch, which may be empty if that is small.

        If the loss is the mean over the share, the gradient is that of the mean over the batch. For
        a mean over tokens, sum the loss over the share's tokens, and divide it by the number of
        tokens in the global batch. Then multiply it by `batch_size` divided by the number of
        samples in the share. For an evaluation inside a step, make this call under
        `torch.no_grad()`.
        """
        return self._attempt.share(large_integer("batch_size", batch_size), *self._data_position())

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks long work of this process, which `step_timeout` does not count.

        If a replica has several processes, all must stay inside the block until the work is done.
        """
        with self._watchdog.paused(), self._stats.not_working(), self._reporter.busy():
            yield

    def stats(self) -> dict[str, Any]:
        """Returns what this process has seen since it started. This call does not communicate.

        - `steps` and `skips` count the steps committed and skipped, and `drops` the attempts
          dropped.
        - `heals` counts the transfers of state to any replica, except those before the run's first
          step.
        - `seconds_lost` is the time spent in dropped attempts and in changes of members.
        - `slowest` is the label of the member that works longest on a step, by its median over nine
          steps. It is None before the first commit.
        - `drained` says whether this process has left on a signal.
        """
        return self._stats.as_dict() | {"drained": self._drain.has_left}

    @abc.abstractmethod
    def _start_loop(self) -> None:
        """Runs at the start of every loop over the steps."""

    @abc.abstractmethod
    def _sync(self) -> bool:
        """Brings the members to one state. Returns False if the loop must end instead."""

    @abc.abstractmethod
    def _attempt_step(self) -> Generator[int, None, None]:
        """Yields the step once, for the program to attempt it."""

    @abc.abstractmethod
    def _data_position(self) -> tuple[int, int]:
        """Returns this process's rank among those that take different samples, and their number."""

    def _steps(self, total: Callable[[], float]) -> Generator[int, None, None]:
        if self._attempt.is_open:
            raise RuntimeError("another loop over the steps has not committed its step")
        if self._drain.has_left:
            return
        self._drain.listen()
        try:
            self._start_loop()
            self._progress.total = total
            self._stats.begin_work()
            with self._watchdog.running():
                while self._prepare_step():
                    self._began = time.monotonic()
                    yield from self._attempt_step()
            self._upkeep.end_loop()
        finally:
            self._drain.stop_listening()

    def _prepare_step(self) -> bool:
        """Syncs the members if they need it, and returns whether another step follows."""
        progress = self._progress
        with self._stats.not_working():
            while not self._drain.has_left:
                self._reporter.set_step(self.step)
                if self._must_sync():
                    if not self._sync():
                        return False
                elif progress.is_finished:
                    return False
                else:
                    self._before_step()
                    return True
        return False

    def _must_sync(self) -> bool:
        if not self._progress.is_finished:
            self._quorum.check_membership()
        return self._quorum.needs_sync

    def _before_step(self) -> None:
        self._upkeep.before_step(self.step)

    def _count_drop(self) -> None:
        _log.info("dropped an attempt at step %d", self.step)
        self._stats.drops += 1
        self._stats.seconds_lost += time.monotonic() - self._began
