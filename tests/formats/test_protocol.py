"""Pins what a member sends, and replays what release 0.3.0 sent, which must be refused by name.

After a deliberate change to the protocol, `python -m formats.test_protocol` rewrites the pin.
"""

import asyncio
import contextlib
import json
import logging.handlers
import os
import queue
import socket
import struct
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld import serving

from formats import samples
from formats.scripted_peer import PREAMBLE, Connection, sized
from harness import HANG_TIMEOUT, Cluster, until

CONVERSATION = Path(__file__).parent / "conversation.txt"
RECORD = "multiworld/world/w"
REFUSAL = "incompatible release of multiworld: it speaks protocol 1 (multiworld 0.3.0) and this"


def recorded(what, **values):
    """What release 0.3.0 sent or stored, with `values` for the parts that vary between runs."""
    lines = (samples.STORED / "conversation.txt").read_text().splitlines()
    text = dict(line.split(": ") for line in lines)[what].replace("peer's ", "")
    for name, value in values.items():
        text = text.replace(f"<{name}>", value.hex())
    return bytes.fromhex(text)


def read_record(address):
    return mw.connect_store(address).compare_set(RECORD, "none", "none")


def follow_log():
    """Returns a function that waits for this process's next log line."""
    records = queue.SimpleQueue()
    logging.getLogger("multiworld").addHandler(logging.handlers.QueueHandler(records))
    logging.getLogger("multiworld").setLevel(logging.INFO)
    return lambda: records.get(timeout=HANG_TIMEOUT).getMessage()


def dial_as_0_3_0(member_id, port):
    """The member must give its version, from which that release makes its error, and hang up."""
    hello = recorded("hello of a watch", id=bytes(8)).replace(b"\x21" * 8, member_id)
    with socket.create_connection(("127.0.0.1", port)) as connected:
        connection = Connection(connected)
        connection.send(hello + bytes(16))
        assert connection.receive().startswith(PREAMBLE)
        assert connected.recv(1) == b""


def test_a_member_sends_the_pinned_bytes(cluster):
    assert samples.conversation(cluster) == CONVERSATION.read_text().splitlines()


def test_the_pinned_payload_is_that_of_release_0_3_0():
    pinned = dict(line.split(": ") for line in CONVERSATION.read_text().splitlines())
    for part in "head", "tail", "tensor":
        assert bytes.fromhex(pinned[f"payload's {part}"]) == recorded(f"payload's {part}")


def listen_as_0_3_0(state):
    """Answers every hello as that release would, and returns its world's record."""

    def answer(listener):
        preamble = recorded("hello of a watch", id=bytes(8))[: len(PREAMBLE)]
        while True:
            with listener.accept()[0] as connected, contextlib.suppress(OSError):
                connected.recv(1024)
                connected.sendall(sized(preamble + bytes(16)))

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=answer, args=(listener,), daemon=True).start()
    address = sized(b"127.0.0.1") + struct.pack("<H", listener.getsockname()[1])
    ids = dict.fromkeys(("id", "process", "host"), b"\7" * 8)
    return recorded(f"{state} record", address=address, **ids)


def test_a_client_names_the_release_of_a_worker_that_it_cannot_use(cluster, store):
    async def main():
        next_line, shared = follow_log(), mw.connect_store(store)
        record = json.loads((samples.STORED / "serving.json").read_text())
        async with serving.Client("p", store) as client:
            until(lambda: shared.check([samples.SERVING_KEY]))
            (own,) = json.loads(shared.get(samples.SERVING_KEY))["members"]
            (worker,) = record["members"]
            worker[1], worker[3] = 0, time.time()  # It is now a live worker of the first stage.
            shared.set(
                f"multiworld/world/serving/p/{own[0]}-{worker[0]}", listen_as_0_3_0("forming")
            )
            shared.set(samples.SERVING_KEY, json.dumps(record | {"members": [own, worker]}))
            while "cannot connect to a replica" not in await asyncio.to_thread(next_line):
                pass
            with pytest.raises(serving.DeadlineError) as caught:
                await client.call(None, timeout=0.01)
        return str(caught.value)

    assert REFUSAL in cluster.start(lambda: asyncio.run(main())).result()


@pytest.mark.parametrize("state", ["forming", "formed"])
def test_a_world_of_release_0_3_0_is_refused_and_keeps_its_record(cluster, store, state):
    def main():
        record = listen_as_0_3_0(state)
        mw.connect_store(store).set(RECORD, record)
        for join in (
            lambda: mw.create_world("w", 0, 2, store),
            lambda: mw.create_world("w", 1, 2, store),
            lambda: mw.join_world("w", store),
            lambda: mw.join_world("w", store, initial_size=1),
        ):
            with pytest.raises(mw.JoinError) as caught:
                join()
            assert REFUSAL in str(caught.value)
            assert read_record(store) == record

    cluster.start(main).result()


def test_a_live_world_warns_once_of_release_0_3_0_and_goes_on(cluster, store):
    def main():
        next_line = follow_log()
        world = mw.join_world("w", store, initial_size=1)
        record = until(lambda: (found := read_record(store))[2] == 1 and found)
        member_id, port = struct.unpack_from("<32x8s16x13xH", record)
        for claimed in bytes(8), member_id, member_id:
            dial_as_0_3_0(claimed, port)
        dist.all_reduce(torch.ones(1), group=world.group)
        assert (world.error, world.waiting, read_record(store)) == (None, 0, record)

        world.abort("this line comes last")
        lines = []
        while "comes last" not in (line := next_line()):
            lines.append(line)
        return lines

    (line,) = cluster.start(main).result()
    assert line.startswith(f"world 'w' refused a process that runs an {REFUSAL}")


def test_a_root_says_that_it_has_refused_release_0_3_0(cluster, store):
    def main():
        next_line = follow_log()
        threading.Thread(target=mw.create_world, args=("w", 0, 2, store), daemon=True).start()
        record = until(lambda: (found := read_record(store)) != b"none" and found)
        dial_as_0_3_0(*struct.unpack_from("<3x8s13xH", record))
        waiting = f"rank 1 did not come yet; this member refused a process that runs an {REFUSAL}"
        while waiting not in next_line():
            pass

    cluster.start(main).result()


if __name__ == "__main__":
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    with contextlib.closing(Cluster()) as processes:
        CONVERSATION.write_text("\n".join(samples.conversation(processes)) + "\n")
