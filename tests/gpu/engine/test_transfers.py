"""Which communicator a transfer takes, and what stays in order across communicators."""

import random

import pytest
import torch.distributed as dist
from gpu_checks import same, total

from gpu.engine.helpers import (
    BRIEF,
    LONG,
    batch,
    data,
    gpu,
    ones,
    reduce_async,
    transfer,
    warm,
    works,
)
from harness import Flags, until

pytestmark = pytest.mark.virtual


def test_single_transfers_get_a_communicator_per_direction_and_batches_the_worlds(gpus):
    def main(world, device):
        peer = 1 - world.rank
        transfer(world, ones(1)).wait(LONG)
        assert gpu["communicators_made"] == 1
        (dist.irecv if world.rank else dist.isend)(ones(1), peer, world.group).wait(LONG)
        assert gpu["communicators_made"] == 2
        ended = gpu["kernels_ended"]
        batch(world, (dist.irecv, ones(1), peer), (dist.isend, ones(1), peer)).wait(LONG)
        until(lambda: gpu["kernels_ended"] == ended + 1)
        works(world)
        assert gpu["communicators_made"] == 3

    gpus.run_world(main, 2)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_single_and_batched_ends_matches(gpus, seed):
    def main(world, device):
        rank, size = world.rank, world.size
        shared, own = random.Random(seed), random.Random(100 * seed + rank)
        received = []
        for step in range(30):
            distance, count = shared.randrange(1, size), shared.choice([1, 50_000])
            source, destination = (rank - distance) % size, (rank + distance) % size
            operations = [
                (dist.irecv, got := ones(count), source),
                (dist.isend, data(rank, count) + step, destination),
            ]
            own.shuffle(operations)
            if shared.random() < 0.3:  # A second message each way.
                operations += (
                    (dist.irecv, extra := ones(2), source),
                    (dist.isend, data(rank, 2), destination),
                )
                received.append((extra, data(source, 2)))
            # Sometimes all ranks pick the same form, which can move a pair to another communicator.
            if (shared if shared.random() < 0.5 else own).random() < 0.5:
                batch(world, *operations)
            else:
                for operation, tensor, peer in operations:
                    operation(tensor, peer, world.group)
            received.append((got, data(source, count) + step))
            if shared.random() < 0.3:
                received.append((summed := data(rank, 9), total(world, 9)))
                reduce_async(world, summed)
        world.synchronize()
        for got, expected in received:
            same(got, expected)

    gpus.run_world(main, 3)


def test_small_batches_do_without_the_worlds_communicator_until_it_forms(gpus):
    def main(world, device):
        def exchange():
            peer, own = 1 - world.rank, data(world.rank, 9)
            there = (dist.irecv, theirs := ones(9), peer), (dist.isend, own, peer)
            here = (dist.irecv, copy := ones(9), world.rank), (dist.isend, own, world.rank)
            ended = gpu["kernels_ended"]
            batch(world, *there, *here).wait(LONG)
            same(theirs, data(peer, 9))
            same(copy, own)
            return until(lambda: gpu["kernels"] == 0) and gpu["kernels_ended"] - ended

        kernels = [exchange()] if world.rank < 2 else []
        dist.barrier(world.group)
        works(world)
        return kernels and [*kernels, exchange()]

    assert gpus.run_world(main, 3) == [[3, 1], [3, 1], []]


@pytest.mark.parametrize("connected", [False, True])
def test_a_batch_can_feed_receives_that_wait_in_turn(gpus, connected):
    def main(world, device):
        if connected:
            warm(world)
        if world.rank == 1:
            return batch(world, *[(dist.isend, data(index, 5), 0) for index in range(3)]).wait(LONG)
        for index in range(3):
            transfer(world, tensor := ones(5)).wait(LONG)
            same(tensor, data(index, 5))
        return None

    gpus.run_world(main, 2)


def test_a_small_batch_times_out_while_nccl_hangs_in_forming_the_worlds_communicator(gpus):
    def main(world, device):
        gpu["hold_init"] = 1
        world._backend.bind(device.index)
        world._backend.connect(False)
        if world.rank == 0:
            world._backend._set_default_timeout(5 * BRIEF)
            batch(world, (dist.isend, ones(1), 1))
        return until(lambda: world.error, 15).cause

    assert gpus.run_world(main, 3) == ["timeout"] * 3


def test_operations_on_one_tensor_keep_their_order_without_a_wait(gpus):
    def main(world, device):
        tensor = data(world.rank, 9)
        for _ in range(2):  # While connecting, and afterwards.
            tensor.copy_(data(world.rank, 9))
            gpu["hold_kernels"] = 1
            transfer(world, tensor)
            reduce_async(world, tensor)
            (dist.irecv if world.rank else dist.isend)(tensor, 1 - world.rank, world.group)
            gpu["hold_kernels"] = 0
            world.synchronize()
            same(tensor, 2 * data(1, 9))

    gpus.run_world(main, 2)


def test_a_result_is_not_taken_from_a_later_transfer_on_another_communicator(gpus):
    checked = Flags()

    def main(world, device):
        operation = dist.isend if world.rank else dist.irecv
        batch(world, (operation, ones(1), 1 - world.rank)).wait(LONG)
        warm(world)
        if world.rank == 0:
            gpu["hold_kernels"] = 1  # The sender's kernel ends, but the receiver's does not.
        first = transfer(world, ones(1))
        second = batch(world, (operation, ones(1), 1 - world.rank))
        if world.rank == 1:
            with pytest.raises(TimeoutError):
                first.wait(BRIEF)
            checked.set()
        checked.wait()
        gpu["hold_kernels"] = 0
        assert first.wait(LONG)
        assert second.wait(LONG)

    gpus.run_world(main, 2)
