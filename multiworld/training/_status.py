"""The status that replicas exchange after a regroup, and the decisions that follow from it.

Every replica sees the same list of statuses, so these pure functions give all the same result.
"""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# Seniority stops growing here, so that long-running replicas have an equal vote.
MAX_SENIORITY = 100

NO_STEP, UNKNOWN_STEP = -1, -2

# Drift positions (1 to 127) that are this close count as equal. Hardware that rounds differently
# yields positions that are near each other but not identical.
_DRIFT_MARGIN = 31


class SyncState(enum.IntEnum):
    """How a replica's training state relates to that of the run."""

    STALE = 0  # Known to be at the wrong step, and perhaps partly overwritten by a transfer.
    NEW = 1  # Still the state that the process started with.
    CURRENT = 2


class Divergence(enum.IntEnum):
    """How the replicas differed in a step. Each comment says what `Status.value` then holds."""

    NONE = 0  # A digest of the batch size and the reductions.
    BATCH_SIZE = 1  # The batch size.
    REDUCTIONS = 2  # A digest of which gradients were averaged, in which order.
    DRIFT = 3  # The position of a sampled weight's change between the replicas' extremes.
    GRADIENTS = 4  # The position of a gradient that some replica has not averaged.
    BYPASSED = 5  # Unused. This replica ran a backward outside DDP, and then caused a mismatch.
    DATA = 6  # A digest of the global batch.


class Draining(enum.IntEnum):
    """Whether a replica has received the signal to leave."""

    NO = 0
    YES = 1
    RECENTLY = 2  # So recently that the others' signals may still be on their way.


class Status(NamedTuple):
    """What one replica reports in a status exchange. The order of the fields is the wire format."""

    sync_state: int
    step: int  # The number of committed or skipped steps.
    ready: int  # Whether it has finished an attempt at the next step and waits in `commit()`.
    fingerprint: int  # A digest of the schema and the configuration of its state.
    seniority: int = 0  # How many steps it has committed itself, up to `MAX_SENIORITY`.
    reductions: int = 0  # How many averages `ddp()` and `hsdp()` started in its last attempt.
    unaveraged: int = 0  # Whether that attempt ended with gradients that they had not averaged.
    divergence: int = Divergence.NONE
    value: int = 0  # See `Divergence`.
    not_finite: int = 0  # Whether it is ready, but with gradients that hold a NaN or an infinity.
    skipped: int = 0  # Whether its previous step was skipped.
    rejects: int = 0  # Whether it wants the next step to be skipped.
    losses: int = 0  # How many replicas the next step has cost.
    finished: int = 0  # Whether its loop has no next step.
    draining: int = Draining.NO
    saved: int = NO_STEP  # The last step whose save it knows to have ended.
    stored: int = NO_STEP  # The latest checkpoint that it can see.
    task: int = 0  # Identifies the work between two steps that it is at, if any. See `_tasks.py`.
    task_results: int = 0  # How many parts of that task it has computed.
    task_is_done: int = 0  # Whether it has the results of all parts.
    rounds: int = NO_STEP  # How many rounds it has applied, if its steps are local.
    terms: int = 0  # A digest of what must be equal for the round that it is trying to end.
    digest: int = 0  # Of its model, if it has just applied the last round of a loop.


class Fault(NamedTuple):
    """The finding that a replica caused a divergence."""

    must_leave: bool  # False if all replicas are at fault. They then keep their world.
    expected: int = 0  # The `Status.value` of the correct replicas.


def _current(statuses: Sequence[Status]) -> list[Status]:
    return [each for each in statuses if each.sync_state == SyncState.CURRENT]


def _most_senior(statuses: Sequence[Status]) -> list[Status]:
    seniority = max(each.seniority for each in statuses)
    return [each for each in statuses if each.seniority == seniority]


def majority_value(statuses: Sequence[Status], margin: int = 0) -> tuple[int, bool]:
    """Returns the most common value among the most senior replicas, and whether most have it.

    Only the most senior count, so that no number of newcomers can outvote a run. Values that differ
    by at most `margin` count as equal. In a tie, the lowest rank wins.
    """
    values = [each.value for each in _most_senior(statuses)]
    counts = {value: sum(abs(other - value) <= margin for other in values) for value in values}
    value = max(counts, key=counts.__getitem__)
    return value, 2 * counts[value] > len(values)


