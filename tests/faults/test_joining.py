"""Joins that cannot succeed, and what they leave behind."""

import http.server
import logging
import os
import re
import resource
import signal
import socket
import struct
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    HANG_TIMEOUT,
    Flags,
    blame,
    client_of,
    die,
    free_address,
    free_port,
    freeze,
    resources,
    results,
    until,
)

RECORD = "multiworld/world/w"


def join_error(*args, **options):
    with pytest.raises(mw.JoinError) as caught:
        mw.create_world(*args, **options)
    assert mw.worlds() == []
    return str(caught.value)


def works(world):
    with world:
        dist.all_reduce(tensor := torch.ones(1), group=world.group)
        return tensor.item() == world.size


@pytest.mark.parametrize("missing", [0, 2])
def test_all_name_the_rank_that_never_came_and_can_try_again(cluster, missing):
    address, started, failed = free_address(), Flags(4), Flags(4)

    def main(rank):
        started.barrier(rank)
        if rank != missing:
            message = join_error("w", rank, 4, address, join_timeout=1.5)
            assert f"rank {missing} never came" in message
        failed.barrier(rank)
        return works(mw.create_world("w", rank, 4, address))

    assert cluster.run_ranks(main, 4) == [True] * 4


def test_slow_members_still_join_a_world_that_a_fast_member_has_aborted(cluster, caplog):
    """Of six ranks, only rank 0 can finish joining without the frozen rank 3."""
    address = free_address()
    caplog.set_level(logging.INFO, "multiworld")

    def freeze_after_the_join_request():
        until(lambda: "; rank 5 did not come yet" in caplog.text)
        freeze()

    def main(rank):
        if rank == 3:
            threading.Thread(target=freeze_after_the_join_request).start()
        world = mw.create_world("w", rank, 6, address, heartbeat_timeout=HANG_TIMEOUT)
        if rank == 0:
            world.abort()
        return blame(until(lambda: world.error))

    members = cluster.start_ranks(main, 5)
    members.pop(3).wait_until_frozen()
    assert results([*members, cluster.start(main, 5)]) == [("aborted", (0,))] * 5


@pytest.mark.parametrize("fault", [die, freeze])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_fails_at_any_stage_of_joining_is_named(cluster, victim, fault):
    """The delays sweep the fault over the whole join, which takes a few milliseconds."""
    options = {"join_timeout": 2, "heartbeat_timeout": 1}

    store = cluster.start_store()

    def doomed(name, delay, others):
        others.wait()
        threading.Timer(delay, fault).start()
        mw.create_world(name, victim, 3, store, **options)
        time.sleep(60)

    def survivor(rank, name, others, index):
        others.barrier(index)
        try:
            with mw.create_world(name, rank, 3, store, **options) as world:
                message = str(until(lambda: world.error))
        except mw.JoinError as error:
            message = str(error)
        assert re.search(rf"ranks? {victim} ", message), message

    members = []
    for stage, delay in enumerate([0, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.008, 0.03]):
        name, others = f"w{stage}", Flags(2)
        cluster.start(doomed, name, delay, others)
        members += [
            cluster.start(survivor, rank, name, others, index)
            for index, rank in enumerate({0, 1, 2} - {victim})
        ]
        others.wait()
        time.sleep(0.05)
    results(members)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_0_that_fails_while_waiting_can_be_replaced(cluster, fault):
    store = cluster.start_store()

    def main(rank):
        return works(mw.create_world("w", rank, 3, store, heartbeat_timeout=1))

    def wait_for_record():
        client = client_of(store)
        until(lambda: client.check([RECORD]))

    first, waiting = cluster.start(main, 0), cluster.start(main, 1)
    cluster.start(wait_for_record).result()
    time.sleep(0.2)
    first.signal(fault)
    first.wait_until_frozen() if fault == signal.SIGSTOP else first.status()
    assert results([waiting, cluster.start(main, 0), cluster.start(main, 2)]) == [True] * 3


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_cancels_a_join_and_frees_its_name_and_port(cluster, rank):
    port, cancelled = free_port(), Flags()
    address = f"127.0.0.1:{port}"

    def interrupted():
        mw.create_world("warm", 0, 1, free_address()).destroy()
        before = resources()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            mw.create_world("w", rank, 2, address)
        until(lambda: resources() == before)
        socket.create_server(("127.0.0.1", port)).close()
        cancelled.set()
        return works(mw.create_world("w", rank, 2, address))

    def peer():
        cancelled.wait()
        return works(mw.create_world("w", 1 - rank, 2, address))

    assert results([cluster.start(interrupted), cluster.start(peer)]) == [True, True]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(0, 3), (1, 2)], "disagree on its size: rank 0 says 3 and rank 1 says 2"),
        ([(0, 3), (1, 3), (1, 3)], "rank 1 is claimed twice"),
        ([(0, 2), (0, 2)], "rank 0 is claimed twice"),
    ],
)
def test_members_that_disagree_are_all_told(cluster, requests, expected):
    address = free_address()
    members = [cluster.start(join_error, "w", *request, address) for request in requests]
    assert all(expected in message for message in results(members))


