"""A `dist.Store` on etcd, with the semantics of torch's `TCPStore`."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from multiworld._etcd.address import Address, Credentials
from multiworld._etcd.cluster import WARNING_DELAY, UnavailableError
from multiworld._etcd.keys import Keys
from multiworld._extension import C

# A wait polls at a tenth of the time that it has waited, within these bounds.
_SHORTEST_POLL, _LONGEST_POLL = 0.005, 0.2


def _bytes(value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError(f"a store's value must be str or bytes, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else bytes(value)


def _is_closing_record(key: str, value: bytes) -> bool:
    record = C.describe_record(value) if C.RECORD_PREFIX in key else None
    return record is not None and record["state"] == "closing"


class EtcdStore(dist.Store):
    """Any thread may call it. If a write raises, it may or may not have been applied."""

    timeout: timedelta  # A property of the base class, which torch's type stubs omit.

    def __init__(self, address: Address, credentials: Credentials) -> None:
        super().__init__()
        self._address = address
        self._keys = Keys(address, credentials)
        # The "closing" records that threads have written and will delete, by thread and key.
        self._closing: dict[tuple[int, str], bytes] = {}

    def __repr__(self) -> str:
        return f"<EtcdStore {self._address}>"

    def _multiworld_service(self) -> list[str]:
        """Tells the core that no member hosts this store, and gives its address and its hosts."""
        return [str(self._address), *(host for host, _ in self._address.endpoints)]

    def _multiworld_peek(self, key: str) -> bytes:
        """The read of the core's periodic check, which gives up once an outage needs a warning."""
        return self._keys.read(key, time.monotonic() + WARNING_DELAY).value or b""

    def set(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda _: _bytes(value))

    def append(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda old: (old or b"") + _bytes(value))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        expected, desired = _bytes(expected_value), _bytes(desired_value)
        _, new = self._update(key, lambda old: desired if (old or b"") == expected else old)
        caller = threading.get_ident(), key
        if new == desired and _is_closing_record(key, desired):
            self._closing[caller] = desired
        elif self._closing.get(caller) != new:
            self._closing.pop(caller, None)
        return expected if new is None else new

    def add(self, key: str, value: int) -> int:
        _, new = self._update(key, lambda old: b"%d" % (int(old or 0) + value))
        return int(new or 0)

    def delete_key(self, key: str) -> bool:
        """A thread that has set a world's record to "closing" deletes only that value.

        The next world of that name waits just a second before it replaces such a record, and moving
        to another member of etcd takes longer. `dist.Store` has no compare-and-delete for this.
        """
        closing = self._closing.pop((threading.get_ident(), key), None)
        old, new = self._update(key, lambda old: None if closing in (None, old) else old)
        return old != new

    def get(self, key: str) -> bytes:
        return self._wait_for([key], self.timeout)[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._wait_for(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: list[str]) -> bool:
        return all(self._keys.read(key).value is not None for key in keys)

    def list_keys(self) -> list[str]:
        return self._keys.names()

    def num_keys(self) -> int:
        return len(self._keys.names())

    def clone(self) -> "EtcdStore":
        return self

    # The names by which torch's C++ calls these methods.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _update(
        self, key: str, change: Callable[[bytes | None], bytes | None]
    ) -> tuple[bytes | None, bytes | None]:
        """Changes a value atomically, and returns the old and the new one. None is no value."""
        while True:
            old, revision = self._keys.read(key)
            new = change(old)
            if new == old or self._keys.write(key, revision, new):
                return old, new

    def _wait_for(self, keys: Sequence[str], timeout: timedelta) -> list[bytes]:
        start = time.monotonic()
        deadline = start + (timeout.total_seconds() or math.inf)  # In c10d, zero means no limit.
        values: list[bytes] = []
        while len(values) < len(keys):
            key, problem = keys[len(values)], f"it is not in {self._address}"
            try:
                if (value := self._keys.read(key, deadline).value) is not None:
                    values.append(value)
                    continue
            except UnavailableError as error:
                problem = str(error)
            if (now := time.monotonic()) >= deadline:
                raise dist.DistStoreError(f"Timeout waiting for key {key!r}: {problem}")
            time.sleep(min(max((now - start) / 10, _SHORTEST_POLL), _LONGEST_POLL))
        return values
