"""The list of a pipeline's members, which each of them keeps up in the store.

It only introduces members to each other. Whether one is alive is a matter of its edges, so a roster
that is lost, stale or wrongly pruned stops no traffic: a member that finds itself missing writes
itself in again. That is also why it does no harm if the hosts' clocks disagree.
"""

import atexit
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
from multiworld._extension import C
from multiworld.serving._admission import Admission, RefusedError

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
    found = "is"
    try:
        record = json.loads(text)
        if (version := record["format"]) == FORMAT:
            listed = {Member(str(i), int(s), int(n)): float(t) for i, s, n, t in record["members"]}
            # Anyone may write to a store, and an id becomes part of the names of worlds.
            return {m: t for m, t in listed.items() if _ID.fullmatch(m.id) and math.isfinite(t)}
        if isinstance(version, int):
            found = f"is in format {version},"
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        pass
    raise ValueError(
        f"its roster {found} not in format {FORMAT}, the one that multiworld {mw.__version__} reads"
    )


def _workers(entries: _Entries) -> _Entries:
    """Without those that have expired."""
    oldest = time.time() - LEASE
    return {member: t for member, t in entries.items() if member.stage != CLIENT and t > oldest}


class Roster:
    """Visits the store from a thread of its own, since a frozen store blocks whoever calls it.

    `on_visit(store, members)` is called on that thread, after each visit that finds this member
    listed. So is `on_refusal(reason)`, once, if this member is a worker that may not join.
    `timeout` is how long a listed worker may be silent before it no longer keeps this one out.
    """

    def __init__(
        self,
        pipeline: str,
        place: str | dist.Store,
        me: Member,
        timeout: float,
        *,
        on_visit: Callable[[dist.Store, list[Member]], object],
        on_refusal: Callable[[str], object],
    ) -> None:
        self.trouble = ""  # Why the last visit failed, if it did.
        self._pipeline = pipeline
        self._key = f"multiworld/serving/{pipeline}"
        self._place = place
        self._me = me
        self._admission = Admission[Member](me.stages, timeout)
        self._admission.admitted = me.stage == CLIENT
        self._on_visit = on_visit
        self._on_refusal = on_refusal
        self._dead: queue.SimpleQueue[Member] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mw-roster", daemon=True)
        self._store: dist.Store | None = None
        self._last: tuple[str, _Entries] = "", {}

    def open(self) -> None:
        """Raises for an address that makes no sense. The store need not be there yet."""
        with contextlib.suppress(ConnectionError):
            self._store = self._connect()

    def _connect(self) -> dist.Store:
        # Torch's FileStore would spoil its file for the others if this member died during a write.
        return C.with_own_file_store(mw.connect_store(self._place))

    def start(self) -> None:
        # A daemon thread that returns from a call of torch's while Python exits aborts the process.
        atexit.register(self.close)
        self._thread.start()

    def strike(self, member: Member) -> None:
        self._dead.put(member)

    def stop(self) -> None:
        self._closing.set()

    def close(self) -> None:
        """Waits a moment for this member's entry to be removed."""
        if self._thread.is_alive():  # It is not in a forked child.
            self.stop()
            self._thread.join(1.0)

    def _run(self) -> None:
        while not self._closing.is_set():
            pause = _POLL_PERIOD
            try:
                self._store = self._store or self._connect()
                members = self._visit(self._store)
            except RefusedError as refusal:
                self._on_refusal(f"this worker cannot join pipeline {self._pipeline!r}: {refusal}")
                break
            except (OSError, RuntimeError, ValueError) as error:
                self._report(error)
                if isinstance(self._place, dist.Store):
                    pause = _PAUSE_FOR_GIVEN_STORE
            else:
                self.trouble = ""
                if self._admission.admitted:
                    self._on_visit(self._store, members)
            self._closing.wait(pause)
        with contextlib.suppress(RuntimeError, ValueError):
            if self._store is not None and self._admission.admitted:
                self._rewrite(self._store, {self._me, *self._take_dead()})
        self._store = None
        atexit.unregister(self.close)

    def _report(self, error: Exception) -> None:
        is_new, self.trouble = not self.trouble, str(error).partition("\n")[0]
        if is_new:
            _log.warning("pipeline %r can find no new members: %r", self._pipeline, self.trouble)
        if not isinstance(error, ValueError):
            self._store = None
            self._admission.in_doubt = True

    def _take_dead(self) -> set[Member]:
        return {self._dead.get() for _ in range(self._dead.qsize())}

    def _visit(self, store: dist.Store) -> list[Member]:
        if not self._admission.admitted:
            return list(self._apply(store))
        _, entries = self._read(store)
        self._admission.review(_workers(entries), self._me in entries, time.monotonic())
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

    def _apply(self, store: dist.Store) -> _Entries:
        """Lists this worker if it may join. The check and the write are one step for the store."""
        admission = self._admission
        while True:
            try:
                old, listed = self._read(store)
            except ValueError as error:
                remedy = f"If no member is left, delete the key {self._key!r} from the store"
                raise RefusedError(f"{error}. {remedy}") from None
            workers = _workers(listed)
            if not (obstacles := admission.obstacles(workers, time.monotonic())):
                silent = {each for each in workers if admission.has_probed(each)}
                if (entries := self._try_rewrite(store, old, listed, silent)) is not None:
                    admission.admit(_workers(entries), time.monotonic())
                    return entries
                continue
            due = round(time.time() - LEASE / 2, 1)  # Overdue for renewal, and not yet expired.
            backdated = {m: min(listed[m], due) for m in obstacles if not admission.has_probed(m)}
            if not backdated or self._replace(store, old, listed | backdated):
                admission.probed(backdated, time.monotonic())
                return {}

    def _rewrite(self, store: dist.Store, gone: set[Member]) -> _Entries:
        while (entries := self._try_rewrite(store, *self._read(store), gone)) is None:
            pass
        return entries

    def _try_rewrite(
        self, store: dist.Store, old: str, listed: _Entries, gone: set[Member]
    ) -> _Entries | None:
        """Renews this member's entry, and drops those who are `gone` or have expired.

        Returns None if the record has changed since it was `old`.
        """
        now = round(time.time(), 1)
        entries = {
            member: renewed
            for member, renewed in (listed | {self._me: now}).items()
            if member not in gone and renewed > now - LEASE
        }
        if not self._replace(store, old, entries):
            return None
        self._erase_edges(store, listed.keys() - entries.keys(), listed)
        if not entries:
            store.delete_key(self._key)
        return entries

    def _replace(self, store: dist.Store, old: str, entries: _Entries) -> bool:
        new = _encode(entries)
        return store.compare_set(self._key, old, new) == new.encode()

    def _erase_edges(self, store: dist.Store, gone: set[Member], others: Iterable[Member]) -> None:
        """A world's last member erases its record, but both ends of an edge may have died."""
        keys = {
            _WORLD_RECORDS + edge_name(self._pipeline, member, other)
            for member in gone
            for other in filter(member.adjoins, others)
        }
        # A member may also have died while it formed an edge to one that was no longer listed.
        if dead := {member.id for member in gone - {self._me}}:
            prefix = f"{_WORLD_RECORDS}serving/{self._pipeline}/"
            with contextlib.suppress(RuntimeError):  # Not every store can list its keys.
                # Torch's `list_keys` holds the GIL, so a frozen store would stop all traffic.
                for raw, _ in C.read_records(store):
                    key = raw.decode(errors="replace")
                    if key.startswith(prefix) and dead & set(key.removeprefix(prefix).split("-")):
                        keys.add(key)
        for key in keys:
            store.delete_key(key)
