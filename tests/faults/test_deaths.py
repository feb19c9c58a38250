"""A member is killed or frozen."""

import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, blame, broken_by, die, free_address, freeze, results, until

KILL_OR_FREEZE = pytest.mark.parametrize(("fault", "cause"), [(die, "exited"), (freeze, "silent")])


def reduce_for_ever(world, count):
    for _ in range(10**7):
        dist.all_reduce(tensor := torch.ones(count), group=world.group)
        assert (tensor == world.size).all()


@KILL_OR_FREEZE
@pytest.mark.parametrize(("size", "victim", "count"), [(4, 2, 1), (4, 0, 500_000), (9, 5, 100)])
def test_every_survivor_names_the_victim(cluster, transport, fault, cause, size, victim, count):
    def main(world):
        dist.barrier(world.group)
        if world.rank == victim:
            threading.Timer(0.05, fault).start()
        error = broken_by(reduce_for_ever, world, count)
        assert (error.world, error.epoch) == ("test", 0)
        assert f"rank {victim}" in str(error)
        # Exit at once, as a program that does not catch the error would.
        os._exit(0 if blame(error) == (cause, (victim,)) else 1)

    members = cluster.start_world(main, size, transport=transport, heartbeat_timeout=1)
    assert [m.status() for rank, m in enumerate(members) if rank != victim] == [0] * (size - 1)


@KILL_OR_FREEZE
def test_an_idle_world_breaks_too(cluster, fault, cause):
    ready = Flags(7)

    def main(world):
        seen = []
        world.on_broken(lambda error: seen.append((blame(error), threading.current_thread())))
        ready.barrier(world.rank)
        if world.rank == 3:
            fault()
        until(lambda: seen)
        world.on_broken(lambda error: seen.append((blame(error), threading.current_thread())))
        until(lambda: len(seen) == 2)
        assert threading.main_thread() not in [thread for _, thread in seen]
        later = broken_by(dist.barrier, world.group)
        return [blame(world.error), blame(later), *(blamed for blamed, _ in seen)]

    members = cluster.start_world(main, 7, heartbeat_timeout=1)
    assert results(members[:3] + members[4:]) == [[(cause, (3,))] * 4] * 6


@KILL_OR_FREEZE
def test_only_the_victims_worlds_break_and_a_replacement_joins(cluster, fault, cause):
    address = free_address()

    def echo(name, rounds):
        world = mw.create_world(name, 1, 2, address, heartbeat_timeout=1)
        for _ in range(rounds):
            dist.recv(tensor := torch.empty(1000), 0, world.group)
            dist.send(tensor + 1, 0, world.group)
        if name == "doomed":
            dist.recv(torch.empty(1), 0, world.group)
            fault()

    def ask(world):
        dist.send(torch.ones(1000), 1, world.group)
        dist.recv(answer := torch.empty(1000), 1, world.group)
        assert (answer == 2).all()

    def hub():
        steady, doomed = (
            mw.create_world(name, 0, 2, address, heartbeat_timeout=1)
            for name in ("steady", "doomed")
        )
        ask(steady)
        ask(doomed)
        dist.send(torch.ones(1), 1, doomed.group)
        error = broken_by(dist.recv, torch.empty(1), 1, doomed.group)
        doomed.destroy()
        ask(steady)
        assert steady.error is None
        ask(mw.create_world("fresh", 0, 2, address))
        ask(steady)
        return error.world, blame(error)

    cluster.start(echo, "doomed", 1)
    members = [
        cluster.start(hub),
        cluster.start(echo, "steady", 3),
        cluster.start(echo, "fresh", 1),
    ]
    assert results(members)[0] == ("doomed", (cause, (1,)))


def test_a_forked_child_does_not_hide_a_death(cluster, transport):
    over = Flags()

    def main(world):
        dist.barrier(world.group)
        if world.rank == 1:
            if os.fork() == 0:
                over.wait()
                os._exit(0)
            dist.recv(torch.empty(1), 0, world.group)
            die()
        dist.send(torch.ones(1), 1, world.group)
        return blame(broken_by(reduce_for_ever, world, 1))

    # Without heartbeats, only the closed sockets can reveal the death.
    survivor, _ = cluster.start_world(main, 2, transport=transport, heartbeat_timeout=3600)
    try:
        assert survivor.result(hang_timeout=30) == ("exited", (1,))
    finally:
        over.set()


