"""Reads and writes the keys under a prefix. Each write is applied at most once.

A client that loses an answer cannot tell whether etcd applied the write, and a member that was
paused may still apply it much later. So a write's transaction also records its outcome in a key of
its own, the *receipt*, and does nothing but read that receipt if it exists. Every copy of the
request then gets the first one's outcome. Receipts expire with a lease, and etcd rejects a
transaction whose lease has expired, so a copy that outlasts its receipt does nothing either.
"""

import base64
import math
import time
import uuid
from typing import NamedTuple

from multiworld._etcd.address import Address, Credentials
from multiworld._etcd.cluster import RETRY_TIMEOUT, Cluster, RefusedError, UnavailableError
from multiworld._etcd.connections import Message

_RECEIPTS = "multiworld/receipt/"
_APPLIED, _NOT_APPLIED = b"1", b"0"

# New writes use a lease only at first, so that it outlasts the time for which they are repeated.
_LEASE_USE = RETRY_TIMEOUT
_LEASE_TTL = int(4 * RETRY_TIMEOUT)


class Entry(NamedTuple):
    value: bytes | None  # None if the key is missing.
    revision: int  # Etcd's revision at the key's last change, or 0 if the key is missing.


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _entry_in(answer: Message) -> Entry:
    """The gateway omits every field that is empty, zero or false."""
    for found in answer.get("kvs", ()):
        return Entry(base64.b64decode(found.get("value", "")), int(found["mod_revision"]))
    return Entry(None, 0)


class Keys:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._address = address
        self._prefix = f"/{address.prefix}/".encode()
        self._cluster = Cluster(address, credentials)
        self._lease = "", -math.inf  # Its id, and when new writes stop using it.

    def read(self, key: str, deadline: float = math.inf) -> Entry:
        """Etcd's reads are linearizable by default: no member returns an outdated value."""
        return _entry_in(self._cluster.call("kv/range", {"key": self._name(key)}, deadline))

    def names(self) -> list[str]:
        end = self._prefix[:-1] + b"0"  # The byte after "/".
        request = {"key": _encode(self._prefix), "range_end": _encode(end), "keys_only": True}
        names = (
            base64.b64decode(found["key"]).removeprefix(self._prefix).decode(errors="replace")
            for found in self._cluster.call("kv/range", request).get("kvs", ())
        )
        # A store with a longer prefix has its receipts under this prefix too.
        return [name for name in names if f"/{_RECEIPTS}" not in f"/{name}"]

    def write(self, key: str, revision: int, value: bytes | None) -> bool:
        """Sets the key, or deletes it for None, if it is at `revision`. Returns whether it was."""
        name, receipt = self._name(key), self._name(_RECEIPTS + uuid.uuid4().hex)
        lease = self._current_lease()

        def is_at(key: str, revision: int) -> Message:
            return {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}

        def record(outcome: bytes) -> Message:
            return {"request_put": {"key": receipt, "value": _encode(outcome), "lease": lease}}

        change = (
            {"request_delete_range": {"key": name}}
            if value is None
            else {"request_put": {"key": name, "value": _encode(value)}}
        )
        attempt = {
            "compare": [is_at(name, revision)],
            "success": [change, record(_APPLIED)],
            "failure": [record(_NOT_APPLIED)],
        }
        read_receipt = {"request_range": {"key": receipt}}
        transaction = {
            "compare": [is_at(receipt, 0)],
            "success": [{"request_txn": attempt}, read_receipt],
            "failure": [read_receipt],
        }
        try:
            answer = self._cluster.call("kv/txn", transaction)
        except RefusedError as error:
            if "lease not found" not in str(error):
                raise
            self._lease = "", -math.inf
            raise UnavailableError(
                f"{self._address} no longer knows whether it applied a write to {key!r}"
            ) from None
        return _entry_in(answer["responses"][-1]["response_range"]).value == _APPLIED

    def _name(self, key: str) -> str:
        return _encode(self._prefix + key.encode())

    def _current_lease(self) -> str:
        lease, end = self._lease
        if (now := time.monotonic()) >= end:
            lease = self._cluster.call("lease/grant", {"TTL": _LEASE_TTL})["ID"]
            self._lease = lease, now + _LEASE_USE
        return lease
