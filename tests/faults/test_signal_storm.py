"""Signals from a profiler or timer interrupt system calls, and must have no other effect."""

import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_a_worlds_lifecycle_under_a_signal_storm(cluster, tmp_path, transport, kind):
    store = cluster.start_store() if kind == "tcp" else f"file://{tmp_path}/store"
    summed = [Flags(2) for _ in range(3)]

    def main(rank):
        received = []
        signal.signal(signal.SIGALRM, lambda *_: received.append(None))
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        for number in range(20):
            assert mw.connect_store(store).add(f"count{rank}", 1) == number + 1
        with mw.create_world("w", rank, 2, store, transport=transport) as world:
            for epoch, flags in enumerate(summed):
                dist.all_reduce(total := torch.ones(2**18), group=world.group)
                assert (world.epoch, total.unique().tolist()) == (epoch, [2])
                flags.barrier(rank)
                world.abort()
                world.regroup()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return len(received)

    assert min(cluster.run_ranks(main, 2)) > 0


def test_a_store_that_is_slow_to_connect_is_not_taken_for_absent(cluster):
    listener, calling = socket.create_server(("127.0.0.1", 0), backlog=0), Flags()
    host, port = listener.getsockname()

    def serve():
        calling.wait()
        time.sleep(0.2)
        listener.listen(16)
        listener.accept()[0].close()
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore(host, port, is_master=True, **options)
        return store.get("key")

    def connect():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
        calling.set()
        store = mw.connect_store(f"{host}:{port}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        store.set("key", "value")

    # While this connection fills the backlog, the kernel drops other SYNs until they are resent.
    with listener, socket.create_connection((host, port)):
        server, client = cluster.start(serve), cluster.start(connect)
        client.result()
        assert server.result() == b"value"
