"""Runs the steps of `Replicas` one at a time, for a framework that owns its loop."""

import math
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from torch.utils import data

import multiworld as mw
from multiworld.training._batches import Loop
from multiworld.training._replicas import Replicas
from multiworld.training._startup import leaving_on_error
from multiworld.training._tasks import Tasks, Work

_Result = TypeVar("_Result")


class Driver:
    """Holds the loop of `Replicas`, and advances it when the framework asks for a step.

    The framework decides when the run ends. Once any replica has finished, all have.

    Args:
        replicas: Each replica must have a single process.
        stream: A loader over an `IterableDataset`. `batch` is then the whole batch of the step.
    """

    def __init__(self, replicas: Replicas, stream: "data.DataLoader[Any] | None" = None) -> None:
        self._replicas, self._world = replicas, replicas._world
        self._attempt, self._progress = replicas._attempt, replicas._progress
        self._tasks = Tasks(self._world, replicas._quorum, self._progress)
        self._is_finishing = False
        self.batch: Any = None
        self._loop: Generator[Any, None, None] = self._steps()
        if stream is not None:
            loop = Loop(self._steps, replicas.commit, replicas.busy, lambda: (0, 1))
            self._loop = replicas._batches.iterate(loop, stream, None, 1)  # type: ignore[assignment]

    def prepare(self) -> bool:
        """Regroups and heals if need be. Returns False if the run is over or has been left."""
        if not self._attempt.is_open:
            self.batch = next(self._loop, None)
        return self._attempt.is_open

    def run(self, step: int, attempt: Callable[[], _Result]) -> _Result | None:
        """Repeats `attempt` until that step commits, and returns its last result.

        Returns None if the step has been skipped, or if `prepare` has returned False.
        """
        while self._replicas.step == step and self.prepare() and self._replicas.step == step:
            result = None
            try:
                result = attempt()
            except mw.BrokenWorldError as error:
                if error.world != self._world.name:
                    raise
            if self._replicas.commit():
                return result
        return None

    def weigh(self, weight: float) -> None:
        """Multiplies the gradients of the next backward, which are averaged over the replicas."""
        self._attempt.scale(weight)

    def compare(self, digest: int) -> None:
        """Has the vote check that all replicas took this attempt's batch from the same samples."""
        self._attempt.data = digest + 1

    def share_out(self, name: str, parts: int | None, work: Work) -> list[Any]:
        """Does a task between two steps, or after the last. See `Tasks.share_out`."""
        self._attempt.is_open = False  # `prepare` may have begun one, but nothing has run in it.
        with self._replicas.busy(), leaving_on_error(self._world):
            return self._tasks.share_out(name, parts, work)

    def finish(self) -> None:
        """Ends the run with a sync, so that nobody leaves while the last vote is in doubt."""
        self._attempt.is_open, self._is_finishing = False, True
        self._replicas._quorum.needs_sync = True
        self.prepare()

    def close(self) -> None:
        self._loop.close()

    def _steps(self, _: object = None) -> Generator[int, None, None]:
        def total() -> float:
            return 0 if self._is_finishing or self._progress.has_finished_peer else math.inf

        return self._replicas._steps(total)
