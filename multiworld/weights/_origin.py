"""A publisher's node: it keeps one rank's snapshots, and hands out each piece about once."""

import asyncio
import itertools
import math
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from multiworld.weights import _bitmaps
from multiworld.weights._connection import Connection
from multiworld.weights._copies import Copy, Recycler, Snapshot
from multiworld.weights._messages import Listing
from multiworld.weights._node import Node
from multiworld.weights._record import PUBLISHER, SUBSCRIBER, Member

# A subscriber finishes the release that it has begun, or a fast trainer would let it finish none.
# This many superseded ones are kept for that.
_MAX_SUPERSEDED = 2
# How long a superseded release waits for a subscriber that is behind to begin it.
_GRACE = 1.0
_CLOSING_POLL = 0.01
# Ages are measured on different hosts, whose clocks may run at rates that differ by this factor.
_CLOCK_DRIFT = 1.001


class Claim(NamedTuple):
    """A rank's request to keep a release after a newer one. Claims that sort first win."""

    is_unbegun: bool
    stamp: int
    release: str


def strongest(claims: list[Claim]) -> list[str]:
    """The releases to keep. The ranks pool their claims, since all must keep the same ones."""
    return list(dict.fromkeys(each.release for each in sorted(claims)))[:_MAX_SUPERSEDED]


class Origin(Node):
    def __init__(self, name: str, store: str | dist.Store, options: dict[str, Any]) -> None:
        super().__init__(PUBLISHER, name, store, options)
        self.memory = Recycler()
        self.newest: Snapshot | None = None
        self._snapshots: dict[str, Snapshot] = {}
        self._superseded_at: dict[str, float] = {}
        self._highest_stamp = 0
        self._may_offer_more = False
        self._polls = 0

    def prepare(self) -> tuple[int, list[Claim]]:
        """This rank's proposals for the next release: its stamp, and what to keep beside it."""
        return max(time.time_ns(), self._highest_stamp + 1), self._claims()

    def add(self, snapshot: Snapshot, keep: list[str], gpu: torch.device | None) -> None:
        if gpu is not None:
            self._use_gpu(gpu)
        if self.newest is not None:
            self._superseded_at[self.newest.id] = time.monotonic()
        self._drop(self._snapshots.keys() - (set(keep) - {snapshot.id}))
        self.newest = self._snapshots[snapshot.id] = snapshot
        snapshot.stamp = self._highest_stamp = max(snapshot.stamp, self._highest_stamp + 1)
        self._post_status()

    async def close(self) -> None:
        try:
            await self._finish_delivery()
        finally:
            await super().close()
            self.newest, self._snapshots = None, {}
            self.memory.keep(())

    async def _finish_delivery(self) -> None:
        """Waits until all subscribers have the last release, or none has got a piece for long.

        Only new pieces of those that were there at the start count, so that a subscriber that
        keeps restarting or reconnecting cannot prolong the wait for ever.
        """
        polls, patience = self._polls, self._settings.heartbeat_timeout
        deadline = time.monotonic() + patience
        delivered: dict[tuple[Member, str], int] = {}  # By subscriber and release, a bitmap.
        present = set(self._connections)
        while self.newest is not None and time.monotonic() < deadline:
            # The first poll to end may have begun before the subscriber registered.
            has_polled = self._polls > polls + 1 or self._registry.last_error
            if has_polled and not self._is_awaited(self.newest):
                return
            if self._polls <= polls + 2:
                present.update(self._listed or ())
            for member, id in itertools.product(
                present & self._connections.keys(), self._snapshots
            ):
                before = delivered.get((member, id), 0)
                if new := self._connections[member].has(id) & ~before:
                    delivered[member, id], deadline = before | new, time.monotonic() + patience
            await asyncio.sleep(_CLOSING_POLL)

    @property
    def _peers(self) -> list[Connection]:
        return list(self._connections.values())

    def _is_awaited(self, snapshot: Snapshot) -> bool:
        listed = {each for each in self._listed or () if each.role == SUBSCRIBER}
        is_connecting = bool(listed - self._connections.keys())
        return is_connecting or any(_is_behind(each, snapshot) for each in self._peers)

    def _claims(self) -> list[Claim]:
        now, claims = time.monotonic(), []
        # A subscriber repeats its status while it fetches, so one that has fallen silent hangs.
        since = now - self._settings.heartbeat_timeout
        active = [each for each in self._peers if (each.heard_at or -math.inf) > since]
        for id, snapshot in self._snapshots.items():
            is_begun = any(id in c.listings and not c.listings[id].is_complete for c in active)
            is_recent = now - self._superseded_at.get(id, now) < _GRACE
            if is_begun or (is_recent and any(_is_behind(c, snapshot) for c in self._peers)):
                claims.append(Claim(not is_begun, snapshot.stamp, id))
        return claims

    def _drop(self, releases: set[str]) -> None:
        for release in releases:
            self.memory.keep(self._snapshots.pop(release).pieces.values())
            self._superseded_at.pop(release, None)

    def _choose_peers(self, store: dist.Store, members: list[Member]) -> None:
        self._polls += 1
        self._keep_connected(store, members, {m for m in members if m.role == SUBSCRIBER})

    def _copies(self) -> dict[str, Snapshot]:
        return self._snapshots

    def _status(self) -> list[Listing]:
        snapshots = self._snapshots.values()
        return [Listing(s.id, s.stamp, s.age, s.count, s.holds, self._offers(s)) for s in snapshots]

    def _offers(self, copy: Copy) -> int:
        return copy.holds & ~_bitmaps.union(each.has(copy.id) for each in self._peers)

    def _on_status(self, connection: Connection, listings: list[Listing]) -> None:
        before = {id: connection.has(id) for id in self._snapshots}
        connection.on_status(listings)
        self._may_offer_more |= any(had & ~connection.has(id) for id, had in before.items())
        highest = max((each.stamp for each in listings), default=0)
        self._highest_stamp = max(self._highest_stamp, highest)
        if self.newest and any(_wrongly_outranks(each, self.newest) for each in listings):
            self.newest.stamp = self._highest_stamp = self._highest_stamp + 1
            self._post_status()

    def _on_loss(self, connection: Connection) -> None:
        self._post_status()

    def _on_tick(self) -> None:
        unneeded = self._superseded_at.keys() - {each.release for each in self._claims()}
        self._drop(unneeded)
        if unneeded or self._may_offer_more:
            self._may_offer_more = False
            self._post_status()


def _wrongly_outranks(listing: Listing, snapshot: Snapshot) -> bool:
    """Whether an earlier release has the higher stamp, as its trainer's clock was ahead.

    Unlike stamps, ages do not depend on how the hosts' clocks are set.
    """
    is_earlier = listing.age > snapshot.age * _CLOCK_DRIFT
    return is_earlier and listing.id != snapshot.id and listing.stamp >= snapshot.stamp


def _is_behind(connection: Connection, snapshot: Snapshot) -> bool:
    complete = (each for each in connection.listings.values() if each.is_complete)
    return not any(each.id == snapshot.id or each.stamp > snapshot.stamp for each in complete)
