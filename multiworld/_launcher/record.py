"""The key of the store through which the launchers of all hosts tell each other what happened.

It holds JSON: {"format": 1, "runs": [...], "members": [...]}. An entry of a list is a signature, a
space, and an event as JSON text. The signature is the first 32 hex digits of the HMAC-SHA256 of the
store's key, a space and that text. The HMAC's key comes from the secret by PBKDF2, and is empty
without a secret.
"""

import collections
import hashlib
import hmac
import json
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from multiworld._core.store import connect_store
from multiworld._extension import C

KEY = "multiworld/launchers"
_FORMAT = 1
_POLL_PERIOD = 0.25
_KEY_ITERATIONS = 600_000  # Part of the format.
_MAX_ENTRIES = 64  # In each list. Every launcher reads them all at each poll.
_LIST_OF = {"finished": "runs", "failed": "runs", "dropped": "members"}  # By an event's kind.
_FIELDS: dict[str, dict[str, type]] = {
    "finished": {"run": str, "by": str, "worlds": dict, "time": float},
    "failed": {"run": str, "by": str},
    "dropped": {"member": str, "world": str, "label": str, "why": str, "has_exited": bool},
}

Event = dict[str, Any]
Lists = dict[str, list[str]]


def signing_key(secret: bytes) -> bytes:
    """Is slow on purpose, because whoever reads a signature can test guesses of the secret."""
    return secret and hashlib.pbkdf2_hmac("sha256", secret, KEY.encode(), _KEY_ITERATIONS)


def encode_entry(event: Event, key: bytes) -> str:
    """An event ends processes, so it is signed: anyone who reaches a store can write to it."""
    text = json.dumps(event)
    return f"{_signature(text, key)} {text}"


def decode_entry(entry: str, key: bytes) -> Event | None:
    """Returns None for an entry of another secret, or of a kind that this release does not know."""
    signature, _, text = entry.partition(" ")
    if not entry.isascii() or not hmac.compare_digest(signature, _signature(text, key)):
        return None
    event = _parse(text)
    fields = _FIELDS.get(str(event.get("kind")))
    is_valid = fields and all(isinstance(event.get(name), kind) for name, kind in fields.items())
    return event if is_valid else None


def decode_record(value: bytes) -> Lists:
    """What is not a record counts as an empty one. A later format must not be overwritten."""
    record = _parse(value)
    if isinstance(version := record.get("format"), int) and version > _FORMAT:
        raise ValueError(
            f"the store's key {KEY!r} has format {version}, but this release of multiworld reads"
            f" format {_FORMAT}"
        )
    lists = {name: record.get(name) for name in _LIST_OF.values()}
    return {
        name: [each for each in entries if isinstance(each, str)] if type(entries) is list else []
        for name, entries in lists.items()
    }


def _parse(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _signature(text: str, key: bytes) -> str:
    return hmac.new(key, f"{KEY} {text}".encode(), hashlib.sha256).hexdigest()[:32]


def _subject(event: Event) -> tuple[str, ...]:
    """Several launchers may report the same thing, and one entry is enough."""
    if event["kind"] == "failed":
        return "failed", event["run"], event["by"], str(event.get("time"))
    return event["kind"], event["member" if event["kind"] == "dropped" else "run"]


def _is_formed(store: dist.Store, world: str) -> bool:
    # This only reads. Unlike `get`, it does not wait for a key that is missing.
    record = C.describe_record(store.compare_set(C.RECORD_PREFIX + world, "\0", "\0"))
    return record is not None and record["state"] == "formed"


class SharedRecord:
    """Polls and writes the record on a thread, so that a lost store delays no supervision.

    Args:
        run: The run's id. Of the events from before this launcher, only its finish is news.
        starts_anew: Whether to remove such a finish instead.
        wake: Is called on that thread when there is something new.
    """

    def __init__(
        self, address: str, secret: bytes, run: str, starts_anew: bool, wake: Callable[[], None]
    ) -> None:
        self._address, self._key, self._wake = address, signing_key(secret), wake
        self._run, self._starts_anew = run, starts_anew
        self._news: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.has_read = False  # Set only once the news of the first read is in the queue.
        self.error: Exception | None = None  # That of the last poll.
        self._awaited: frozenset[str] = frozenset()
        self._unformed: frozenset[str] = frozenset()  # Those of them that the last poll found so.
        self._unsent: collections.deque[Event] = collections.deque()
        self._events: dict[str, Event | None] = {}  # By entry, as last read.
        self._is_due, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._poll, name="mw-launchers", daemon=True)
        self._thread.start()

    def publish(self, event: Event) -> None:
        self._unsent.append({**event, "time": round(time.time(), 3)})
        self._is_due.set()

    def take_news(self) -> list[Event]:
        return [self._news.get() for _ in range(self._news.qsize())]

    def are_unformed(self, worlds: Iterable[str]) -> bool:
        """Whether the last poll found none of these worlds formed. The next polls look for them."""
        self._awaited = frozenset(worlds)
        return self._awaited <= self._unformed

    @property
    def is_flushed(self) -> bool:
        return not self._unsent

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()
        self._thread.join(1)  # Torch's client waits without limit for a store that is frozen.

    def _poll(self) -> None:
        store: dist.Store | None = None
        while not self._is_closed:
            self._is_due.clear()
            try:
                store = connect_store(self._address) if store is None else store
                self._exchange(store)
                self._unformed = frozenset(
                    world for world in self._awaited if not _is_formed(store, world)
                )
                self.error = None
            except (OSError, RuntimeError, ValueError) as error:
                store, self.error = None, error
            self._is_due.wait(_POLL_PERIOD)

    def _exchange(self, store: dist.Store) -> None:
        unsent = list(self._unsent.copy())
        value = store.get(KEY) if store.check([KEY]) else b""
        while True:
            lists = decode_record(value)
            events = {
                entry: self._events.get(entry) or decode_entry(entry, self._key)
                for entries in lists.values()
                for entry in entries
            }
            if (wanted := self._updated(lists, events, unsent)) == lists:
                break
            desired = json.dumps({"format": _FORMAT, **wanted})
            before, value = value, store.compare_set(KEY, value, desired)  # type: ignore[arg-type]
            if value == before:  # This is the answer for a key that has gone.
                return
        for _ in unsent:
            self._unsent.popleft()
        news = [event for entry, event in events.items() if event and entry not in self._events]
        for event in news:
            if self.has_read or self._is_own_finish(event):
                self._news.put(event)
        self._events = events
        if news or unsent or not self.has_read:
            self.has_read = True
            self._wake()

    def _updated(self, lists: Lists, events: dict[str, Event | None], unsent: list[Event]) -> Lists:
        wanted = {name: list(entries) for name, entries in lists.items()}
        if self._starts_anew and not self.has_read:
            wanted["runs"] = [
                entry for entry in lists["runs"] if not self._is_own_finish(events[entry])
            ]
        known = {_subject(event) for event in events.values() if event}
        for name, entries in wanted.items():
            newest = [each for each in unsent if _LIST_OF[each["kind"]] == name][-_MAX_ENTRIES:]
            if missing := [each for each in newest if _subject(each) not in known]:
                entries += [encode_entry(each, self._key) for each in missing]
                del entries[:-_MAX_ENTRIES]
        return wanted

    def _is_own_finish(self, event: Event | None) -> bool:
        return event is not None and _subject(event) == ("finished", self._run)
