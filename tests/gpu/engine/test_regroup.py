"""New epochs, each with a communicator of its own."""

import threading

import pytest
import torch.distributed as dist
from gpu_checks import same, total

import multiworld as mw

from gpu.engine.helpers import (
    batch,
    data,
    gpu,
    ones,
    reduce_async,
    works,
)
from harness import Flags, blame, broken_by, die, freeze, results, until

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize("fault", [die, freeze])
def test_survivors_get_a_fresh_communicator(gpus, fault):
    running = Flags(3)

    def main(world, device):
        works(world)
        dist.barrier(world.group)
        if world.rank == 1:
            running.wait(0, 2)
            fault()
        stuck = reduce_async(world, data(world.rank, 9))
        until(lambda: gpu["kernels"] == 1)
        running.set(world.rank)
        broken_by(world.synchronize)
        world.regroup()
        until(lambda: (gpu["communicators_made"], gpu["communicators"]) == (2, 1))
        works(world)
        error = broken_by(stuck.wait)
        assert (error.epoch, error.ranks, world.error) == (0, (1,), None)
        return world.rank, world.size, world.device.index

    members = gpus.start_world(main, 3, heartbeat_timeout=2)
    assert results(members[::2]) == [(0, 2, 1), (1, 2, 3)]


def test_a_newcomer_joins_a_fresh_communicator(gpus, cluster):
    address, created = cluster.start_store(), Flags(2)

    def main(index, device):
        if index == 2:
            created.wait()
        world = mw.join_world("w", address, initial_size=2)
        if index < 2:
            works(world)
            created.set(index)
            until(lambda: world.waiting)
            world.regroup()
        # Rank 1 makes no call here, but must still help to create the new communicator.
        if world.rank != 1:
            move = dist.irecv if world.rank else dist.isend
            batch(world, (move, tensor := data(world.rank, 5), 2 - world.rank))
            world.synchronize()
            same(tensor, data(0, 5))
        dist.barrier(world.group)
        works(world)
        until(lambda: gpu["communicators"] == 1)
        return world.size, gpu["communicators_made"]

    assert gpus.run_ranks(main, 3) == [(3, 2), (3, 2), (3, 1)]


def test_the_communicator_stays_when_nothing_changes(gpus):
    def main(world, device):
        works(world)
        gpu["hold_kernels"] = 1
        reduce_async(world, tensor := data(world.rank, 9))
        world.regroup()
        gpu["hold_kernels"] = 0
        works(world)
        same(tensor, total(world, 9))
        return world.epoch, gpu["communicators_made"], gpu["aborts_begun"]

    assert gpus.run_world(main, 2) == [(0, 1, 0)] * 2


def test_no_message_of_an_old_epoch_reaches_a_new_one(gpus):
    sent = Flags()

    def main(world, device):
        move = dist.irecv if world.rank else dist.isend
        move(ones(5), 1 - world.rank, world.group)
        world.synchronize()
        if world.rank == 0:
            ended = gpu["kernels_ended"]
            stale = move(-ones(7), 1, world.group)
            until(lambda: gpu["kernels_ended"] > ended)
            sent.set()
            until(lambda: world.error)
        else:
            sent.wait()
            world.abort()
        world.regroup()
        move(tensor := data(world.rank, 5), 1 - world.rank, world.group)
        world.synchronize()
        same(tensor, data(0, 5))
        assert world.rank == 1 or blame(broken_by(stale.wait)) == ("aborted", (1,))

    gpus.run_world(main, 2)


def test_an_admission_lets_a_launched_collective_finish(gpus, cluster):
    address, created = cluster.start_store(), Flags(2)

    def main(index, device):
        if index == 2:
            created.wait()
            return works(mw.join_world("w", address))
        world = mw.join_world("w", address, initial_size=2)
        works(world)
        created.set(index)
        until(lambda: world.waiting)
        # The host is ahead of the GPU, as after a synchronous call on a busy stream.
        gpu["hold_kernels"] = 1
        work = reduce_async(world, tensor := data(world.rank, 9))
        expected = total(world, 9)
        threading.Timer(1, gpu.__setitem__, ("hold_kernels", 0)).start()
        world.regroup()
        work.wait()
        same(tensor, expected)
        return works(world)

    gpus.run_ranks(main, 3)


LEARN_OF_A_FAILURE = {
    "wait": lambda world, work: broken_by(work.wait),
    "synchronize": lambda world, work: broken_by(world.synchronize),
    "barrier": lambda world, work: broken_by(dist.barrier, world.group),
    "regroup": lambda world, work: world.regroup(),
}


@pytest.mark.parametrize("how", LEARN_OF_A_FAILURE)
def test_an_aborted_kernel_does_not_corrupt_a_reused_tensor(gpus, how):
    def main(world, device):
        works(world)
        dist.barrier(world.group)
        tensor = data(world.rank, 9)
        if world.rank == 0:
            gpu["die_slowly"] = 1
            work = reduce_async(world, tensor)
            until(lambda: gpu["kernels"] == 1)
            world.abort()
            threading.Timer(0.5, gpu.__setitem__, ("die_slowly", 0)).start()
            LEARN_OF_A_FAILURE[how](world, work)
            tensor.copy_(data(0, 9))
        else:
            until(lambda: world.error)
        if world.epoch == 0:
            world.regroup()
        until(lambda: gpu["kernels"] == 0)
        reduce_async(world, tensor)
        world.synchronize()
        same(tensor, total(world, 9))

    gpus.run_world(main, 2)
