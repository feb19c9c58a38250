"""A member is alive but late, or aborts the world."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, blame, broken_by, free_address, freeze, results, until


@pytest.mark.parametrize(("size", "late"), [(2, (0,)), (4, (2,)), (7, (1, 4))])
def test_a_timeout_names_the_late_ranks_and_a_new_world_forms(cluster, size, late):
    address = free_address()

    def main(rank):
        with mw.create_world("w", rank, size, address, timeout=2) as world:
            dist.barrier(world.group)
            if rank in late:
                until(lambda: world.error)
            error = broken_by(dist.all_reduce, torch.ones(3), group=world.group)
        assert "all_reduce(float32[3], SUM) as collective 2 timed out after 2 s" in str(error)
        with mw.create_world("w", rank, size, address) as world:
            dist.barrier(world.group)
        return blame(error)

    assert cluster.run_ranks(main, size) == [("timeout", late)] * size


def test_a_timeout_names_a_frozen_rank_before_the_heartbeats_do(cluster):
    ready = Flags(4)

    def main(world):
        ready.barrier(world.rank)
        if world.rank == 3:
            freeze()
        return blame(broken_by(dist.barrier, world.group))

    members = cluster.start_world(main, 4, timeout=1, heartbeat_timeout=3600)
    assert results(members[:3]) == [("timeout", (3,))] * 3


def test_a_receive_that_nobody_waits_for_still_times_out(cluster):
    def main(world):
        if world.rank == 0:
            world._backend._set_default_timeout(timedelta(seconds=0.2))
            dist.irecv(torch.empty(2), 1, world.group, tag=5)
        error = until(lambda: world.error)
        assert "recv(float32[2], src=1, tag=5) timed out after 0.2 s" in str(error)
        return blame(error), world._backend.get_error().name

    assert cluster.run_world(main, 2) == [(("timeout", (1,)), "TIMEOUT")] * 2


def test_abort_reaches_every_member_with_its_reason(cluster):
    ready = Flags(6)

    def main(world):
        ready.barrier(world.rank)
        if world.rank == 4:
            world.abort("loss is NaN\n\x1b[2J")
            os._exit(0)
        error = broken_by(dist.barrier, world.group)
        return blame(error), str(error)

    members = cluster.start_world(main, 6)
    message = r"world 'test' broke in epoch 0: rank 4 aborted it: loss is NaN\x0a\x1b[2J"
    message += f" [rank 4 is '{socket.gethostname()}:{members[4].process.pid}']"
    assert results(members[:4] + members[5:]) == [(("aborted", (4,)), message)] * 5


@pytest.mark.parametrize(("method", "cause"), [("abort", "aborted"), ("destroy", "left")])
def test_another_thread_ends_a_wait_for_a_frozen_peer(cluster, transport, method, cause):
    def main(world):
        dist.barrier(world.group)
        if world.rank == 1:
            freeze()
        with ThreadPoolExecutor() as pool:
            waiters = [
                pool.submit(broken_by, dist.all_reduce, torch.ones(2**24), group=world.group),
                pool.submit(broken_by, dist.recv, torch.empty(1), 1, world.group),
            ]
            until(lambda: world.stats()["operations"] == 3)
            calls = [pool.submit(getattr(world, method)) for _ in range(2)]
            assert [call.result() for call in calls] == [None, None]
            getattr(world, method)()
            return [blame(waiter.result()) for waiter in waiters]

    members = cluster.start_world(main, 2, transport=transport, heartbeat_timeout=3600)
    assert members[0].result() == [(cause, (0,))] * 2


def signal_soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()


def test_ctrl_c_ends_a_wait_and_swallows_no_message(cluster):
    interrupted = Flags()

    def main(world):
        if world.rank == 1:
            interrupted.wait()
            dist.send(torch.tensor([5]), 0, world.group)
            return dist.barrier(world.group)
        abandoned = torch.tensor([0])
        for blocked in (lambda: dist.recv(abandoned, 1, world.group), world.group.barrier().wait):
            signal_soon(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                blocked()
        interrupted.set()
        dist.recv(tensor := torch.tensor([0]), 1, world.group)
        until(lambda: world.departed)
        return abandoned.item(), tensor.item(), world.error

    assert cluster.run_world(main, 2)[0] == (0, 5, None)


def test_other_signals_change_nothing(cluster, transport):
    address = free_address()

    def main(rank):
        handled = []
        if rank == 0:
            signal.signal(signal.SIGCHLD, lambda *_: handled.append(1))
            signal_soon(signal.SIGCHLD)
        time.sleep(0.5 * rank)
        world = mw.create_world("w", rank, 2, address, transport=transport)
        if rank == 0:
            until(lambda: handled)
            signal_soon(signal.SIGCHLD)
        time.sleep(0.5 * rank)
        dist.all_reduce(tensor := torch.ones(1), group=world.group)
        until(lambda: rank or len(handled) == 2)
        return tensor.item()

    assert cluster.run_ranks(main, 2) == [2, 2]
