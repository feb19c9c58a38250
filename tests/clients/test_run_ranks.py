"""mw.testing.run_ranks: real ranks on threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import DTensor

import multiworld as mw

from clients.settings import forked
from harness import Flags, broken_by, resources, until


def test_results_come_by_rank_and_objects_travel():
    def member(world):
        box = [{"from": world.rank}]
        dist.broadcast_object_list(box, src=2, group=world.group)
        total = functional.all_reduce(torch.tensor([world.rank]), "sum", world.group)
        return world.rank, box[0], total.item()

    assert mw.testing.run_ranks(member, 3) == [(rank, {"from": 2}, 3) for rank in range(3)]


def test_each_thread_has_its_own_worlds():
    store = dist.HashStore()

    def member(world):
        second = mw.create_world("second", 1 - world.rank, 2, store)
        assert mw.worlds() == [world, second]
        assert mw.get_world("test") is mw.world_of(world.group) is world
        dist.barrier(second.group)

    with mw.create_world("test", 0, 1, dist.HashStore()) as outer:
        mw.testing.run_ranks(member, 2)
        assert mw.worlds() == [outer]


def test_the_first_cause_is_raised_and_nobody_hangs():
    def member(world):
        if world.rank == 2:
            raise KeyError("mine")
        dist.barrier(world.group)

    with pytest.raises(KeyError, match="mine"):
        mw.testing.run_ranks(member, 3)


def test_a_rank_that_returns_has_left():
    def member(world):
        return None if world.rank else broken_by(dist.barrier, world.group).cause

    assert mw.testing.run_ranks(member, 2) == ["left", None]


@forked
def test_backward_works_after_the_ranks_have_used_dtensors():
    def member(world):
        return (DTensor.from_local(torch.ones(1), world.mesh("cpu")) * 2).to_local().item()

    assert mw.testing.run_ranks(member, 2) == [2, 2]
    until(lambda: not any(each.name.startswith("rank") for each in threading.enumerate()))
    (weight := torch.ones(1, requires_grad=True)).backward()
    assert weight.grad == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match="size"):
        mw.testing.run_ranks(print, 0)
    with pytest.raises(TypeError, match="callable"):
        mw.testing.run_ranks(2, 2)
    with pytest.raises(ValueError, match="transport"):
        mw.testing.run_ranks(print, 2, transport="pigeon")


def test_runs_may_overlap_and_leave_nothing_behind(cluster):
    def member(world):
        dist.all_reduce(tensor := torch.ones(1), group=world.mesh("cpu", (2, 2)).get_group(1))
        return tensor.item()

    def main():
        mw.testing.run_ranks(member, 4)
        before = resources()["rings"], len(dist.distributed_c10d._world.pg_map)
        with ThreadPoolExecutor(3) as pool:
            runs = list(pool.map(lambda _: mw.testing.run_ranks(member, 4), range(9)))
        assert runs == [[2] * 4] * 9
        assert (resources()["rings"], len(dist.distributed_c10d._world.pg_map)) == before == (0, 0)

    cluster.start(main).result()


def test_ctrl_c_wakes_the_ranks(cluster):
    def main():
        formed, woken = Flags(2), Flags(2)

        def member(world):
            formed.barrier(world.rank)
            if world.rank == 0:
                os.kill(os.getpid(), signal.SIGINT)
            broken_by(dist.recv, torch.ones(1), 1 - world.rank, world.group)
            woken.set(world.rank)

        with pytest.raises(KeyboardInterrupt):
            mw.testing.run_ranks(member, 2)
        woken.wait()

    cluster.start(main).result()
