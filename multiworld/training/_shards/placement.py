"""Who mirrors whose shards, and which snapshot to go back to. These functions do no I/O.

Every rank calls them with the same arguments, and so gets the same answer.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

# Identifies one snapshot of all ranks, and orders it in time: the epoch, and a count within that.
Serial = tuple[int, int]


class Holding(NamedTuple):
    """What one member has of one snapshot."""

    serial: Serial
    step: int
    size: int  # The number of parts, which is that of the ranks that took it.
    parts: list[int]


class Census(NamedTuple):
    """What all members have of one snapshot."""

    serial: Serial
    step: int
    holders: list[list[int]]  # For each part, the present ranks that have it.

    @property
    def redundancy(self) -> int:
        return min(map(len, self.holders))

    @property
    def lost(self) -> list[int]:
        return [part for part, ranks in enumerate(self.holders) if not ranks]


def place_mirrors(
    hosts: Sequence[Hashable], copies: int, leaving: Collection[int] = ()
) -> list[list[int]]:
    """Returns for each rank the others that mirror its shards. `hosts` has each rank's host.

    A mirror goes to another host if there is one, then to a host that has no copy yet, and then to
    the rank that holds the fewest. Ranks that are `leaving` hold no mirrors, and their own shards
    get one extra mirror.
    """
    size, counts = len(hosts), Counter(hosts)
    first = {host: hosts.index(host) for host in counts}
    ring = sorted(range(size), key=lambda rank: (-counts[hosts[rank]], first[hosts[rank]]))
    # The ring keeps each host's ranks together. The search starts this far from the owner, which is
    # past the owner's host, and so spreads the mirrors evenly.
    distance = max(counts.values()) if len(counts) > 1 else 1
    load = [0] * size
    holders: list[list[int]] = [[] for _ in hosts]
    for copy in range(min(copies + 1, size - 1)):
        for position, owner in enumerate(ring):
            start, chosen = (position + distance) % size, holders[owner]
            if copy == copies and owner not in leaving:
                continue
            used = {hosts[rank] for rank in chosen}
            costs = [
                (hosts[rank] == hosts[owner], hosts[rank] in used, load[rank], order, rank)
                for order, rank in enumerate(ring[start:] + ring[:start])
                if rank != owner and rank not in chosen and rank not in leaving
            ]
            if costs:
                chosen.append(min(costs)[-1])
                load[chosen[-1]] += 1
    return holders


def take_census(holdings: Sequence[Sequence[Holding]]) -> list[Census]:
    """Returns the snapshots of which anything is left, latest first. `holdings` are by rank."""
    found: dict[Serial, Census] = {}
    for rank, own in enumerate(holdings):
        for serial, step, size, parts in own:
            if serial not in found:
                found[serial] = Census(serial, step, [[] for _ in range(size)])
            for part in parts:
                found[serial].holders[part].append(rank)
    return sorted(found.values(), reverse=True)


def select_source(snapshots: Sequence[Census]) -> Census | None:
    """Returns the latest snapshot of which every part survives."""
    return next((each for each in snapshots if each.redundancy), None)


def select_safest(snapshots: Sequence[Census], proven: Collection[int] = ()) -> Census:
    """Returns the snapshot that would survive the most deaths, to keep while a new one is taken.

    It may differ from the result of `select_source`, whose mirrors may have been on their way when
    a rank died. In a tie, it prefers one that needs only the `proven` ranks, which have committed a
    step, since newcomers with the same mistake all fail at once.
    """

    def safety(each: Census) -> tuple[int, bool, Serial]:
        needs_no_newcomer = all(any(rank in proven for rank in ranks) for ranks in each.holders)
        return each.redundancy, needs_no_newcomer, each.serial

    return max(snapshots, key=safety)
