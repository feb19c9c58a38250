"""What replicas tell each other after a regroup, and what follows from it. No I/O."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# Replicas that have committed this many steps are trusted alike, however long each has run.
FULL_SENIORITY = 100

# Replicas changed a weight alike if their positions, from 1 to 127, are this close. Hardware that
# rounds differently gives them positions that are near each other, but not equal.
_DRIFT_MARGIN = 31


class Standing(enum.IntEnum):
    BEHIND = 0  # Its state is older than one that it has heard of, or half overwritten.
    NEW = 1  # It has the state that its process started with.
    CURRENT = 2


class Objection(enum.IntEnum):
    """Why a replica that waits in `commit()` will not commit, and what it reports as `value`."""

    NONE = 0  # A digest of its batch size and its reductions.
    BATCH_SIZE = 1  # Its batch size.
    REDUCTIONS = 2  # A digest of which gradients it averaged, in which order.
    DRIFT = 3  # Where the change of a sampled weight lies between the replicas' extremes.
    GRADIENTS = 4  # The same for a gradient that some replica has not averaged.
    BYPASSED = 5  # Nothing. It ran a backward that DDP did not average, and then caused a mismatch.


class Report(NamedTuple):
    """One replica's answer to a roll call."""

    standing: int
    step: int  # How many steps it has committed.
    ready: int  # Whether it has finished an attempt at the next, and waits in `commit()`.
    fingerprint: int  # Of the shape of its state.
    seniority: int = 0  # How many of those steps it took itself, up to `FULL_SENIORITY`.
    reductions: int = 0  # How many averages `ddp()` and `hsdp()` began in its last attempt.
    unaveraged: int = 0  # Whether that attempt ended with gradients that they had not averaged.
    objection: int = Objection.NONE
    value: int = 0


def commits(own: Report, roll: Sequence[Report]) -> bool:
    """Whether a replica that is ready applies its gradient.

    A replica commits on a vote only if all were ready and agreed. So committing when all survivors
    are ready and agree is consistent with one that committed, acted on it and died.
    """
    current = [each for each in roll if each.standing == Standing.CURRENT]
    if any(each.step > own.step for each in current):
        return True
    return all(
        each.ready and not each.objection and (each.step, each.value) == (own.step, own.value)
        for each in current
    )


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


def _most_senior(reports: Sequence[Report]) -> list[Report]:
    seniority = max(each.seniority for each in reports)
    return [each for each in reports if each.seniority == seniority]


def prevailing(reports: Sequence[Report], margin: int = 0) -> tuple[int, bool]:
    """The commonest value among the most senior replicas, and whether most of them have it.

    Seniority counts first, so that no number of newcomers can outvote a run. Values that differ by
    at most `margin` count as equal, and in a tie the first wins.
    """
    values = [each.value for each in _most_senior(reports)]
    counts = {value: sum(abs(other - value) <= margin for other in values) for value in values}
    value = max(counts, key=counts.__getitem__)
    return value, 2 * counts[value] > len(values)


class Verdict(NamedTuple):
    """A replica is at fault."""

    must_leave: bool  # Otherwise all are at fault, and they keep their world.
    expected: int = 0  # The value of those that are not.


def judge(own: Report, roll: Sequence[Report]) -> Verdict | None:
    """Whether a replica that objected to a step is the cause.

    If some replicas missed the vote, none is: the next attempt will find the same difference.
    """
    current = [each for each in roll if each.standing == Standing.CURRENT]
    if own.objection == Objection.BYPASSED:
        # It is at fault if half of the replicas that are as senior averaged what it did not.
        peers = [each for each in current if each.seniority >= own.seniority]
        averaged = sum(
            each.reductions > (own.reductions if each.unaveraged else 0) for each in peers
        )
        return Verdict(True) if 2 * averaged >= len(peers) else None
    if not own.objection or any(each.objection != own.objection for each in current):
        return None
    if own.objection == Objection.GRADIENTS and not all(
        each.unaveraged for each in _most_senior(current)
    ):
        # Some senior replica averaged everything, so those that did not are at fault.
        return Verdict(True) if own.unaveraged else None
    if own.objection in (Objection.DRIFT, Objection.GRADIENTS):
        if not own.value:  # It has no number to compare, as after healing.
            return None
        current = [each for each in current if each.value]
    margin = _DRIFT_MARGIN if own.objection == Objection.DRIFT else 0
    expected, is_majority = prevailing(current, margin)
    if own.objection == Objection.GRADIENTS and not is_majority:
        return Verdict(False)
    return None if abs(own.value - expected) <= margin else Verdict(True, expected)


def suspects(roll: Sequence[Report]) -> list[int]:
    """The replicas that leave first if every epoch fails: the newest, or else the odd ones out."""
    seniorities = [each.seniority for each in roll]
    if (least := min(seniorities)) != max(seniorities):
        return [rank for rank, each in enumerate(seniorities) if each == least]
    expected, _ = prevailing([each for each in roll if each.standing == Standing.CURRENT] or roll)
    return [rank for rank, each in enumerate(roll) if each.value != expected]
