"""The list of a pipeline's members, which each of them keeps up in the store.

It only introduces members to each other. Whether one is alive is a matter of its edges, so a roster
that is lost, stale or wrongly pruned stops no traffic: a member that finds itself missing writes
itself in again. That is also why it does no harm if the hosts' clocks disagree.
"""

import contextlib
import json
import logging
import math
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch.distributed as dist

import multiworld as mw

FORMAT = 1
CLIENT = -1  # A client's stage.

# A new replica must be found, and its edges formed, well within a second.
_POLL_PERIOD = 0.2
# Entries expire only if nobody saw their member die. Renewals are rare, since a FileStore grows.
LEASE = 60.0
# A store that was given as an object cannot reconnect, and torch logs each of its failures.
_PAUSE_FOR_GIVEN_STORE = 10.0

_NOTHING = "multiworld: no value"
_WORLD_RECORDS = "multiworld/world/"

_ID = re.compile(r"[0-9a-z]{1,32}")

_log = logging.getLogger("multiworld.serving")


class Member(NamedTuple):
    id: str
    stage: int
    stages: int  # A client does not know, and says 0.

    @staticmethod
    def new(stage: int, stages: int) -> "Member":
        return Member(secrets.token_hex(8), stage, stages)

    def calls(self, other: "Member") -> bool:
        return other.stage == self.stage + 1 and self.stages in (0, other.stages)

    def adjoins(self, other: "Member") -> bool:
        return self.calls(other) or other.calls(self)


def edge_name(pipeline: str, one: Member, other: Member) -> str:
    caller, replica = (one, other) if one.calls(other) else (other, one)
    return f"serving/{pipeline}/{caller.id}-{replica.id}"


_Entries = dict[Member, float]  # With the time of the last renewal.


def _encode(entries: _Entries) -> str:
    members = [[*member, renewed] for member, renewed in entries.items()]
    return json.dumps({"format": FORMAT, "members": members}, separators=(",", ":"))


def _decode(text: str) -> _Entries:
    try:
        record = json.loads(text)
        if record["format"] == FORMAT:
            listed = {Member(str(i), int(s), int(n)): float(t) for i, s, n, t in record["members"]}
            # Anyone may write to a store, and an id becomes part of the names of worlds.
            return {m: t for m, t in listed.items() if _ID.fullmatch(m.id) and math.isfinite(t)}
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        pass
    raise ValueError(f"its roster is not in format {FORMAT}, the one that this release reads")


class Roster:
    """Visits the store from a thread of its own, since a frozen store blocks whoever calls it.

    `on_visit(store, members)` is called on that thread, after each visit that succeeds.
    """

    def __init__(
        self,
        pipeline: str,
        place: str | dist.Store,
        me: Member,
        on_visit: Callable[[dist.Store, list[Member]], object],
    ) -> None:
        self.trouble = ""  # Why the last visit failed, if it did.
        self._pipeline = pipeline
        self._key = f"multiworld/serving/{pipeline}"
        self._place = place
        self._me = me
        self._on_visit = on_visit
        self._dead: queue.SimpleQueue[Member] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mw-roster", daemon=True)
        self._store: dist.Store | None = None
        self._last: tuple[str, _Entries] = "", {}

    def open(self) -> None:
        """Raises for an address that makes no sense. The store need not be there yet."""
        with contextlib.suppress(ConnectionError):
            self._store = mw.connect_store(self._place)

    def start(self) -> None:
        self._thread.start()

    def strike(self, member: Member) -> None:
        self._dead.put(member)

    def close(self) -> None:
        """Waits a moment for this member's entry to be removed."""
        self._closing.set()
        self._thread.join(1.0)

    def _run(self) -> None:
        while not self._closing.is_set():
            pause = _POLL_PERIOD
            try:
                self._store = self._store or mw.connect_store(self._place)
                members = self._visit(self._store)
            except (OSError, RuntimeError, ValueError) as error:
                self._report(error)
                if isinstance(self._place, dist.Store):
                    pause = _PAUSE_FOR_GIVEN_STORE
            else:
                self.trouble = ""
                self._on_visit(self._store, members)
            self._closing.wait(pause)
        with contextlib.suppress(RuntimeError, ValueError):
            if self._store is not None:
                self._rewrite(self._store, {self._me, *self._take_dead()})
        self._store = None

    def _report(self, error: Exception) -> None:
        is_new, self.trouble = not self.trouble, str(error).partition("\n")[0]
        if is_new:
            _log.warning("pipeline %r can find no new members: %r", self._pipeline, self.trouble)
        if not isinstance(error, ValueError):
            self._store = None

    def _take_dead(self) -> set[Member]:
        return {self._dead.get() for _ in range(self._dead.qsize())}

    def _visit(self, store: dist.Store) -> list[Member]:
        _, entries = self._read(store)
        dead = self._take_dead() & entries.keys()
        if dead or abs(time.time() - entries.get(self._me, 0)) > LEASE / 3:
            entries = self._rewrite(store, dead)
        return list(entries)

    def _read(self, store: dist.Store) -> tuple[str, _Entries]:
        # Unlike get, this does not wait for a key that is missing.
        text = store.compare_set(self._key, _NOTHING, _NOTHING).decode()
        if text == _NOTHING:
            return "", {}
        if text != self._last[0]:
            self._last = text, _decode(text)
        return self._last

    def _rewrite(self, store: dist.Store, gone: set[Member]) -> _Entries:
        """Renews this member's entry, and drops those who are `gone` or have expired."""
        while True:
            old, listed = self._read(store)
            now = round(time.time(), 1)
            entries = {
                member: renewed
                for member, renewed in (listed | {self._me: now}).items()
                if member not in gone and renewed > now - LEASE
            }
            new = _encode(entries)
            if store.compare_set(self._key, old, new).decode() == new:
                break
        self._erase_edges(store, listed.keys() - entries.keys(), listed)
        if not entries:
            store.delete_key(self._key)
        return entries

    def _erase_edges(self, store: dist.Store, gone: set[Member], others: Iterable[Member]) -> None:
        """A world's last member erases its record, but both ends of an edge may have died."""
        for member in gone:
            for other in filter(member.adjoins, others):
                store.delete_key(_WORLD_RECORDS + edge_name(self._pipeline, member, other))
