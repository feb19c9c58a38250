"""Two doctors find each other in a store, and tell each other the outcome of each step."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Callable

import torch.distributed as dist

from multiworld._cli.tables import escape

_PREFIX = "multiworld/doctor/"
_SEEKER = _PREFIX + "seeker"
_NO_VALUE = "multiworld: no value"
_ID = re.compile(r"[0-9a-f]{32}")
_POLL_INTERVAL = 0.05
_LONGEST_TEXT = 2000

Message = dict[str, str]


class Exchange:
    """A key is deleted by its reader, so a finished check leaves none behind."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.id, self.peer_id = uuid.uuid4().hex, ""
        self._store, self._timeout = store, timeout

    @property
    def rank(self) -> int:
        return int(self.id > self.peer_id)

    def read(self, key: str) -> bytes | None:
        value: bytes = self._store.compare_set(key, _NO_VALUE, _NO_VALUE)
        return None if value == _NO_VALUE.encode() else value

    def find_peer(self) -> None:
        """Raises TimeoutError. A doctor that was killed is never chosen, since it greets nobody."""
        greeted: set[str] = set()

        def greet(other: str) -> None:
            if other not in greeted:
                greeted.add(other)
                self._store.set(self._key(other, "greeting"), self.id)

        def is_greeted() -> bool:
            seeker = self._read_id(_SEEKER)
            if seeker != self.id:
                if seeker:
                    greet(seeker)
                self._store.set(_SEEKER, self.id)
            self.peer_id = self._read_id(self._key(self.id, "greeting"))
            return bool(self.peer_id)

        try:
            self._until(is_greeted, "no other doctor came")
            greet(self.peer_id)
            self.swap("met", {})  # After this, neither writes the keys below again.
        finally:
            with contextlib.suppress(OSError, RuntimeError):  # The store may be what has failed.
                self._store.delete_key(_SEEKER)
                for each in greeted | {self.id}:
                    self._store.delete_key(self._key(each, "greeting"))

    def send(self, step: str, message: Message) -> None:
        self._store.set(self._key(self.peer_id, step), json.dumps(message))

    def peek(self, step: str) -> Message | None:
        """The other doctor's message, if it has come. Its text is safe to print."""
        if (data := self.read(self._key(self.id, step))) is None:
            return None
        message = json.loads(data)
        if not isinstance(message, dict):
            raise ValueError("the other doctor's message is malformed")
        return {name: printable(str(text)) for name, text in message.items()}

    def swap(self, step: str, message: Message) -> Message:
        """Sends `message`, and returns the other doctor's. Raises TimeoutError."""
        self.send(step, message)
        self._until(lambda: self.peek(step) is not None, "the other doctor did not answer")
        answer = self.peek(step) or {}
        self._store.delete_key(self._key(self.id, step))
        return answer

    def await_reader(self, step: str) -> None:
        """Waits until the other doctor has read a message, and so needs the store no more."""
        key = self._key(self.peer_id, step)
        self._until(lambda: self.read(key) is None, "the other doctor did not finish")

    def _key(self, reader: str, step: str) -> str:
        return f"{_PREFIX}{reader}/{step}"

    def _read_id(self, key: str) -> str:
        text = (self.read(key) or b"").decode(errors="replace")
        return text if _ID.fullmatch(text) else ""

    def _until(self, condition: Callable[[], bool], failure: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not condition():
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{failure} within {self._timeout:g} s")
            time.sleep(_POLL_INTERVAL)


def printable(text: str) -> str:
    """Anyone who reaches the store can write to it, and could inject escape codes or lines."""
    return escape(text[:_LONGEST_TEXT])
