"""Says at which steps the replicas average which fragments of the model."""

from typing import NamedTuple

from multiworld._checks import large_integer


class Round(NamedTuple):
    """One average over the replicas. Both times are numbers of finished steps."""

    start: int  # When the replicas measure how far the parameters have moved.
    end: int  # When they apply the average.
    fragments: tuple[int, ...]
    is_last: bool = False  # Whether it ends a loop, and so must leave all replicas equal.


class Schedule:
    """Fragment p starts a round at step `every + p * every // fragments`, and so on.

    A fragment's rounds start `every` steps apart, and each ends `delay` steps after its start.
    """

    def __init__(self, every: int, fragments: int, delay: int) -> None:
        self.every = large_integer("every", every, lowest=1)
        self.fragments = large_integer("fragments", fragments, lowest=1)
        self.delay = large_integer("delay", delay)
        if self.fragments > self.every:
            raise ValueError(
                f"fragments must be at most every, {every}, since each needs a step of its own, but"
                f" is {fragments}"
            )
        if self.delay >= self.every:
            raise ValueError(
                f"delay must be less than every, {every}, so that a fragment's round ends before"
                f" its next one starts, but is {delay}"
            )

    def under_way(self, step: int) -> list[Round]:
        """Returns the rounds that have started by this step and end later, oldest first."""
        return [each for each in self._latest(step) if each.end > step]

    def ending_at(self, step: int) -> Round | None:
        return next((each for each in self._latest(step) if each.end == step), None)

    def _latest(self, step: int) -> list[Round]:
        """Returns the round that each fragment has started last."""
        rounds = []
        for fragment in range(self.fragments):
            start = step - (step - fragment * self.every // self.fragments) % self.every
            if start >= self.every:
                rounds.append(Round(start, start + self.delay, (fragment,)))
        return sorted(rounds)

    def __repr__(self) -> str:
        return f"every={self.every}, fragments={self.fragments}, delay={self.delay}"
