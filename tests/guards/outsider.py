"""Acts as a process outside a world: reads the world's record and connects to its listeners."""

import contextlib
import hashlib
import hmac
import os
import socket
import struct
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from harness import HANG_TIMEOUT, client_of, until

SECRET = "correct horse battery staple"
RECORD = "multiworld/world/w"
JOIN, WATCH, LINK = range(3)
ACCEPTED, UNKNOWN, WRONG_SECRET, FORMED = range(4)
RECORD_FORMING, RECORD_FORMED = range(2)
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def become_nobody():
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def all_reduce_works(world):
    dist.all_reduce(tensor := torch.ones(1), group=world.group)
    return tensor.item() == world.size and world.error is None


def sized(data):
    return struct.pack("<I", len(data)) + data


class MemberInfo(NamedTuple):
    id: int
    port: int
    process: int = 0

    @property
    def tcp(self):
        return "127.0.0.1", self.port

    @property
    def unix(self):
        return f"\0multiworld/{self.process:x}".encode()


def record_at(address, state):
    store = client_of(address)
    # Members read the key with compare_set. While the key is missing, that wakes a blocked get,
    # which then returns no bytes, so retry.
    return until(lambda: (record := store.get(RECORD))[2:3] == bytes([state]) and record)


def bootstrap_root_at(address):
    return MemberInfo(*struct.unpack_from("<3xQ13xH", record_at(address, RECORD_FORMING)))


def members_at(address):
    record, infos = record_at(address, RECORD_FORMED), []
    at, layout = struct.calcsize("<HBIQBiQi"), struct.Struct("<QQ8x13xHxI")
    for _ in range(struct.unpack_from("<i", record, at - 4)[0]):
        member, process, port, metadata_size = layout.unpack_from(record, at)
        infos.append(MemberInfo(member, port, process))
        at += layout.size + metadata_size
    return infos


def connect(endpoint):
    if isinstance(endpoint, tuple):
        return socket.create_connection(endpoint, HANG_TIMEOUT)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(endpoint)
    connection.settimeout(HANG_TIMEOUT)
    return connection


def next_frame(connection):
    """Returns None once the peer has closed the connection."""
    with contextlib.suppress(ConnectionError):
        if prefix := connection.recv(4, socket.MSG_WAITALL):
            return connection.recv(int.from_bytes(prefix, "little"), socket.MSG_WAITALL)
    return None


def send(connection, data):
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)


def hello(purpose, to, claimed=1, lane=0):
    fields = struct.pack("<QQQBI", 0, claimed, to, lane, 0) + os.urandom(16)
    return b"mwld" + struct.pack("<HB", 2, purpose) + sized(b"w") + fields


def handshake(connection, hello_frame, secret, then=b""):
    """Returns the status, or None on a disconnect. `then` is sent right behind the HMAC."""
    send(connection, sized(hello_frame))
    if (challenge := next_frame(connection)) is None:
        return None
    endpoint = connection.getpeername()
    if isinstance(endpoint, tuple):
        location = sized(endpoint[0].encode()) + struct.pack("<H", endpoint[1])
    else:
        location = struct.pack("<H", socket.AF_UNIX) + endpoint
    signed = b"".join(map(sized, (b"dialer", location, hello_frame, challenge)))
    send(connection, sized(hmac.digest(key_for(secret), signed, "sha256")) + then)
    return (status := next_frame(connection)) and status[0]


def key_for(secret):
    return hmac.digest(hashlib.sha256(b"multiworld secret").digest(), secret.encode(), "sha256")
