"""Keeps a worker out of a pipeline whose workers have another `stages`.

Callers would otherwise take the output of one worker's last stage for that of another's. The
workers that were listed first win. An entry may outlive its worker, though, and must not keep out a
pipeline that is started again with another length. So a new worker backdates the entries that
conflict with it. A live worker renews a backdated entry at its next visit, in every release, and an
entry that is not renewed is dropped.

This module does no I/O. It sees workers as keys with a number of stages and a time of renewal.
"""

import math
from collections.abc import Collection, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

# Live workers visit the store five times a second, unless their function holds the GIL.
_SHORTEST_TIMEOUT = 2.0
# How long the workers of a pipeline may take to list themselves in a store that has restarted.
_PROBATION = 10.0


class RefusedError(ValueError):
    """This worker may not join the pipeline."""


class _Worker(Protocol):
    @property
    def stages(self) -> int: ...


_W = TypeVar("_W", bound=_Worker)


class _Probe(NamedTuple):
    backdated_to: float
    deadline: float


class Admission(Generic[_W]):
    """One worker's way into the roster. `now` is always a monotonic time."""

    def __init__(self, stages: int, timeout: float) -> None:
        self.admitted = False
        # Whether live workers may be missing from the roster, as after a restart of the store.
        self.in_doubt = False
        self._stages = stages
        self._timeout = max(timeout, _SHORTEST_TIMEOUT)
        self._probes: dict[_W, _Probe] = {}
        self._probation_end = -math.inf

    def obstacles(self, workers: Mapping[_W, float], now: float) -> list[_W]:
        """The workers that may be alive and conflict with this one. Raises if one is alive."""
        if any(worker.stages == self._stages for worker in workers):
            return []
        obstacles = []
        for worker, renewed in workers.items():
            probe = self._probes.get(worker)
            if probe is not None and renewed > probe.backdated_to:
                raise self._refusal(worker)
            if probe is None or now < probe.deadline:
                obstacles.append(worker)
        return obstacles

    def probed(self, backdated: Mapping[_W, float], now: float) -> None:
        """Notes the times of renewal that the store has accepted for these workers."""
        self.in_doubt = True
        for worker, renewed in backdated.items():
            self._probes.setdefault(worker, _Probe(renewed, now + self._timeout))

    def has_probed(self, worker: _W) -> bool:
        return worker in self._probes

    def admit(self, others: Collection[_W], now: float) -> None:
        self.admitted = True
        if self.in_doubt and all(worker.stages == self._stages for worker in others):
            self._probation_end = now + _PROBATION

    def review(self, workers: Collection[_W], is_listed: bool, now: float) -> None:
        """A worker that was admitted in doubt gives way if the missing workers soon come back."""
        if not is_listed:  # Then it is itself a missing worker, and the others came later.
            self._probation_end = -math.inf
        if now < self._probation_end:
            for worker in workers:
                if worker.stages != self._stages:
                    raise self._refusal(worker)

    def _refusal(self, other: _W) -> RefusedError:
        return RefusedError(
            f"it has stages={self._stages}, and the workers that were there first have"
            f" stages={other.stages}. Give every worker the same value, or use another name"
        )
