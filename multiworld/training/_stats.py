"""Counts what happens to a run, and measures how long this process's own work takes."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

# A process's pace is the median of this many steps, so that one slow step does not decide it.
_WINDOW = 9


class Stats:
    def __init__(self) -> None:
        self.steps = self.drops = self.skips = self.heals = 0
        self.seconds_lost = 0.0
        self.slowest: str | None = None
        self._durations: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._since = time.perf_counter()  # When this step's work began, moved on by idle time.

    def as_dict(self) -> dict[str, Any]:
        names = "steps", "drops", "skips", "heals", "seconds_lost", "slowest"
        return {name: getattr(self, name) for name in names}

    def begin_work(self) -> None:
        self._since = time.perf_counter()

    def end_work(self, waited: float) -> float:
        """Returns the usual seconds of work per step. `waited` were spent waiting for peers."""
        self._durations.append(max(time.perf_counter() - self._since - waited, 0))
        return statistics.median(self._durations)

    @contextlib.contextmanager
    def not_working(self) -> Iterator[None]:
        worked = time.perf_counter() - self._since
        try:
            yield
        finally:
            self._since = time.perf_counter() - worked
