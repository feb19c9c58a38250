"""Follows the worlds' membership through the processes' notices, and ends evicted processes."""

import collections
from collections.abc import Sequence

from multiworld._launcher.output import Console
from multiworld._launcher.process import Process
from multiworld._launcher.record import Event, SharedRecord
from multiworld._launcher.replica import EXIT_TIMEOUT, Replica

_REMEMBERED_MEMBERS = 10_000


class Membership:
    def __init__(self, console: Console, record: SharedRecord) -> None:
        self._console, self._record = console, record
        self.generations: set[str] = set()  # Of the worlds that have had a member on this host.
        # The members whose end is known, as an ordered set. Every survivor reports each drop.
        self._gone: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._drops: list[Event] = []  # Those that processes of this host have reported.

    def update(self, replicas: Sequence[Replica], news: Sequence[Event], now: float) -> None:
        """Reads all notices, and acts on them and on the drops that other launchers report."""
        self._read_notices(replicas, now)
        local, self._drops = self._drops, []
        if local or news:
            # A member that leaves by itself says so before any other can report it as dropped.
            self._read_notices(replicas, now)
        for drop in local:
            if self._is_news(drop["member"]) and not self._end_member(drop, replicas, now):
                self._record.publish(drop)
        for event in news:
            if event["kind"] == "dropped" and self._is_news(event["member"]):
                self._end_member(event, replicas, now)

    def _read_notices(self, replicas: Sequence[Replica], now: float) -> None:
        for replica in replicas:
            for process in replica.processes:
                for notice in process.read_notices():
                    self._on_notice(notice, replica, process, now)
                if process.status is not None and not process.was_ended:
                    for member in process.members:  # The timeline has its exit already.
                        self._is_news(member)

    def _on_notice(self, notice: list[str], replica: Replica, process: Process, now: float) -> None:
        member = process.members.get(notice[1]) if len(notice) > 1 else None
        match notice:
            case ["spare", _] if member:
                self._console.event(f"{process.label} waits as a spare of world '{member.world}'")
            case ["admitted", _, generation, epoch, size] if member:
                replica.working_since = now
                self.generations.add(generation)
                self._console.event(
                    f"{process.label} joined world '{member.world}' in epoch {epoch}, at size"
                    f" {size}"
                )
            case ["evicted", _] if member:
                replica.give_up(now, f"{process.label} was evicted from world '{member.world}'")
            case ["hung"]:
                replica.give_up(now, f"{process.label} has passed its hang_timeout")
            case ["left", left]:
                self._is_news(left)
            case ["dropped", dropped, world, label, why, end]:
                about = {"member": dropped, "world": world, "label": label, "why": why}
                self._drops.append({"kind": "dropped", **about, "has_exited": end == "exited"})

    def _is_news(self, member: str) -> bool:
        """Notes that a member is gone, and returns whether that was not known."""
        is_news = member not in self._gone
        self._gone[member] = None
        if len(self._gone) > _REMEMBERED_MEMBERS:
            self._gone.popitem(last=False)
        return is_news

    def _end_member(self, drop: Event, replicas: Sequence[Replica], now: float) -> bool:
        """Returns whether the member is a process of this launcher."""
        world = drop["world"]
        self._console.event(f"{drop['label']} was dropped from world '{world}': {drop['why']}")
        for replica in replicas:
            for process in replica.processes:
                if drop["member"] in process.members:
                    reason = f"{process.label} was evicted from world '{world}'"
                    if drop["has_exited"]:  # Its exit status, which says more, should follow soon.
                        replica.abort_by(now + EXIT_TIMEOUT, reason)
                    else:
                        replica.give_up(now, reason)
                    return True
        return False
