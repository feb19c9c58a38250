"""Works out whom each member of a world is really waiting for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Report = dict[str, Any]


class Wait(NamedTuple):
    operation: str
    seconds: float
    peers: frozenset[int]  # The ranks that it depends on directly.
    is_blocking: bool = True  # If not, the program may be running.


class WaitGraph:
    """The waits of one epoch's members.

    Args:
        reports: By rank, those of the members that answered from this epoch.
        silent: The ranks that did not answer, and may still be alive.
    """

    def __init__(self, reports: Mapping[int, Report], silent: set[int]) -> None:
        self._reports, self._silent = reports, silent
        self._called: dict[str, dict[int, int]] = defaultdict(dict)  # By group and rank.
        self._regrouping: set[int] = set()
        for rank, report in reports.items():
            for group in report["groups"]:
                self._called[group["name"]][rank] = group["collectives"]
                if any(wait["kind"] == "regroup" for wait in group["waits"]):
                    self._regrouping.add(rank)
        chosen = {rank: max(self._waits_of(rank), key=_weight, default=None) for rank in reports}
        self.waits = {rank: wait for rank, wait in chosen.items() if wait}
        # By waiting rank, those at the ends of its chains of waits. A deadlock has none.
        self.causes = self._follow_chains()

    def waiting_for(self, rank: int) -> list[int]:
        wait = self.waits.get(rank)
        return sorted(self.causes.get(rank) or wait.peers) if wait else []

    def _waits_of(self, rank: int) -> Iterator[Wait]:
        report = self._reports[rank]
        for index, group in enumerate(report["groups"]):
            where = f" in {group['name']!r}" if index else ""
            for wait in group["waits"]:
                peers = frozenset({*wait["peers"], *self._absent_from(wait, group)} - {rank})
                is_blocking = wait["kind"] != "background"
                yield Wait(wait["operation"] + where, wait["seconds"], peers, is_blocking)
        for wait in report["outside_waits"]:
            whom = f", for {wait['peer']!r}" if wait["peer"] else ""
            operation = f"{wait['operation']} in {wait['world']!r}{whom}"
            yield Wait(operation, wait["seconds"], frozenset())

    def _absent_from(self, wait: dict[str, Any], group: dict[str, Any]) -> set[int]:
        """The ranks that must join in a collective or a regroup, and are not known to have."""
        if wait["kind"] == "regroup":
            return (self._reports.keys() - self._regrouping) | self._silent
        if not wait["sequence"]:
            return set()
        called = self._called[group["name"]]
        silent = self._silent.intersection(group["ranks"]) if group["ranks"] else self._silent
        return {rank for rank, count in called.items() if count < wait["sequence"]} | silent

    def _follow_chains(self) -> dict[int, set[int]]:
        """Passes each end of a chain back to those who wait, until nobody learns of a new one."""
        edges = {rank: w.peers for rank, w in self.waits.items() if w.is_blocking and w.peers}
        causes = {rank: set(peers.difference(edges)) for rank, peers in edges.items()}
        waiters: dict[int, list[int]] = defaultdict(list)
        for rank, peers in edges.items():
            for peer in peers.intersection(edges):
                waiters[peer].append(rank)
        changed = {rank for rank, found in causes.items() if found}
        while changed:
            peer = changed.pop()
            for rank in waiters[peer]:
                if not causes[peer] <= causes[rank]:
                    causes[rank] |= causes[peer]
                    changed.add(rank)
        return causes


def _weight(wait: Wait) -> tuple[bool, bool, float]:
    """Of a member's several waits, the one that says most about this world is shown."""
    return wait.is_blocking, bool(wait.peers), wait.seconds
