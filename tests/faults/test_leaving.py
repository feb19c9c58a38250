"""A member leaves gracefully, or its process exits."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, blame, broken_by, free_address, run_script, until


def test_what_a_leaver_sent_arrives_and_the_others_go_on(cluster, transport):
    def main(world):
        rank, group = world.rank, world.group
        if rank == 2:
            for number in range(3):
                dist.isend(torch.full((200_000,), float(number)), 0, group)
            return world.destroy()
        until(lambda: world.departed == (2,))
        if rank == 0:
            for number in range(3):
                dist.recv(tensor := torch.empty(200_000), 2, group)
                assert (tensor == number).all()
            assert world.error is None
            dist.send(torch.ones(1), 1, group)
        else:
            assert dist.recv(torch.empty(1), group=group) == 0
            broken_by(dist.recv, torch.empty(1), 2, group)
        return blame(until(lambda: world.error))

    assert cluster.run_world(main, 3, transport=transport)[:2] == [("left", (2,))] * 2


OPERATIONS = {
    "send": lambda group: dist.isend(torch.ones(2**20), 1, group),
    "recv": lambda group: dist.irecv(torch.ones(1), 1, group),
    "any source": lambda group: dist.irecv(torch.ones(1), group=group),
    "collective": lambda group: dist.all_reduce(torch.ones(2**20), group=group, async_op=True),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("pending", [True, False])
def test_an_operation_that_needs_a_leaver_breaks_the_world(cluster, transport, operation, pending):
    posted = Flags()

    def main(world):
        if world.rank == 1:
            if pending:
                posted.wait()
            return world.destroy()
        until(lambda: pending or world.departed)
        assert world.error is None
        work = OPERATIONS[operation](world.group)
        posted.set()
        return blame(broken_by(work.wait))

    assert cluster.run_world(main, 2, transport=transport)[0] == ("left", (1,))


def test_members_that_finish_at_different_times_break_nothing(cluster, transport):
    address = free_address()

    def main(rank):
        for root in range(12):
            with mw.create_world("w", rank, 7, address, transport=transport) as world:
                dist.broadcast(tensor := torch.full((300_000,), float(rank)), root % 7, world.group)
                assert (tensor == root % 7).all()
                assert world.error is None

    cluster.run_ranks(main, 7)


def how_the_peer_ended(address):
    world = mw.create_world("w", 0, 2, address, heartbeat_timeout=3600)
    until(lambda: world.departed or world.error)
    return world.error.cause if world.error else "left"


SCRIPT = """
import atexit, os, sys, threading, torch, torch.distributed as dist, multiworld as mw
atexit.register(print, "atexit ran")
world = mw.create_world("w", 1, 2, sys.argv[1])
for tag in range(20):
    dist.irecv(torch.empty(3, 5).t(), 0, world.group, tag)
dist.irecv(torch.empty(5), 0, world.group).get_future().then(print)
world.on_broken(print)
threading.Thread(target=dist.recv, args=(torch.empty(1), 0, world.group), daemon=True).start()
while world.stats()["operations"] < 22:
    pass
"""


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("pass", 0, "left"),
        ("raise ValueError", 1, "exited"),
        ("if not os.fork(): sys.exit(0)\nassert os.wait()[1] == 0; sys.exit(4)", 4, "exited"),
    ],
)
def test_the_end_of_a_script_with_work_pending(cluster, ending, status, cause):
    address = free_address()
    watcher = cluster.start(how_the_peer_ended, address)
    ended = run_script(SCRIPT + ending, address)
    assert (ended.returncode, watcher.result()) == (status, cause), ended.stderr
    assert "atexit ran" in ended.stdout


MANY_RUNS = """
import gc, os, sys, torch, torch.distributed as dist, multiworld as mw
torch.set_num_threads(1)
gc.freeze()  # Otherwise each exit spends half of its time collecting torch's modules.
for run in range(8):
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            world = mw.create_world("w", rank, 2, sys.argv[1])
            for size in (1, 1000, 10**6):
                dist.all_reduce(torch.ones(size, 2).t(), group=world.group, async_op=True)
                work = dist.all_reduce(torch.ones(size), group=world.group, async_op=True)
                work.get_future().then(lambda _: None)
            sys.exit()
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
"""


def test_many_exits_with_async_work_on_temporaries():
    ended = run_script(MANY_RUNS, free_address(), env={"PYTHONWARNINGS": "ignore"})
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda: None, "left"),
        (sys.exit, "left"),
        (lambda: sys.exit(2), "exited"),
        (lambda: 1 / 0, "exited"),
        (lambda: os._exit(0), "exited"),
    ],
)
def test_the_end_of_a_multiprocessing_target(cluster, ending, cause):
    address = free_address()
    watcher = cluster.start(how_the_peer_ended, address)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: (mw.create_world("w", 1, 2, address), ending())
    )
    process.start()
    process.join(HANG_TIMEOUT)
    assert watcher.result() == cause


def test_a_forked_child_has_no_part_in_its_parents_worlds(cluster, transport):
    address, forked = free_address(), Flags()

    def child(world, pending):
        assert mw.worlds() == []
        for use in (lambda: dist.barrier(world.group), pending.wait):
            with pytest.raises(RuntimeError, match="forked from"):
                use()
        world.abort()
        world.destroy()
        with mw.create_world("test", 0, 1, address) as own:
            dist.barrier(own.group)

    def main(world):
        dist.barrier(world.group)
        if world.rank == 1:
            forked.wait()
        pending = dist.all_reduce(tensor := torch.ones(1), group=world.group, async_op=True)
        if world.rank == 0:
            cluster.start(child, world, pending).result()
            forked.set()
        pending.wait()
        return tensor.item(), world.error

    assert cluster.run_world(main, 2, transport=transport) == [(2, None)] * 2


def test_worlds_work_in_every_atexit_handler():
    done = run_script("""
import atexit, torch, torch.distributed as dist, multiworld as mw

@atexit.register
def last():
    future = dist.irecv(tensor := torch.zeros(1), 0, world.group).get_future()
    dist.isend(torch.ones(1), 0, world.group)
    future.wait()
    print(tensor.item())

world = mw.create_world("w", 0, 1, dist.HashStore())
""")
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "world.on_broken(busy); world.abort()",
        "dist.irecv(torch.zeros(1), 0, world.group).get_future().then(busy)\n"
        "dist.isend(torch.ones(1), 0, world.group)",
    ],
    ids=["on_broken", "future"],
)
def test_a_callback_that_never_returns_does_not_prevent_a_clean_exit(start):
    done = run_script(f"""
import threading, time, torch, torch.distributed as dist, multiworld as mw

def busy(error):
    running.set()
    while True:
        time.sleep(0.0001)

running, world = threading.Event(), mw.create_world("w", 0, 1, dist.HashStore())
{start}
running.wait()
""")
    assert (done.returncode, done.stderr) == (0, "")
