"""Drops a member that keeps the others waiting, or warns of it.

The clock runs on the core's control thread, so it needs neither the program nor the GIL. See
`csrc/membership/stall_detector.h`.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import multiworld as mw
from multiworld._checks import Seconds, seconds

# A member warns once it has waited this many seconds for another, and whenever that has doubled.
WARNING_DELAY = 10.0
# With the groups of a mesh: the part of the timeout that finding the culprit may take.
_PATIENCE = 0.25


class Watchdog:
    """Counts only inside `running()`, and there only outside `paused()`."""

    def __init__(self, world: mw.World, timeout: Seconds | None) -> None:
        self.timeout = math.inf if timeout is None else seconds("step_timeout", timeout)
        self._core = world._core
        self._loops = self._pauses = 0
        self._parts: Sequence[mw.World] = ()
        self.patience: float | None = None  # See `watch_parts`.
        self._core.watch_stalls(self.timeout, WARNING_DELAY)

    def watch_parts(self, parts: Sequence[mw.World]) -> None:
        """Also watches the groups of a mesh, whose collectives the world itself does not see.

        A member that is blocked in one group looks late in another, so a group's timeout cannot
        name the culprit. It only breaks the world, and does so before the world's own timeout would
        drop anyone. The culprit is then the member that does not regroup within `patience`.
        """
        self._parts = parts if self.timeout < math.inf else ()
        self.patience = self.timeout * _PATIENCE if self._parts else None
        self._core.watch_stalls(self.timeout + (self.patience or 0), WARNING_DELAY)
        for each in self._parts:
            each._core.watch_stalls(self.timeout, math.inf)
        self._add(0, 0)

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self._changed(loops=1)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._changed(pauses=1)

    def excluded(self) -> set[str]:
        """Returns the ids of the members that the next regroup will drop without waiting."""
        return {f"{member:016x}" for member in self._core.excluded()}

    def exclude(self, member: str) -> None:
        self._core.exclude(int(member, 16))

    @contextlib.contextmanager
    def _changed(self, loops: int = 0, pauses: int = 0) -> Iterator[None]:
        self._add(loops, pauses)
        try:
            yield
        finally:
            self._add(-loops, -pauses)

    def _add(self, loops: int, pauses: int) -> None:
        self._loops += loops
        self._pauses += pauses
        for core in self._core, *(each._core for each in self._parts):
            core.set_paused(not self._loops or bool(self._pauses))
