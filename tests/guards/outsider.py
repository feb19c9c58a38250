"""What a process outside a world can learn from its store, and say at its doors."""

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

from harness import PATIENCE, client_of, until

SECRET = "correct horse battery staple"
RECORD = "multiworld/world/w"
JOIN, WATCH, LINK = range(3)
ACCEPTED, UNKNOWN, WRONG_SECRET, FORMED = range(4)
FORMING, WHOLE = range(2)
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def become_nobody():
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def sums_up(world):
    dist.all_reduce(tensor := torch.ones(1), group=world.group)
    return tensor.item() == world.size and world.error is None


def sized(data):
    return struct.pack("<I", len(data)) + data


class Card(NamedTuple):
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
    # Any compare_set of the missing key, which is how members read it, ends a get with no bytes.
    return until(lambda: (record := store.get(RECORD))[2:3] == bytes([state]) and record)


def founder_at(address):
    return Card(*struct.unpack("<3xQ13xH", record_at(address, FORMING)))


def members_at(address):
    record, cards = record_at(address, WHOLE), []
    at, layout = struct.calcsize("<HBIQBiQi"), struct.Struct("<QQ8x13xHxI")
    while at < len(record):
        member, process, port, note = layout.unpack_from(record, at)
        cards.append(Card(member, port, process))
        at += layout.size + note
    return cards


def connect(door):
    if isinstance(door, tuple):
        return socket.create_connection(door, PATIENCE)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(door)
    connection.settimeout(PATIENCE)
    return connection


def next_frame(connection):
    """None once the other end has hung up."""
    with contextlib.suppress(ConnectionError):
        if prefix := connection.recv(4, socket.MSG_WAITALL):
            return connection.recv(int.from_bytes(prefix, "little"), socket.MSG_WAITALL)
    return None


def say(connection, data):
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)


def hello(purpose, to, claimed=1, lane=0):
    fields = struct.pack("<QQQBI", 0, claimed, to, lane, 0) + os.urandom(16)
    return b"mwld" + struct.pack("<HB", 1, purpose) + sized(b"w") + fields


def handshake(connection, greeting, secret, then=b""):
    """The verdict, or None for a hang-up. `then` follows the proof without waiting for it."""
    say(connection, sized(greeting))
    if (challenge := next_frame(connection)) is None:
        return None
    door = connection.getpeername()
    if isinstance(door, tuple):
        place = sized(door[0].encode()) + struct.pack("<H", door[1])
    else:
        place = struct.pack("<H", socket.AF_UNIX) + door
    signed = b"".join(map(sized, (b"dialer", place, greeting, challenge)))
    say(connection, sized(hmac.digest(key_for(secret), signed, "sha256")) + then)
    return (verdict := next_frame(connection)) and verdict[0]


def key_for(secret):
    return hmac.digest(hashlib.sha256(b"multiworld secret").digest(), secret.encode(), "sha256")