def test_the_wrong_secret_is_refused_and_harms_nobody(cluster):
    address = free_address()

    def main(rank, secret):
        os.environ["MULTIWORLD_SECRET"] = secret
        return works(mw.create_world("w", rank, 2, address))

    root = cluster.start(main, 0, "right")
    for secret in ("wrong", None):
        message = cluster.start(lambda s: join_error("w", 1, 2, address, secret=s), secret).result()
        assert "has another secret" in message
    assert results([root, cluster.start(main, 1, "right")]) == [True, True]


def test_another_release_is_named(cluster):
    def main():
        listener = socket.create_server(("127.0.0.1", 0))

        def answer_as_protocol_999():
            connection, _ = listener.accept()
            connection.recv(1024)
            connection.sendall(struct.pack("<I4sH", 6, b"mwld", 999))

        threading.Thread(target=answer_as_protocol_999).start()
        store = dist.HashStore()
        store.set(
            RECORD, struct.pack("<HBQI9sH", 1, 0, 7, 9, b"127.0.0.1", listener.getsockname()[1])
        )
        message = join_error("w", 1, 2, store)
        assert "incompatible release of multiworld: it speaks protocol 999" in message
        store.set(RECORD, "no record of any release")
        assert "its record is unreadable" in join_error("w", 1, 2, store, join_timeout=0.3)
        return works(mw.create_world("w", 0, 1, store))

    assert cluster.start(main).result()


@pytest.mark.parametrize(
    "program",
    ["talks", pytest.param("is silent", marks=pytest.mark.slow), "hangs up", "only binds"],
)
def test_a_busy_port_is_named(cluster, program):
    port = free_port()

    def main():
        holder = socket.socket()
        holder.bind(("127.0.0.1", port))

        def serve():
            for _ in range(10_000):
                connection, _ = holder.accept()
                connection.sendall(b"SSH-2.0\r\n" if program == "talks" else b"")
                connection.recv(1024)
                connection.close()

        if program != "only binds":
            holder.listen()
        if program in ("talks", "hangs up"):
            threading.Thread(target=serve, daemon=True).start()
        return join_error("w", 0, 2, f"127.0.0.1:{port}", join_timeout=3600)

    message = cluster.start(main).result()
    assert f"127.0.0.1:{port}" in message
    assert "in use" in message


def test_a_web_server_on_the_port_is_not_mistaken_for_a_slow_store(cluster):
    def main():
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return join_error("w", 0, 2, f"127.0.0.1:{server.server_port}")

    assert cluster.start(main).result().endswith("is not a TCPStore")


def test_a_store_that_stalls_for_a_resolvers_timeout_fails_no_join(cluster):
    address = cluster.start_store()
    cluster.store.signal(signal.SIGSTOP)
    members = cluster.start_ranks(lambda rank: works(mw.create_world("w", rank, 2, address)), 2)
    time.sleep(5)
    cluster.store.signal(signal.SIGCONT)
    assert all(results(members))


def test_a_name_is_taken_while_its_world_lives(cluster, tmp_path):
    store, flags = f"file://{tmp_path}/store", Flags(2)

    def holder():
        with mw.create_world("w", 0, 1, store):
            flags.barrier(0)

    def latecomer():
        flags.wait(0)
        message = join_error("w", 0, 1, store, join_timeout=0.5)
        assert "still in an earlier world of this name" in message
        flags.set(1)
        return works(mw.create_world("w", 0, 1, store))

    assert results([cluster.start(holder), cluster.start(latecomer)])[1]


def test_running_out_of_descriptors_fails_only_the_new_world(cluster):
    address, recovered = free_address(), Flags(2)

    def main(world):
        dist.barrier(world.group)
        if world.rank == 0:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            with pytest.raises(mw.JoinError, match="`ulimit -n` is 3"):
                mw.create_world("more", 0, 1, address)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        recovered.barrier(world.rank)
        return works(world)

    assert cluster.run_world(main, 2) == [True, True]