def should_commit(own: Status, statuses: Sequence[Status]) -> bool:
    """Decides whether a ready replica applies its gradients, when the vote did not decide.

    A vote commits only if all replicas are ready and agree. So if all survivors are ready and
    agree, a dead replica may have committed, and committing is the only consistent choice.

    Gradients that are not finite are the exception. The dead replica may have been about to reject
    them, so the step is repeated and the survivors judge it themselves.
    """
    current = _current(statuses)
    return any(each.step > own.step and not each.skipped for each in current) or all(
        each.ready
        and not (each.divergence or each.not_finite)
        and (each.step, each.value) == (own.step, own.value)
        for each in current
    )


def are_aligned(statuses: Sequence[Status]) -> bool:
    """Returns whether the replicas with local steps, if any, agree as far as they can tell."""
    local = [each for each in _current(statuses) if each.rounds != NO_STEP]
    return (
        len({(each.step, each.rounds) for each in local}) <= 1
        and len({each.terms for each in local} - {0}) <= 1
        and len({each.digest for each in local} - {0}) <= 1
    )


def select_skipped_step(statuses: Sequence[Status]) -> int | None:
    """Returns the step that the current replicas must skip if they are at it. None may be ready."""
    if not (current := _current(statuses)):
        return None
    step = max(each.step for each in current)
    latest = [each for each in current if each.step == step]
    if any(each.skipped for each in latest) and any(each.step == step - 1 for each in current):
        return step - 1  # Some have missed the decision, and can catch up without being healed.
    return step if any(each.rejects for each in latest) else None


def select_donors(statuses: Sequence[Status]) -> list[int]:
    """Returns the ranks whose state the others must copy, or none if the state is lost.

    Replicas that have trained take priority over new ones, even over one with a later checkpoint.
    If all are new, the only donor is the first at the latest step with the most common fingerprint.
    """
    best = max((each.sync_state, each.step) for each in statuses)
    ranks = [rank for rank, each in enumerate(statuses) if (each.sync_state, each.step) == best]
    if best[0] != SyncState.NEW:
        return ranks if best[0] == SyncState.CURRENT else []
    fingerprints = Counter(each.fingerprint for each in statuses)
    return [max(ranks, key=lambda rank: fingerprints[statuses[rank].fingerprint])]


def find_fault(own: Status, statuses: Sequence[Status]) -> Fault | None:
    """Decides whether this replica caused the divergence that it reports.

    If some replicas missed the vote, nobody is blamed: the next attempt will diverge again.
    """
    current = _current(statuses)
    if own.divergence == Divergence.BYPASSED:
        # This replica is at fault if half of those that are at least as senior averaged more.
        peers = [each for each in current if each.seniority >= own.seniority]
        averaged = sum(
            each.reductions > (own.reductions if each.unaveraged else 0) for each in peers
        )
        return Fault(must_leave=True) if 2 * averaged >= len(peers) else None
    if not own.divergence or any(each.divergence != own.divergence for each in current):
        return None
    if own.divergence == Divergence.GRADIENTS and not all(
        each.unaveraged for each in _most_senior(current)
    ):
        # Some senior replica averaged every gradient, so those that did not are at fault.
        return Fault(must_leave=True) if own.unaveraged else None
    if own.divergence in (Divergence.DRIFT, Divergence.GRADIENTS):
        if not own.value:  # This replica has no position to compare, for example after healing.
            return None
        current = [each for each in current if each.value]
    margin = _DRIFT_MARGIN if own.divergence == Divergence.DRIFT else 0
    expected, is_majority = majority_value(current, margin)
    if own.divergence == Divergence.GRADIENTS and not is_majority:
        return Fault(must_leave=False)
    is_first_step = not any(each.seniority for each in current)
    if own.divergence == Divergence.DATA and is_first_step and not is_majority:
        # If each replica has split the data for itself, a survivor would train on a part of it.
        return Fault(must_leave=False)
    return None if abs(own.value - expected) <= margin else Fault(True, expected)


def select_suspects(statuses: Sequence[Status]) -> list[int]:
    """Returns the ranks that leave first if every epoch fails: the newest, or else the minority."""
    seniorities = [each.seniority for each in statuses]
    if (least := min(seniorities)) != max(seniorities):
        return [rank for rank, each in enumerate(seniorities) if each == least]
    expected, _ = majority_value(_current(statuses) or statuses)
    return [rank for rank, each in enumerate(statuses) if each.value != expected]
