"""Checks the history for two views of one epoch, and for failures that no fault explains."""

import collections
import math

from chaos.mistakes import LOST_SHARDS
from chaos.node import HEARTBEAT_TIMEOUT
from chaos.runner import FAULTS

_LEAVE_EVENTS = "destroy", "evicted", "no regroup", "dropped"


class Checker:
    """Checks the events of one workload."""

    def __init__(self, workload, events):
        self.counts = collections.Counter()
        self._is_sharded, self._trains = workload.replica_size > 1, workload.trains
        self._copies = workload.copies
        self._events = collections.defaultdict(list)
        for event in sorted(events, key=lambda event: event.time):
            self._events[event.kind].append(event)

        self._views = {(view.member, view.epoch): view.members for view in self._all("view")}
        self._pids = {view.member: view.pid for view in self._all("view")}
        self._slots = {start.victim: start.slot for start in self._all("start")}
        self._ended = {each.victim: each.time for each in self._all("finish", "exit", "kill")}
        self._misconfigured = {each.victim for each in self._all("mistake")}
        self._serving_ranks = {each.pid for each in self._all("serves as a rank")}
        self._left = {}
        for each in self._all(*_LEAVE_EVENTS):
            self._left[each.member] = min(each.time, self._left.get(each.member, math.inf))
        self._aborts = {(abort.member, abort.epoch) for abort in self._all("abort")}
        self._freezes = collections.defaultdict(list)
        for freeze in self._all("freeze"):
            self._freezes[freeze.victim].append([freeze.time, math.inf])
        for wake in self._all("wake"):
            next(each for each in self._freezes[wake.victim] if each[1] == math.inf)[1] = wake.time

    def findings(self):
        if conflicts := list(self._conflicting_views()):
            yield from conflicts
            return  # With conflicting views, a rank does not identify a member.
        for kind, row, finding, is_explained in [
            ("break", "breaks seen", "healthy world broke", self._explains_break),
            ("evicted", "evictions", "healthy member evicted", self._explains_eviction),
            ("no regroup", "expected regroup failures", "regroup failed", self._explains_regroup),
            ("dropped", "members that left early", "healthy member dropped", self._explains_drop),
        ]:
            self.counts[row] = len(self._events[kind])
            for event in self._events[kind]:
                if not is_explained(event):
                    yield finding, f"process {event.pid}: {event.text}"
        self.counts.update(f"refused: {event.what}" for event in self._all("refused"))
        for event in self._all("log"):
            if "error in a background thread" in event.text or "Traceback" in event.text:
                yield "crash", f"process {event.pid} logged: {event.text}"
        for event in self._all("log", "no regroup"):
            if LOST_SHARDS.search(event.text):
                self.counts["ranks that found shards gone"] += 1
                if not self._explains_lost_shards(event):
                    yield "lost shards", f"process {event.pid}: {event.text}"

    def _all(self, *kinds):
        return (event for kind in kinds for event in self._events[kind])

    def _conflicting_views(self):
        """Finds epochs with two views.

        A name can be reused, so two views belong to one world only if a chain of common members
        links them. `leaders` is the union-find structure for that.
        """
        leaders = {}

        def world_of(node):
            while leaders.setdefault(node, node) != node:
                node = leaders[node]
            return node

        views = [(v.member, (v.world, v.epoch, tuple(v.members))) for v in self._all("view")]
        for member, view in views:
            leaders[world_of(view)] = world_of(member)
        seen = {}
        for view in dict.fromkeys(view for _, view in views):
            if (first := seen.setdefault((world_of(view), view[1]), view)) != view:
                yield "two views", f"{first} and {view}"
        self.counts["epochs compared"] = len(seen)
        self.counts["joins"] = len(self._pids)

    def _explains_break(self, event):
        """Whether a break's cause matches a fault that was injected into the blamed members."""
        if self._was_silent(event.pid, event):
            return True  # This process was frozen, and the others went on without it.
        members = self._views.get((event.member, event.epoch))
        if members is None or any(members[rank] not in self._pids for rank in event.ranks):
            # The epoch or the culprit's membership ended before any program recorded it.
            self.counts["  with no known culprit"] += 1
            return self._follows(event, *FAULTS, "finish", "mistake")
        if event.cause == "mismatch":  # A mismatch names the ranks on both sides.
            return any(self._pids[members[rank]] in self._misconfigured for rank in event.ranks)
        if event.cause == "aborted" and "refused a payload" in event.text:
            # The pipeline's replicas reject one dtype on purpose.
            return "int16" in event.text
        if event.cause == "aborted" and "stalled in the middle of a piece" in event.text:
            # A subscriber drops a source that another has overtaken, which load alone can cause.
            self.counts["  of a source that stalled"] += 1
            return True
        if event.cause in ("aborted", "left") and self._is_sharded:
            # Shards propagate any failure or partial admission to each other's worlds.
            return self._follows(event, *FAULTS, "start", "finish")
        if event.cause == "left" and self._serving_ranks & set(map(self._pids.get, members)):
            # A fault in one rank of a replica makes all its ranks leave `serve`.
            return self._follows(
                event,
                *FAULTS,
                "finish",
                only=lambda each: getattr(each, "victim", each.pid) in self._serving_ranks,
            ) or all(self._matches_fault(members[rank], event) for rank in event.ranks)
        is_state_exchange = event.cause == "aborted" and self._trains
        if is_state_exchange and any(self._is_gone(member, event) for member in members):
            return True  # Replicas abort the epoch to tell each other that a member has left.
        return bool(event.ranks) and all(
            self._matches_fault(members[rank], event) for rank in event.ranks
        )

    def _matches_fault(self, member, event):
        pid = self._pids[member]
        match event.cause:
            case "exited":  # A member that leaves as an epoch begins cannot notify anyone.
                is_early = "cannot be reached" in event.text
                return self._has_ended(pid, event) or (is_early and self._is_gone(member, event))
            case "silent" | "timeout":  # The kernel closes a dead process's sockets last.
                return self._was_silent(pid, event) or self._has_ended(pid, event)
            case "left":  # Peers disconnect from a replica that is draining.
                return self._is_gone(member, event) or self._has_ended(event.pid, event)
            case "aborted":  # The abort command may run just after a regroup.
                return any((member, event.epoch - late) in self._aborts for late in (0, 1))
        return False

    def _explains_eviction(self, event):
        return self._was_silent(event.pid, event)

    def _explains_lost_shards(self, event):
        """Whether this burst has cost more members than a shard has mirrors."""
        since = self._burst_before(event)
        given_up = {each.member for each in self._all("no regroup")}  # They left because of it.
        lost = [
            member
            for member, pid in self._pids.items()
            if min(self._left.get(member, math.inf), self._ended.get(pid, math.inf)) > since
            and member not in given_up
            and pid not in self._misconfigured
            and (self._is_gone(member, event) or self._was_silent(pid, event))
        ]
        return len(lost) > self._copies

    def _explains_regroup(self, event):
        if LOST_SHARDS.search(event.text):
            return True  # It is checked with the losses that a checkpoint has made up for.
        if "held the state" in event.text:
            # The loss of each replica that held the state is checked separately. In a burst with a
            # mistake one such replica is spared, so the state must survive.
            earlier = [each for each in self._all("recovered", "mistake") if each.time < event.time]
            return not earlier or max(earlier, key=lambda each: each.time).kind == "recovered"
        members = [view for view in self._all("view") if view.member == event.member][-1].members
        # Members whose regroup fails now or later, including this one, do not count as lost.
        later = {each.member for each in self._all("no regroup") if each.time >= event.time}
        lost = [each for each in members if each not in self._pids or self._is_gone(each, event)]
        return "no majority" in event.text and 2 * len(set(lost) - later) >= len(members)

    def _explains_drop(self, event):
        """A member may leave on command, and a shard also after a fault in its replica."""
        commanded = (
            each for each in self._all("destroy", "evicted") if each.member == event.member
        )
        if any(commanded) or self._has_ended(event.pid, event) or event.pid in self._misconfigured:
            return True
        replica = self._slots[event.pid] // 2
        return self._is_sharded and self._follows(
            event,
            *FAULTS,
            *("finish", "evicted", "no regroup"),
            only=lambda each: self._slots[getattr(each, "victim", each.pid)] // 2 == replica,
        )

    def _has_ended(self, pid, event):
        return self._ended.get(pid, math.inf) < event.time

    def _is_gone(self, member, event):
        # An evicted member records its eviction slightly after it has left.
        has_left = self._left.get(member, math.inf) < event.time + HEARTBEAT_TIMEOUT
        pid = self._pids.get(member)
        return has_left or self._has_ended(pid, event) or pid in self._misconfigured

    def _burst_before(self, event):
        """The start of the burst that may have caused `event`, allowing for a late callback."""
        times = (each.time for each in self._all("recovered"))
        return max((time for time in times if time < event.time - HEARTBEAT_TIMEOUT), default=0)

    def _follows(self, event, *kinds, only=lambda each: True):
        since = self._burst_before(event)
        return any(since < each.time < event.time and only(each) for each in self._all(*kinds))

    def _was_silent(self, pid, event):
        long = [s for s, end in self._freezes[pid] if end - s > HEARTBEAT_TIMEOUT * 0.8]
        return any(self._burst_before(event) < start < event.time for start in long)
