"""Garbage, idle connections, connection floods and other users at a world's listeners."""

import collections
import contextlib
import os
import random
import resource
import socket
import struct
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli.store import start_server
from multiworld._core.store import parse_address

from guards import outsider
from guards.outsider import SECRET, WATCH, all_reduce_works, connect, handshake, hello, send, sized
from harness import HANG_TIMEOUT, Flags, client_of, free_address, memory, results, until

MAX_CONNECTIONS = 5000
STORE_PING = struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 0)


def with_few_descriptors():
    room = len(os.listdir("/proc/self/fd")) + 64
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))


def flood(endpoints, payloads, started, over):
    """Sends each of `payloads` in turn on a new connection, and keeps 300 connections open."""
    held = collections.deque()
    for count in range(MAX_CONNECTIONS):
        if count == 300:
            started.set()
        if over.is_set():
            return
        try:
            held.append(connect(endpoints[count % len(endpoints)]))
        except ConnectionError:
            return  # The listeners close when the world ends.
        send(held[-1], payloads[count // len(endpoints) % len(payloads)])
        if len(held) > 300:
            # A reset leaves no port in TIME_WAIT.
            held[0].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            held.popleft().close()
    over.wait()


def test_stray_bytes_end_only_their_own_connection(start_pair):
    pair, rng = start_pair(), random.Random(1)
    hello_frame = hello(WATCH, pair.infos[0].id)
    strays = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, bytes(2**20), sized(hello_frame) * 3]
    strays += [
        sized(hello_frame[:size]) + sized(bytes(32)) for size in range(0, len(hello_frame), 5)
    ]
    strays += [sized(rng.randbytes(size)) * 2 for size in (1, 6, 1024, 1025)]
    for endpoint in (pair.infos[0].tcp, pair.infos[0].unix):
        for stray in strays:
            with connect(endpoint) as connection:
                send(connection, stray)
                until(lambda: outsider.next_frame(connection) is None)
    pair.finish()


def test_stray_bytes_at_the_store_that_rank_0_hosts_harm_no_world(start_pair):
    pair = start_pair()
    host, port = pair.address.split(":")
    client = struct.pack("<BI", 0, 0x3C85F7CE)
    bad_lengths = [client + bytes([query]) + b"\xff" * 32 for query in (1, 2, 3)]
    for stray in (b"GET / HTTP/1.1\r\n\r\n", bytes(64), *bad_lengths):
        with connect((host, int(port))) as connection:
            send(connection, stray)
            connection.shutdown(socket.SHUT_WR)
            assert outsider.next_frame(connection) is None
    assert outsider.members_at(pair.address) == pair.infos
    pair.finish()


@pytest.mark.parametrize("sends_hello", [False, True], ids=["silent", "with-hellos"])
def test_a_flood_keeps_no_link_from_opening(cluster, start_pair, transport, sends_hello):
    pair, started, over = start_pair(with_few_descriptors, transport=transport), Flags(), Flags()
    endpoints = [info.tcp for info in pair.infos]
    endpoints += [info.unix for info in pair.infos if transport == "auto"]
    payloads = [sized(hello(WATCH, pair.infos[0].id))] if sends_hello else [b"", b"\x20\0"]
    flooder = cluster.start(flood, endpoints, payloads, started, over)
    started.wait()
    assert pair.finish() == {"shm" if transport == "auto" else "tcp"}
    over.set()
    flooder.result()


@pytest.mark.parametrize("payload", [b"", STORE_PING], ids=["silent", "answered"])
@pytest.mark.parametrize("way", ["create_world", "init_process_group"])
def test_a_flood_at_the_store_that_rank_0_hosts_breaks_no_world(cluster, caplog, way, payload):
    address, formed, full, done = free_address(), Flags(2), Flags(), Flags(2)
    started, over = Flags(), Flags()

    def has_no_descriptor():
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            return True
        return False

    def main(rank):
        with_few_descriptors()
        if way == "create_world":
            group, store = mw.create_world("w", rank, 2, address).group, client_of(address)
        else:
            # With a server of the test's own, since torch's would listen on every address.
            store = start_server(*endpoint)[0] if rank == 0 else until(try_connect)
            dist.init_process_group("multiworld", store=store, rank=rank, world_size=2)
            group = dist.group.WORLD
        store.set("kept", "1")
        formed.set(rank)
        if rank == 0:
            until(has_no_descriptor)
            full.set()
        full.wait()

        # Links open on first use, and a regroup replaces them.
        world = mw.world_of(group)
        for _ in range(3):
            assert all_reduce_works(world)
            (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank, group)
            rounds[world.epoch].barrier(rank)
            world.abort() if rank == 0 else until(lambda: world.error)
            time.sleep(0.11)  # A store that has been quiet for this long is probed before its use.
            world.regroup()
        assert store.get("kept") == b"1"
        until(lambda: rank or "run out of descriptors" in caplog.text)
        done.barrier(rank)
        return world.size

    def try_connect():
        with contextlib.suppress(ConnectionError):
            return mw.connect_store(address)

    endpoint, rounds = parse_address(address), [Flags(2) for _ in range(3)]
    members = cluster.start_ranks(main, 2)
    formed.wait()
    cluster.start(flood, [endpoint], [payload], started, over)
    assert results(members) == [2, 2]


def test_a_flood_keeps_no_world_from_forming(cluster):
    address, started, over = free_address(), Flags(), Flags()

    def main(rank):
        with_few_descriptors()
        with mw.create_world("w", rank, 4, address, secret=SECRET) as world:
            return all_reduce_works(world)

    members = [cluster.start(main, 0)]
    root = outsider.bootstrap_root_at(address)
    payloads = [b"", sized(hello(outsider.JOIN, root.id))]
    flooder = cluster.start(flood, [root.tcp], payloads, started, over)
    started.wait()
    members += [cluster.start(main, rank) for rank in (1, 2, 3)]
    assert results(members) == [True] * 4
    over.set()
    flooder.result()


def test_a_member_keeps_reconnecting_to_an_overloaded_listener(cluster):
    address = cluster.start_store()
    with socket.create_server(("127.0.0.1", 0)) as overloaded:
        record = struct.pack("<HBQ", 1, 0, 7) + sized(b"127.0.0.1")
        client_of(address).set(
            outsider.RECORD, record + struct.pack("<H", overloaded.getsockname()[1])
        )
        cluster.start(lambda: mw.create_world("w", 0, 2, address, heartbeat_timeout=60))
        overloaded.settimeout(HANG_TIMEOUT)
        for _ in range(20):
            with overloaded.accept()[0] as connection:
                connection.sendall(sized(outsider.next_frame(connection)[:6]))
        assert outsider.bootstrap_root_at(address).id == 7
        overloaded.shutdown(socket.SHUT_RDWR)
    until(lambda: outsider.bootstrap_root_at(address).id != 7)


def test_a_length_prefix_alone_allocates_no_memory(cluster):
    address, ready, done = free_address(), Flags(2), Flags()

    def main():
        with mw.create_world("w", 0, 1, address):
            before = memory()
            ready.barrier(0)
            done.wait()
            return memory() - before

    member = cluster.start(main)
    ready.barrier(1)
    (info,) = outsider.members_at(address)
    with contextlib.ExitStack() as held:
        for _ in range(9):  # A finished handshake shows that the previous length prefix was read.
            connection = held.enter_context(connect(info.tcp))
            assert handshake(connection, hello(WATCH, info.id), "") == outsider.ACCEPTED
            connection.sendall(struct.pack("<I", 2**26))
        done.set()
        assert member.result() < 2**24


@outsider.needs_root
def test_another_user_cannot_reach_shared_memory_even_with_the_secret(cluster, start_pair):
    named = set(os.listdir("/dev/shm"))
    pair = start_pair()
    process = Path(f"/proc/{pair.members[0].process.pid}")
    rings = [line for line in (process / "maps").read_text().splitlines() if "multiworld (" in line]
    assert rings
    assert not any("multiworld" in name for name in set(os.listdir("/dev/shm")) - named)

    def access_as_nobody():
        outsider.become_nobody()
        with connect(pair.infos[0].unix) as connection:
            assert handshake(connection, hello(WATCH, pair.infos[0].id), SECRET) is None
        for path in ("mem", "fd", f"map_files/{rings[0].split()[0]}"):
            with pytest.raises(PermissionError):
                os.open(process / path, os.O_RDONLY)

    cluster.start(access_as_nobody).result()
    assert pair.finish() == {"shm"}


@outsider.needs_root
@pytest.mark.parametrize("dialer", [0, 1], ids=["root-dials", "nobody-dials"])
def test_members_of_different_users_share_no_memory(cluster, dialer):
    address, sent = free_address(), Flags()

    def main(rank):
        if rank == 1:
            outsider.become_nobody()
        with mw.create_world("w", rank, 2, address) as world:
            if rank == dialer:
                dist.send(torch.ones(1), 1 - rank, world.group)
                sent.set()
            else:
                sent.wait()
                dist.recv(torch.empty(1), 1 - rank, world.group)
            assert all_reduce_works(world)
            return world.stats()["transports"][1 - rank]

    assert cluster.run_ranks(main, 2) == ["tcp", "tcp"]
