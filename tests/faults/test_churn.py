"""Worlds that regroup again and again."""

import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    Flags,
    client_of,
    die,
    resources,
    results,
    until,
)
from regrouping import gather_pids, recover


def test_epochs_leave_no_keys_descriptors_or_threads_behind(cluster, world_args):
    def main(rank):
        world = mw.create_world("w", rank, 3, **world_args)
        store = client_of(world_args["store"])
        for epoch in range(60):
            world.abort()
            world.regroup()
            linked[epoch].barrier(rank)
            assert (world.epoch, len(gather_pids(world))) == (epoch + 1, 3)
            gathered[epoch].barrier(rank)
            if epoch == 10:  # Every link of the epoch is open, and nobody has moved on.
                before, keys = resources(), store.num_keys()
                counted.barrier(rank)
        assert store.num_keys() == keys
        until(lambda: all(now <= before[kind] for kind, now in resources().items()))
        finished.barrier(rank)

    linked, gathered = ([Flags(3) for _ in range(60)] for _ in range(2))
    counted, finished = Flags(3), Flags(3)
    cluster.run_ranks(main, 3)


@pytest.mark.parametrize("seed", range(3))
def test_failures_during_regroups_never_give_two_views(cluster, world_args, tmp_path, seed):
    """Members regroup nonstop while coordinators, others and newcomers are killed or frozen."""
    rng = random.Random(seed)

    def main():
        with (tmp_path / str(os.getpid())).open("w", buffering=1) as log:
            while True:
                try:
                    with mw.join_world("w", initial_size=5, **world_args) as world:
                        regroup_forever(world, log)
                except (mw.EvictedError, mw.JoinError):
                    continue

    def regroup_forever(world, log):
        while True:
            print(world.epoch, *world.members, file=log)
            try:
                tensor = torch.tensor([1, world.epoch])
                dist.all_reduce(tensor, group=world.group)
                assert tensor.tolist() == [world.size, world.size * world.epoch]
                world.abort()
            except mw.BrokenWorldError:
                pass
            world.regroup()

    def await_epoch_of_size(count):
        """Waits until that many live members have logged a new epoch of that size."""
        logs = [tmp_path / str(member.process.pid) for member in members]
        sizes = {log: log.stat().st_size if log.exists() else 0 for log in logs}

        def has_moved_on(log):
            lines = log.read_text()[sizes[log] :].splitlines() if log.exists() else []
            return any(len(line.split()) == count + 1 for line in lines)

        until(lambda: all(map(has_moved_on, logs)))

    members = [cluster.start(main) for _ in range(5)]
    for _ in range(5):
        await_epoch_of_size(5)
        victim = members.pop(rng.choice([0, 0, 1, 4]))
        members.append(cluster.start(main))
        time.sleep(rng.random() * 0.02)
        if rng.random() < 0.3:
            victim.signal(signal.SIGSTOP)
            await_epoch_of_size(5)
        victim.kill()
    await_epoch_of_size(5)

    def count_epochs_with_one_view():
        views = {}
        for log in tmp_path.iterdir():
            for epoch, *view in map(str.split, log.read_text().splitlines()[:-1]):
                assert views.setdefault(epoch, view) == view
        return len(views)

    until(lambda: count_epochs_with_one_view() > 10)


def test_the_connections_of_a_regroup_are_closed_afterwards(cluster, world_args):
    size = 6  # The smallest size at which not all members watch each other.
    counted, closed = Flags(size), Flags(size)

    def main(rank):
        world = mw.create_world("w", rank, size, **world_args | {"heartbeat_timeout": 60})
        formed.barrier(rank)
        before = resources()["descriptors"]
        counted.barrier(rank)
        world.abort()
        world.regroup()
        world.regroup()  # The second regroup changes nothing.
        until(lambda: resources()["descriptors"] <= before, hang_timeout=20)
        closed.barrier(rank)
        if rank == size - 1:
            die()
        return len(recover(world))

    formed = Flags(size)
    assert results(cluster.start_ranks(main, size)[:-1]) == [size - 1] * (size - 1)
