"""Decides whether and when the replica in a slot is replaced. It does no I/O."""

import enum

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
SHORT_LIFE = 10.0  # A replica that ends sooner after its admission has probably not done any work.
LONG_LIFE = 600.0

# The limits that apply without --max-restarts. Kills are what a run is meant to survive, but a
# script that always exhausts the memory is killed too.
_MAX_ERRORS = 3
_MAX_EARLY_KILLS = 10


class Outcome(enum.Enum):
    FINISHED = enum.auto()
    DRAINED = enum.auto()
    KILLED = enum.auto()  # By a signal from outside, or because it was evicted or frozen.
    ERROR = enum.auto()
    RELEASED = enum.auto()  # It was a spare, and its world has ended.
    CANCELLED = enum.auto()  # The launcher had no more use for it.


class Restarts:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._failures = self._early_kills = 0
        self._backoff = 0.0
        self.errors = 0  # Since a replica last had a long life.

    def record(self, outcome: Outcome, uptime: float, is_founder: bool) -> float | None:
        """Returns the pause before the next start, or None if the limit has been reached.

        A founder's long life does not count. A script that always fails at the same late step
        takes its world with it, and would otherwise found a new one for ever.
        """
        if uptime >= SHORT_LIFE:
            self._backoff, self._early_kills = 0.0, 0
        if uptime >= LONG_LIFE and not is_founder:
            self.errors = 0
        self.errors += outcome is Outcome.ERROR
        self._early_kills += outcome is Outcome.KILLED and uptime < SHORT_LIFE
        self._failures += outcome in (Outcome.ERROR, Outcome.KILLED)
        if self._limit is not None:
            if self._failures > self._limit:
                return None
        elif self.errors > _MAX_ERRORS or self._early_kills > _MAX_EARLY_KILLS:
            return None
        pause = self._backoff
        self._backoff = min(max(2 * pause, _FIRST_BACKOFF), _MAX_BACKOFF)
        return pause
