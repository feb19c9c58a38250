"""Stray bytes, silent connections, floods of them, and other users, at a world's own doors."""

import collections
import contextlib
import os
import random
import resource
import socket
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from guards import stranger
from guards.stranger import SECRET, WATCH, connect, handshake, hello, say, sized, sums_up
from harness import PATIENCE, Flags, client_of, free_address, memory, results, until

MOST_CONNECTIONS = 5000


def with_few_descriptors():
    room = len(os.listdir("/proc/self/fd")) + 64
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))


def flood(doors, words, started, over):
    """Says each of `words` in turn on new connections, and keeps 300 of them open."""
    held = collections.deque()
    for count in range(MOST_CONNECTIONS):
        if count == 300:
            started.set()
        if over.is_set():
            return
        try:
            held.append(connect(doors[count % len(doors)]))
        except ConnectionError:
            return  # The doors close with their world.
        say(held[-1], words[count // len(doors) % len(words)])
        if len(held) > 300:
            # A reset leaves no port in TIME_WAIT.
            held[0].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            held.popleft().close()
    over.wait()


def test_stray_bytes_end_only_their_own_connection(start_pair):
    pair, chance = start_pair(), random.Random(1)
    greeting = hello(WATCH, pair.cards[0].id)
    strays = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, bytes(2**20), sized(greeting) * 3]
    strays += [sized(greeting[:size]) + sized(bytes(32)) for size in range(0, len(greeting), 5)]
    strays += [sized(chance.randbytes(size)) * 2 for size in (1, 6, 1024, 1025)]
    for door in (pair.cards[0].tcp, pair.cards[0].unix):
        for stray in strays:
            with connect(door) as connection:
                say(connection, stray)
                until(lambda: stranger.next_frame(connection) is None)
    pair.finish()


def test_stray_bytes_at_the_store_that_rank_0_hosts_harm_no_world(start_pair):
    pair = start_pair()
    host, port = pair.address.split(":")
    client = struct.pack("<BI", 0, 0x3C85F7CE)
    lies = [client + bytes([query]) + b"\xff" * 32 for query in (1, 2, 3)]
    for stray in (b"GET / HTTP/1.1\r\n\r\n", bytes(64), *lies):
        with connect((host, int(port))) as connection:
            say(connection, stray)
            connection.shutdown(socket.SHUT_WR)
            assert stranger.next_frame(connection) is None
    assert stranger.members_at(pair.address) == pair.cards
    pair.finish()


@pytest.mark.parametrize("speaks", [False, True], ids=["silent", "with-hellos"])
def test_a_flood_keeps_no_link_from_opening(cluster, start_pair, transport, speaks):
    pair, started, over = start_pair(with_few_descriptors, transport=transport), Flags(), Flags()
    doors = [card.tcp for card in pair.cards]
    doors += [card.unix for card in pair.cards if transport == "auto"]
    words = [sized(hello(WATCH, pair.cards[0].id))] if speaks else [b"", b"\x20\0"]
    flooder = cluster.start(flood, doors, words, started, over)
    started.wait()
    assert pair.finish() == {"shm" if transport == "auto" else "tcp"}
    over.set()
    flooder.result()


def test_a_flood_keeps_no_world_from_forming(cluster):
    address, started, over = free_address(), Flags(), Flags()

    def main(rank):
        with_few_descriptors()
        with mw.create_world("w", rank, 4, address, secret=SECRET) as world:
            return sums_up(world)

    members = [cluster.start(main, 0)]
    founder = stranger.founder_at(address)
    words = [b"", sized(hello(stranger.JOIN, founder.id))]
    flooder = cluster.start(flood, [founder.tcp], words, started, over)
    started.wait()
    members += [cluster.start(main, rank) for rank in (1, 2, 3)]
    assert results(members) == [True] * 4
    over.set()
    flooder.result()


def test_a_member_that_is_dismissed_again_and_again_keeps_dialing(cluster):
    address = cluster.start_store()
    with socket.create_server(("127.0.0.1", 0)) as crowded:
        record = struct.pack("<HBQ", 1, 0, 7) + sized(b"127.0.0.1")
        client_of(address).set(
            stranger.RECORD, record + struct.pack("<H", crowded.getsockname()[1])
        )
        cluster.start(lambda: mw.create_world("w", 0, 2, address, heartbeat_timeout=60))
        crowded.settimeout(PATIENCE)
        for _ in range(20):
            with crowded.accept()[0] as connection:
                connection.sendall(sized(stranger.next_frame(connection)[:6]))
        assert stranger.founder_at(address).id == 7
        crowded.shutdown(socket.SHUT_RDWR)
    until(lambda: stranger.founder_at(address).id != 7)


def test_a_length_alone_claims_no_memory(cluster):
    address, told, done = free_address(), Flags(2), Flags()

    def main():
        with mw.create_world("w", 0, 1, address):
            before = memory()
            told.meet(0)
            done.wait()
            return memory() - before

    member = cluster.start(main)
    told.meet(1)
    (card,) = stranger.members_at(address)
    with contextlib.ExitStack() as held:
        for _ in range(9):  # Each handshake shows that the length before it has been read.
            line = held.enter_context(connect(card.tcp))
            assert handshake(line, hello(WATCH, card.id), "") == stranger.ACCEPTED
            line.sendall(struct.pack("<I", 2**26))
        done.set()
        assert member.result() < 2**24


@stranger.needs_root
def test_another_user_cannot_reach_shared_memory_even_with_the_secret(cluster, start_pair):
    named = set(os.listdir("/dev/shm"))
    pair = start_pair()
    process = Path(f"/proc/{pair.members[0].process.pid}")
    rings = [line for line in (process / "maps").read_text().splitlines() if "multiworld (" in line]
    assert rings
    assert not any("multiworld" in name for name in set(os.listdir("/dev/shm")) - named)

    def pry():
        stranger.become_nobody()
        with connect(pair.cards[0].unix) as connection:
            assert handshake(connection, hello(WATCH, pair.cards[0].id), SECRET) is None
        for path in ("mem", "fd", f"map_files/{rings[0].split()[0]}"):
            with pytest.raises(PermissionError):
                os.open(process / path, os.O_RDONLY)

    cluster.start(pry).result()
    assert pair.finish() == {"shm"}


@stranger.needs_root
@pytest.mark.parametrize("dialer", [0, 1], ids=["root-dials", "nobody-dials"])
def test_members_of_different_users_share_no_memory(cluster, dialer):
    address, sent = free_address(), Flags()

    def main(rank):
        if rank == 1:
            stranger.become_nobody()
        with mw.create_world("w", rank, 2, address) as world:
            if rank == dialer:
                dist.send(torch.ones(1), 1 - rank, world.group)
                sent.set()
            else:
                sent.wait()
                dist.recv(torch.empty(1), 1 - rank, world.group)
            assert sums_up(world)
            return world.stats()["transports"][1 - rank]

    assert cluster.run_ranks(main, 2) == ["tcp", "tcp"]
