"""Keeps a worker out of a pipeline whose workers have another `stages`. It does no I/O.

Callers would otherwise mistake the output of a shorter pipeline for that of a longer one. The
workers that registered first win, but the entry of a dead one must not block a restart with another
length. So a new worker *probes* each conflicting entry by backdating it. In every release, a live
worker renews such an entry at its next poll. An entry that is not renewed in time is dropped.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from multiworld.serving._record import Entries, Member

# Live workers poll the store five times a second, unless their function holds the GIL.
_MIN_PROBE_TIMEOUT = 2.0
# How long a pipeline's workers may take to register again with a store that has restarted.
_PROBATION = 10.0


class RefusedError(ValueError):
    """This worker may not join the pipeline."""


class _Probe(NamedTuple):
    backdated_to: float
    deadline: float


class Admission:
    """Decides whether this worker may register. Every `now` is a monotonic time."""

    def __init__(self, stages: int, probe_timeout: float) -> None:
        # Whether live workers may be missing from the record, as after a restart of the store.
        self.record_in_doubt = False
        self.probes: dict[Member, _Probe] = {}
        self._stages = stages
        self._probe_timeout = max(probe_timeout, _MIN_PROBE_TIMEOUT)
        self._probation_end = -math.inf

    def conflicts(self, workers: Entries, now: float) -> list[Member]:
        """Returns the conflicting workers that may be alive. Raises if one has answered a probe."""
        if any(worker.stages == self._stages for worker in workers):
            return []
        conflicts = []
        for worker, renewed in workers.items():
            probe = self.probes.get(worker)
            if probe is not None and renewed > probe.backdated_to:
                raise self._refusal(worker)
            if probe is None or now < probe.deadline:
                conflicts.append(worker)
        return conflicts

    def on_probed(self, backdated: Entries, now: float) -> None:
        self.record_in_doubt = True
        for worker, renewed in backdated.items():
            self.probes.setdefault(worker, _Probe(renewed, now + self._probe_timeout))

    def on_registered(self, workers: Collection[Member], now: float) -> None:
        if self.record_in_doubt and all(worker.stages == self._stages for worker in workers):
            self._probation_end = now + _PROBATION

    def recheck(self, workers: Collection[Member], is_listed: bool, now: float) -> None:
        """Raises if this worker registered in doubt, and conflicting workers have soon returned."""
        if not is_listed:  # This worker's own entry was lost, so the listed ones came after it.
            self._probation_end = -math.inf
        if now < self._probation_end:
            for worker in workers:
                if worker.stages != self._stages:
                    raise self._refusal(worker)

    def _refusal(self, other: Member) -> RefusedError:
        return RefusedError(
            f"it has stages={self._stages}, and the workers that were there first have"
            f" stages={other.stages}. Give every worker the same value, or use another name"
        )
