"""Service discovery: each member holds a lease in its service's record, and polls that record.

The record only introduces members to each other; their connections decide who is alive. A member
that finds its entry missing writes it again. So traffic goes on if the record is lost or stale, or
is wrongly pruned because the hosts' clocks disagree.
"""

import atexit
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic

import torch.distributed as dist

import multiworld as mw
from multiworld._discovery.service import M, Service
from multiworld._extension import C

# A new member must be found, and connected to, well within a second.
_POLL_PERIOD = 0.2
# A lease runs out only if nobody saw its member die. It is long since each write grows a FileStore.
LEASE = 60.0
# A store that was passed as an object cannot reconnect, and torch logs each of its failures.
_STORE_OBJECT_BACKOFF = 10.0

_ABSENT = "multiworld: no value"
# A world's keys are its record, and a member's report that it cannot reach the world's root. A
# member that is killed while it joins may leave either of them behind.
_WORLD_KEY_PREFIXES = (C.RECORD_PREFIX, C.DIAL_REPORT_PREFIX)


class Registry(Generic[M]):
    """Polls the store from its own thread, since a frozen store blocks its caller.

    That thread calls `on_poll(store, members)` after each poll that finds this member registered.
    """

    def __init__(
        self,
        service: Service[M],
        store: str | dist.Store,
        me: M,
        on_poll: Callable[[dist.Store, list[M]], object],
    ) -> None:
        self.service = service
        self.me = me
        self.last_error = ""  # Empty unless the latest poll failed.
        self._store_spec = store
        self._on_poll = on_poll
        self._admitted = True  # False while a subclass decides whether this member may register.
        self._evicted: queue.SimpleQueue[M] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mw-registry", daemon=True)
        self._store: dist.Store | None = None
        self._cached: tuple[str, dict[M, float]] = "", {}

    def open(self) -> None:
        """Raises for an invalid address. The store need not be running yet."""
        with contextlib.suppress(ConnectionError):
            self._store = self._connect()

    def start(self) -> None:
        # A daemon thread that returns from a torch call while Python exits aborts the process.
        atexit.register(self.close)
        self._thread.start()

    def evict(self, member: M) -> None:
        """Has the next poll remove a dead member's entry."""
        self._evicted.put(member)

    def stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        """Stops polling, and waits briefly for this member's entry to be removed."""
        if self._thread.is_alive():  # A forked child does not have the thread.
            self.stop()
            self._thread.join(1.0)

    def _connect(self) -> dist.Store:
        # Torch's FileStore would corrupt the shared file if this member died during a write.
        return C.with_own_file_store(mw.connect_store(self._store_spec))

    def _run(self) -> None:
        while not self._stopping.is_set():
            delay = _POLL_PERIOD
            try:
                self._store = self._store or self._connect()
                entries = self._poll(self._store)
            except (OSError, RuntimeError, ValueError) as error:
                self._on_error(error)
                if isinstance(self._store_spec, dist.Store):
                    delay = _STORE_OBJECT_BACKOFF
            else:
                self.last_error = ""
                if self._admitted:
                    self._on_poll(self._store, list(entries))
            self._stopping.wait(delay)
        with contextlib.suppress(RuntimeError, ValueError):
            if self._store is not None and self._admitted:
                self._update(self._store, {self.me, *self._take_evicted()})
        self._store = None
        atexit.unregister(self.close)

    def _on_error(self, error: Exception) -> None:
        is_new, self.last_error = not self.last_error, str(error).partition("\n")[0]
        if is_new:
            title = self.service.title
            self.service.log.warning("%s can find no new members: %r", title, self.last_error)
        if not isinstance(error, ValueError):
            self._store = None

    def _take_evicted(self) -> set[M]:
        return {self._evicted.get() for _ in range(self._evicted.qsize())}

    def _poll(self, store: dist.Store) -> dict[M, float]:
        return self._maintain(store, self._read(store)[1])

    def _maintain(self, store: dist.Store, entries: dict[M, float]) -> dict[M, float]:
        """Writes the record only if this member's lease is due, or a dead member is listed."""
        evicted = self._take_evicted() & entries.keys()
        must_renew = abs(time.time() - entries.get(self.me, 0)) > LEASE / 3
        return self._update(store, evicted) if evicted or must_renew else entries

    def _read(self, store: dist.Store) -> tuple[str, dict[M, float]]:
        # Unlike get, compare_set does not wait for a missing key.
        text = store.compare_set(self.service.key, _ABSENT, _ABSENT).decode()
        if text == _ABSENT:
            return "", {}
        if text != self._cached[0]:
            self._cached = text, self.service.decode(text)
        return self._cached

    def _update(self, store: dist.Store, gone: set[M]) -> dict[M, float]:
        while (entries := self._try_update(store, *self._read(store), gone)) is None:
            pass
        return entries

    def _try_update(
        self, store: dist.Store, old: str, listed: dict[M, float], gone: set[M]
    ) -> dict[M, float] | None:
        """Renews this member's lease, and drops the members that are `gone` or have expired.

        Returns None, and changes nothing, if the record is no longer `old`.
        """
        now = round(time.time(), 1)
        renewed = listed | {self.me: now}
        entries = {m: t for m, t in renewed.items() if m not in gone and t > now - LEASE}
        if not self._compare_set(store, old, entries):
            return None
        self._delete_worlds(store, listed.keys() - entries.keys(), listed)
        if not entries:
            store.delete_key(self.service.key)
        return entries

    def _compare_set(self, store: dist.Store, old: str, entries: dict[M, float]) -> bool:
        new = self.service.encode(entries)
        return store.compare_set(self.service.key, old, new) == new.encode()

    def _delete_worlds(self, store: dist.Store, gone: set[M], peers: Iterable[M]) -> None:
        """A world's last member deletes its record, but both ends of a connection may have died."""
        names = {
            self.service.world_name(pair)
            for member in gone
            for peer in peers
            if (pair := self.service.pair(member, peer))
        }
        # A member may also have died while it connected to one that was no longer listed.
        if dead := {member.id for member in gone - {self.me}}:
            with contextlib.suppress(RuntimeError):  # Not every store can list its keys.
                names |= self._stored_worlds_of(store, dead)
        for name, prefix in itertools.product(names, _WORLD_KEY_PREFIXES):
            store.delete_key(prefix + name)

    def _stored_worlds_of(self, store: dist.Store, ids: set[str]) -> set[str]:
        """Returns the names of these members' worlds that have any key in the store."""
        # Torch's `list_keys` holds the GIL, so a frozen store would stop all traffic.
        keys = [raw.decode(errors="replace") for raw in C.list_keys(store)]
        names = set()
        for key, prefix in itertools.product(keys, _WORLD_KEY_PREFIXES):
            start = prefix + self.service.world_prefix
            if key.startswith(start) and ids & set(key.removeprefix(start).split("-")):
                names.add(key.removeprefix(prefix))
        return names
