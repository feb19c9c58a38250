"""Tensors whose storage is reallocated while an operation on them is pending."""

import tempfile

import numpy
import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, memory

COUNT = 1 << 24  # Large enough to be unmapped when it is freed, so that a later use would crash.


def mapped_from_a_file():
    with tempfile.NamedTemporaryFile() as file:
        torch.save(torch.ones(1 << 16), file.name)
        return torch.load(file.name, mmap=True)


MOVES = {
    "grown": lambda tensor: tensor.resize_(4 * COUNT),
    "emptied": lambda tensor: tensor.untyped_storage().resize_(0),
    "shared": lambda tensor: tensor.share_memory_(),
}
KINDS = {
    "contiguous": lambda: torch.ones(COUNT),
    "strided": lambda: torch.ones(COUNT)[::4096],
    "mapped": mapped_from_a_file,
    "numpy": lambda: torch.from_numpy(numpy.ones(COUNT, numpy.float32)),
}


@pytest.mark.parametrize(
    ("kind", "move"),
    [("contiguous", move) for move in MOVES]
    + [("strided", "emptied"), ("numpy", "shared"), ("mapped", "shared")],
)
def test_an_output_that_moves_is_an_error_on_its_rank_alone(cluster, kind, move):
    moved = Flags()

    def main(world):
        tensor = KINDS[kind]()
        if world.rank == 1:
            moved.wait()
        work = dist.all_reduce(tensor, group=world.group, async_op=True)
        if world.rank == 0:
            MOVES[move](tensor)
            moved.set()
            with pytest.raises(RuntimeError, match="resized or moved to shared memory"):
                work.wait()
        else:
            work.wait()
            assert tensor.eq(2).all()
        dist.barrier(world.group)

    cluster.run_world(main, 2)


def test_synchronize_reports_a_move_for_work_that_was_dropped(cluster):
    moved = Flags()

    def main(world):
        tensor = torch.ones(4)
        if world.rank == 1:
            moved.wait()
            return dist.all_reduce(tensor, group=world.group)
        dist.all_reduce(tensor, group=world.group, async_op=True)
        tensor.share_memory_()
        moved.set()
        with pytest.raises(RuntimeError, match="may not hold the result"):
            world.synchronize()
        return world.synchronize()

    cluster.run_world(main, 2)


def test_a_send_carries_what_its_tensor_held_and_the_memory_is_then_freed(cluster):
    moved = Flags()

    def main(world):
        if world.rank == 1:
            moved.wait()
            dist.recv(tensor := torch.zeros(COUNT), group=world.group, group_src=0)
            return bool(tensor.eq(1).all())
        work = dist.isend(tensor := torch.ones(COUNT), group=world.group, group_dst=1)
        held = memory()
        tensor.untyped_storage().resize_(0)
        moved.set()
        work.wait()
        return held - memory() > 2 * COUNT

    assert cluster.run_world(main, 2) == [True, True]


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_tensor_is_ordinary_again_after_the_wait(cluster, strategy):
    started = Flags()

    def main(world):
        torch.multiprocessing.set_sharing_strategy(strategy)
        plain, shared = torch.ones(4), torch.ones(4).share_memory_()
        if world.rank == 1:
            started.wait()
        works = [
            dist.all_reduce(each, group=world.group, async_op=True) for each in (plain, shared)
        ]
        started.set()
        assert shared.is_shared()
        for work in works:
            work.wait()
        plain.resize_(1000).share_memory_()
        works[0].wait()
        world.synchronize()
        assert plain[:4].tolist() == shared.tolist() == [2] * 4

    cluster.run_world(main, 2)


def test_a_tensor_larger_than_its_storage_is_refused():
    def main(world):
        for view in torch.ones(8), torch.ones(8)[::2], torch.ones(8)[6:]:
            view.untyped_storage().resize_(16)
            with pytest.raises(ValueError, match="storage, which has been resized to 16"):
                world.group.allreduce([view])

    mw.testing.run_ranks(main, 1)
