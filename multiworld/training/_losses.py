"""Counts the replicas that each step has cost, so that a bad sample cannot kill them all unseen."""

import logging
from collections.abc import Iterable

import multiworld as mw
from multiworld._checks import large_integer
from multiworld.training._checkpoint_folder import Folder

# A step that has cost this many replicas is named in a warning, and is saved first.
SUSPICIOUS = 2

_log = logging.getLogger("multiworld.training")


class Losses:
    """Charges a step with every member that held the state and is gone, unless it was drained."""

    def __init__(self, world: mw.World, skip_after: int | None, folder: Folder | None) -> None:
        self._world, self._folder = world, folder
        self._limit = skip_after
        if skip_after is not None:
            self._limit = large_integer("skip_after", skip_after, lowest=1)
        self.is_counting = True
        self._counts: dict[int, int] = {}  # By step. A resumed run knows those of later steps too.
        self._step, self._members = 0, set[str]()  # The next step, and the members that attempt it.
        self._warned = self._recorded = -1, 0  # A step and its count.

    @property
    def has_limit(self) -> bool:
        return self._limit is not None

    def count(self, step: int) -> int:
        if lost := self._members.difference(self._world.members):
            self._members -= lost
            self._counts[self._step] = self._counts.get(self._step, 0) + len(lost)
        return self._counts.get(step, 0)

    def is_charged(self, step: int) -> bool:
        """Returns whether the step has cost a replica, without looking for new losses."""
        return step in self._counts

    def is_over_limit(self, step: int) -> bool:
        return self._limit is not None and self.count(step) >= self._limit

    def agree(self, step: int, count: int, members: Iterable[str]) -> None:
        """Adopts the replicas' highest count, which covers all losses but those of `members`."""
        self._step, self._members = step, set(members if self.is_counting else ())
        if count:
            self._counts[step] = max(count, self._counts.get(step, 0))

    def end_step(self, step: int, is_skipped: bool) -> None:
        """A skipped step keeps its record, for a run that resumes from an earlier one."""
        self._step = step + 1
        if self._counts.pop(step, 0) and not is_skipped and self._folder is not None:
            self._folder.forget_losses(step)

    def warn(self, step: int) -> None:
        count = self._counts.get(step, 0)
        if count >= SUSPICIOUS and self._warned != (step, count):
            self._warned = step, count
            _log.warning(
                "step %d of world %r has cost %d replicas, so its batch may be the cause. %s",
                *(step, self._world.name, count),
                "Replicas(skip_after=...) skips such a step"
                if self._limit is None
                else f"It is skipped once it has cost {self._limit}",
            )

    def record(self, step: int, is_attempted: bool) -> None:
        """Stores the count that a resumed run starts with.

        If the run dies in the next attempt, nobody is left to count that. So it is counted now.
        """
        if self._folder is not None and step in self._counts:
            record = step, self._counts[step] + is_attempted
            if record != self._recorded:
                self._recorded = record
                self._folder.write_losses(*record)

    def read_records(self) -> None:
        for step, count in (self._folder.read_losses() if self._folder else {}).items():
            self._counts[step] = max(count, self._counts.get(step, 0))
