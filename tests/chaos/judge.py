"""Finds what no single process can see: two views of an epoch, and harm that no fault explains."""

import collections
import math

from chaos.actor import HEARTBEAT_TIMEOUT
from chaos.troupe import FAULTS

_WAYS_OUT = "destroy", "evicted", "stranded", "dropped"


class Judge:
    """Of one troupe's events."""

    def __init__(self, troupe, events):
        self.counts = collections.Counter()
        self._troupe = troupe
        self._events = collections.defaultdict(list)
        for event in sorted(events, key=lambda event: event.time):
            self._events[event.kind].append(event)

        self._views = {(view.member, view.epoch): view.members for view in self._all("view")}
        self._pids = {view.member: view.pid for view in self._all("view")}
        self._places = {start.victim: start.place for start in self._all("start")}
        self._ended = {each.victim: each.time for each in self._all("finish", "exit", "kill")}
        self._misconfigured = {each.victim for each in self._all("mistake")}
        self._left = {}
        for each in self._all(*_WAYS_OUT):
            self._left[each.member] = min(each.time, self._left.get(each.member, math.inf))
        self._aborts = {(abort.member, abort.epoch) for abort in self._all("abort")}
        self._freezes = collections.defaultdict(list)
        for freeze in self._all("freeze"):
            self._freezes[freeze.victim].append([freeze.time, math.inf])
        for wake in self._all("wake"):
            next(each for each in self._freezes[wake.victim] if each[1] == math.inf)[1] = wake.time

    def findings(self):
        if rivals := list(self._rival_views()):
            yield from rivals
            return  # Ranks mean nothing then.
        for kind, row, complaint, is_explained in [
            ("break", "breaks seen", "healthy world broke", self._explains_break),
            ("evicted", "evictions", "healthy member evicted", self._explains_eviction),
            ("stranded", "regroups that had to fail", "regroup failed", self._explains_stranding),
            ("dropped", "stays that ended early", "healthy member dropped", self._explains_drop),
        ]:
            self.counts[row] = len(self._events[kind])
            for event in self._events[kind]:
                if not is_explained(event):
                    yield complaint, f"process {event.pid}: {event.text}"
        self.counts.update(f"refused: {event.what}" for event in self._all("refused"))
        for event in self._all("log"):
            if "error in a background thread" in event.text or "Traceback" in event.text:
                yield "crash", f"process {event.pid} logged: {event.text}"

    def _all(self, *kinds):
        return (event for kind in kinds for event in self._events[kind])

    def _rival_views(self):
        """A name may be founded again. Views are of one world if a chain of members links them."""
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
        """Whether what it blames on a member is what was done to that member."""
        if self._was_silent(event.pid, event):
            return True  # It wakes to find the others gone.
        members = self._views.get((event.member, event.epoch))
        if members is None or any(members[rank] not in self._pids for rank in event.ranks):
            # The epoch, or the culprit's stay, ended before any program had seen it.
            self.counts["  with no known culprit"] += 1
            return self._follows(event, *FAULTS, "finish", "mistake")
        if event.cause == "mismatch":  # It names both sides.
            return any(self._pids[members[rank]] in self._misconfigured for rank in event.ranks)
        if event.cause == "aborted" and "refused a payload" in event.text:
            return "no room" in event.text  # The test's replicas have none for one request.
        if event.cause in ("aborted", "left") and self._troupe == "shards":
            # They pass any failure, and any half admission, on to each other's worlds.
            return self._follows(event, *FAULTS, "start", "finish")
        is_roll_call = event.cause == "aborted" and self._troupe == "training"
        if is_roll_call and any(self._is_gone(member, event) for member in members):
            return True  # That is how replicas tell each other of a goodbye.
        return bool(event.ranks) and all(self._did(members[rank], event) for rank in event.ranks)

    def _did(self, member, event):
        pid = self._pids[member]
        match event.cause:
            case "exited":  # The goodbye of one that leaves as an epoch begins reaches nobody.
                is_early = "cannot be reached" in event.text
                return self._has_ended(pid, event) or (is_early and self._is_gone(member, event))
            case "silent" | "timeout":  # The kernel closes a dead process's sockets last.
                return self._was_silent(pid, event) or self._has_ended(pid, event)
            case "left":  # A replica that drains is hung up on.
                return self._is_gone(member, event) or self._has_ended(event.pid, event)
            case "aborted":  # The order may be carried out just after a regroup.
                return any((member, event.epoch - late) in self._aborts for late in (0, 1))
        return False

    def _explains_eviction(self, event):
        return self._was_silent(event.pid, event)

    def _explains_stranding(self, event):
        if "held the state" in event.text:
            # The loss of each holder is judged by itself. Beside a mistake, one holder is spared.
            earlier = [each for each in self._all("whole", "mistake") if each.time < event.time]
            return not earlier or max(earlier, key=lambda each: each.time).kind == "whole"
        members = [view for view in self._all("view") if view.member == event.member][-1].members
        # Those who are stranded with it, itself included, are no excuse.
        later = {each.member for each in self._all("stranded") if each.time >= event.time}
        lost = [each for each in members if each not in self._pids or self._is_gone(each, event)]
        return "no majority" in event.text and 2 * len(set(lost) - later) >= len(members)

    def _explains_drop(self, event):
        """A member leaves when it is told to, and a shard when its replica has been struck."""
        told = (each for each in self._all("destroy", "evicted") if each.member == event.member)
        if any(told) or self._has_ended(event.pid, event) or event.pid in self._misconfigured:
            return True
        replica = self._places[event.pid] // 2
        return self._troupe == "shards" and self._follows(
            event,
            *FAULTS,
            *("finish", "evicted", "stranded"),
            only=lambda each: self._places[getattr(each, "victim", each.pid)] // 2 == replica,
        )

    def _has_ended(self, pid, event):
        return self._ended.get(pid, math.inf) < event.time

    def _is_gone(self, member, event):
        # One that is evicted has left a moment before it can write that down.
        has_left = self._left.get(member, math.inf) < event.time + HEARTBEAT_TIMEOUT
        pid = self._pids.get(member)
        return has_left or self._has_ended(pid, event) or pid in self._misconfigured

    def _burst_before(self, event):
        """When the burst began that `event` may be an effect of. A callback can come late."""
        times = (whole.time for whole in self._all("whole"))
        return max((time for time in times if time < event.time - HEARTBEAT_TIMEOUT), default=0)

    def _follows(self, event, *kinds, only=lambda each: True):
        since = self._burst_before(event)
        return any(since < each.time < event.time and only(each) for each in self._all(*kinds))

    def _was_silent(self, pid, event):
        long = [s for s, end in self._freezes[pid] if end - s > HEARTBEAT_TIMEOUT * 0.8]
        return any(self._burst_before(event) < start < event.time for start in long)