def test_a_frozen_member_that_wakes_learns_that_it_was_blamed(cluster):
    ready = Flags(3)

    def main(world):
        ready.barrier(world.rank)
        if world.rank == 1:
            freeze()
        return blame(until(lambda: world.error))

    members = cluster.start_world(main, 3, heartbeat_timeout=1)
    assert results(members[::2]) == [("silent", (1,))] * 2
    members[1].signal(signal.SIGCONT)
    assert members[1].result() == ("silent", (1,))


def test_a_job_survives_being_suspended_and_resumed(cluster):
    flags = Flags(4)

    def main(world):
        flags.barrier(world.rank)
        time.sleep(1.5)
        dist.barrier(world.group)
        return world.error

    members = cluster.start_world(main, 3, heartbeat_timeout=1)
    flags.wait(0, 1, 2)
    for number, pause in ((signal.SIGSTOP, 2.5), (signal.SIGCONT, 0)):
        for member in members:
            member.signal(number)
        time.sleep(pause)
    flags.set(3)
    assert results(members) == [None] * 3


def test_a_slow_sender_is_not_reported_as_silent(cluster):
    def main(world):
        tensor = torch.zeros(1)
        if world.rank == 0:
            dist.recv(tensor, 1, world.group)
            return tensor.item()
        time.sleep(1.25)
        ctypes.PyDLL(None).usleep(1_250_000)  # A PyDLL keeps the GIL.
        dist.send(tensor + 7, 0, world.group)
        return None

    assert cluster.run_world(main, 2, heartbeat_timeout=0.25)[0] == 7


def test_a_freeze_is_noticed_after_all_the_neighbours_have_left(cluster):
    alone = Flags(2)

    def main(world):
        if world.rank not in (0, 3):  # In a world of 8, these two do not watch each other.
            return world.destroy()
        until(lambda: len(world.departed) == 6)
        alone.barrier(world.rank // 3)
        if world.rank == 3:
            freeze()
        return blame(until(lambda: world.error))

    assert cluster.start_world(main, 8, heartbeat_timeout=1)[0].result() == ("silent", (3,))


def test_a_restarted_sender_never_passes_partial_data_as_success(cluster, transport):
    address, count = free_address(), 2**22

    def trainer(attempt):
        world = mw.create_world("weights", 1, 2, address, transport=transport)
        threading.Timer(0.003 * attempt, die).start()
        for version in range(10**6):
            dist.broadcast(torch.full((count,), float(version)), 1, world.group)

    def follow(world):
        for version in range(10**6):
            dist.broadcast(weights := torch.full((count,), -1.0), 1, world.group)
            assert weights.min() == weights.max() == version

    def server():
        blamed = []
        for _ in range(20):
            with mw.create_world("weights", 0, 2, address, transport=transport) as world:
                blamed.append(blame(broken_by(follow, world)))
        return blamed

    serving = cluster.start(server)
    assert [cluster.start(trainer, attempt).status() for attempt in range(20)] == [
        -signal.SIGKILL
    ] * 20
    assert serving.result() == [("exited", (1,))] * 20


def test_a_formed_world_outlives_its_store(cluster):
    address, flags = free_address(), Flags(4)

    def host():
        mw.create_world("host", 0, 1, address)
        flags.set(2)
        time.sleep(60)

    def main(rank):
        flags.wait(2)
        with mw.create_world("guest", rank, 2, address) as world:
            flags.barrier(rank)
            dist.all_reduce(tensor := torch.ones(1), group=world.group)
        return tensor.item()

    store, members = cluster.start(host), cluster.start_ranks(main, 2)
    flags.wait(0, 1)
    store.kill()
    flags.set(3)
    assert results(members) == [2, 2]


def test_ddp_raises_the_error_with_its_blame(cluster):
    ready = Flags(2)

    def main(world):
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 4), process_group=world.group
        )
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
        loss = model(torch.ones(4)).sum()
        ready.barrier(world.rank)
        if world.rank == 1:
            die()
        return blame(broken_by(loss.backward))

    assert cluster.start_world(main, 2)[0].result() == ("exited", (1,))
