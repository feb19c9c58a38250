"""Acts as rank 1 of a world in plain Python, and records every byte that a real rank 0 sends.

The peer uses no library code, so its side of the protocol cannot drift. The recorded lines are
pinned in conversation.txt.
"""

import asyncio
import hashlib
import hmac
import socket
import struct

import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, client_of, until

SECRET = "secret"
KEY = hmac.digest(hashlib.sha256(b"multiworld secret").digest(), SECRET.encode(), "sha256")
PREAMBLE = b"mwld\2\0"
JOIN, WATCH, LINK = range(3)
OWN_ID = 0x2121212121212121
BOOTSTRAP_HEARTBEAT, HEARTBEAT = b"\4", b"\3"
LARGE = 2**20 + 1  # Too large to be sent before its receive is posted.

# The type, dtype, tag, number and size of a point-to-point message.
FRAME = struct.Struct("<BB2xiQQ")
EAGER, RTS, CTS, DATA = range(4)
# The kind, dtype, reduction, root, elements, hash of splits, number and size of a collective.
HEADER = struct.Struct("<BBBxiQQQQ")

PAYLOAD = {
    "constants": (None, True, False),
    "numbers": [-2, 2**70, 0.5, 1 + 2j],
    7: ("caf\xe9", b"\xff"),
    "tensors": [torch.tensor([[1, 2]], dtype=torch.int16), torch.empty(0, 3, dtype=torch.bfloat16)],
    "long enough for a tail": "x" * 300,
}


def real_member(address):
    world = mw.create_world(
        "w", 0, 2, address, transport="tcp", secret=SECRET, heartbeat_timeout=60, label="zero"
    )
    dist.all_reduce(total := torch.tensor([1.0, 2.0]), group=world.group)
    assert total.tolist() == [11, 22]
    dist.send(torch.tensor([5], dtype=torch.int32), group=world.group, group_dst=1, tag=9)
    dist.send(torch.zeros(LARGE, dtype=torch.uint8), group=world.group, group_dst=1, tag=10)

    async def send_and_receive():
        channel = mw.Channel(world, 1)
        await channel.send(PAYLOAD)
        return await channel.recv()

    assert repr(asyncio.run(send_and_receive())) == repr(PAYLOAD)
    world.abort("a drill")
    world.regroup()


def sized(data):
    return struct.pack("<I", len(data)) + data


class Connection:
    def __init__(self, connected):
        self.socket = connected
        connected.settimeout(HANG_TIMEOUT)

    def read(self, count):
        data = b""
        while len(data) < count:
            data += (piece := self.socket.recv(count - len(data)))
            assert piece, "the member hung up"
        return data

    def receive(self, skipping=None):
        while (frame := self.read(int.from_bytes(self.read(4), "little"))) == skipping:
            pass
        return frame

    def send(self, frame):
        self.socket.sendall(sized(frame))


def signature(role, port, hello, challenge):
    address = sized(b"127.0.0.1") + struct.pack("<H", port)
    return hmac.digest(KEY, b"".join(map(sized, (role, address, hello, challenge))), "sha256")


