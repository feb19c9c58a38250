"""What replicas tell each other after a regroup, and what follows from it. No I/O."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Standing(enum.IntEnum):
    BEHIND = 0  # Its state is older than one that it has heard of, or half overwritten.
    NEW = 1  # It has the state that its process started with.
    CURRENT = 2


class Report(NamedTuple):
    """One replica's answer to a roll call."""

    standing: int
    step: int  # How many steps it has committed.
    ready: int  # Whether it holds the whole gradient of the next, and waits in `commit()`.
    fingerprint: int  # Of the shape of its state.


def commits(own: Report, roll: Sequence[Report]) -> bool:
    """Whether a replica that is ready applies its gradient.

    A replica commits on a vote only if all were ready. So committing when all survivors are ready
    also agrees with one that committed, acted on it and died.
    """
    current = [each for each in roll if each.standing == Standing.CURRENT]
    if any(each.step > own.step for each in current):
        return True
    return all(each.ready and each.step == own.step for each in current)


def donors(roll: Sequence[Report]) -> list[int]:
    """The replicas whose state all are to have. There are none if it is lost.

    Those that have trained go before any that has just started, even from a later checkpoint. Among
    the new, one is chosen: of those at the latest step, the first with the commonest fingerprint.
    """
    best = max((each.standing, each.step) for each in roll)
    leaders = [rank for rank, each in enumerate(roll) if (each.standing, each.step) == best]
    if best[0] != Standing.NEW:
        return leaders if best[0] == Standing.CURRENT else []
    shapes = Counter(each.fingerprint for each in roll)
    return [max(leaders, key=lambda rank: shapes[roll[rank].fingerprint])]