class ScriptedPeer:
    def __init__(self, address, pid):
        self._pid = pid  # Of rank 0.
        self._store = client_of(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(HANG_TIMEOUT)
        self._port = self._listener.getsockname()[1]
        self._connections = []
        self._random = {}  # Bytes that differ from run to run, by name.
        self._lines = []

    def run(self):
        """Returns a line of text for each thing that rank 0 sent or stored."""
        self._bootstrap()
        watching = self._watch_each_other()
        self._reduce()
        self._exchange_messages()
        self._log("news of an abort", watching.receive(HEARTBEAT))
        self._log("watch of a member", self._watched.receive())
        self._log("mail", self._watched.receive())
        for connection in self._listener, *(each.socket for each in self._connections):
            connection.close()
        return self._lines

    def _log(self, what, data):
        pieces = [data]
        for name, value in self._random.items():
            pieces = [part for piece in pieces for part in _replaced(piece, value, f"<{name}>")]
        text = "".join(each.hex() if isinstance(each, bytes) else each for each in pieces)
        self._lines.append(f"{what}: {text}")

    def _record(self, state):
        def read():
            record = self._store.compare_set("multiworld/world/w", "none", "none")
            return record[2] == state and record

        return until(read)

    def _connect(self, purpose):
        connection = Connection(socket.create_connection(("127.0.0.1", self._their_port)))
        self._connections.append(connection)
        fields = struct.pack("<QQQBI", 0, OWN_ID, self._their_id, 0, 0)
        connection.send(hello := PREAMBLE + bytes([purpose]) + sized(b"w") + fields + bytes(16))
        opening = self._their_port, hello, connection.receive()
        assert opening[2].startswith(PREAMBLE)
        connection.send(signature(b"dialer", *opening))
        assert connection.receive() == b"\0" + signature(b"\0", *opening)
        return connection

    def _accept(self, what):
        connection = Connection(self._listener.accept()[0])
        self._connections.append(connection)
        opening = self._port, connection.receive(), PREAMBLE + bytes(16)
        self._log(what, opening[1][:-16])  # The rest is a nonce.
        connection.send(opening[2])
        assert connection.receive() == signature(b"dialer", *opening)
        connection.send(b"\0" + signature(b"\0", *opening))
        return connection

    def _bootstrap(self):
        forming = self._record(0)
        self._their_id, self._their_port = struct.unpack_from("<3xQ13xH", forming)
        own_address = sized(b"127.0.0.1") + struct.pack("<H", self._port)
        self._random = {
            "id": forming[3:11],
            "address": forming[11:26],
            "peer's address": own_address,
            "host name and pid": sized(socket.gethostname().encode())
            + struct.pack("<I", self._pid),
        }
        self._log("forming record", forming)

        connection = self._connect(JOIN)
        member_info = struct.pack("<QQQ", OWN_ID, 0x22, 0x23) + own_address + b"\0" + sized(b"")
        member_info += sized(b"one") + sized(b"h") + struct.pack("<I", 0x24)
        stated = struct.pack("<i??", 0, False, False)  # Neither max_size nor keep_ranks.
        connection.send(struct.pack("<Bii?B", 0, 1, 2, False, 0) + member_info + stated)
        welcome = connection.receive(BOOTSTRAP_HEARTBEAT)
        self._random |= {"process": welcome[34:42], "host": welcome[42:50]}
        self._log("welcome", welcome)

    def _watch_each_other(self):
        self._watched = self._accept("hello of a watch")
        watch = self._watched.receive()
        self._log("watch of an epoch", watch)
        empty_gossip = struct.pack("<Q?I?II", self._their_id, False, 0, False, 0, 0)
        self._watched.send(b"\4" + watch[1:9] + sized(empty_gossip))

        watching = self._connect(WATCH)
        watching.send(struct.pack("<BQQQQq", 0, 0x31, self._their_id, 0, OWN_ID, 10**9))
        assert watching.receive() == HEARTBEAT
        self._log("first news", watching.receive(HEARTBEAT))
        self._log("formed record", self._record(1))
        return watching

    def _reduce(self):
        link = self._accept("hello of a link for collectives")
        header = link.read(HEADER.size)
        self._log("all_reduce", header + link.read(HEADER.unpack(header)[-1]))
        link.socket.sendall(header + struct.pack("<2f", 10, 20))

    def _exchange_messages(self):
        link = self._accept("hello of a link for messages")

        def small_message(what):
            frame = link.read(FRAME.size)
            self._log(what, message := frame + link.read(FRAME.unpack(frame)[-1]))
            return message

        small_message("small message")
        self._log("offer", offer := link.read(FRAME.size))
        link.socket.sendall(bytes([CTS]) + offer[1:])
        self._log("frame of a large message", link.read(FRAME.size))
        assert link.read(LARGE) == bytes(LARGE)
        payload = [small_message(f"payload's {part}") for part in ("head", "tail", "tensor")]
        link.socket.sendall(b"".join(payload))


def _replaced(piece, value, name):
    if isinstance(piece, str):
        return [piece]
    return [each for part in piece.split(value) for each in (name, part)][1:]
