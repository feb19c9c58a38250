"""Counts the CUDA and NCCL calls behind an operation. benchmarks/python/gpu.py times them."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from gpu_checks import same, total

from gpu.engine.helpers import data, gpu, ones, reduce_async, warm, works
from gpu.support import nccl_threads
from harness import until

pytestmark = pytest.mark.virtual


@contextlib.contextmanager
def counting(*names):
    """Gives a list that holds, after the block, how much each counter has grown."""
    before, growth = [gpu[name] for name in names], []
    yield growth
    growth += [gpu[name] - count for name, count in zip(names, before, strict=True)]


def test_a_synchronous_call_runs_on_the_current_stream_and_thread(gpus):
    def main(world, device):
        works(world)
        until(lambda: "mw-nccl-launch" not in nccl_threads())
        tensor = data(world.rank, 9)
        with counting("calls.cudaStreamWaitEvent", "calls.ncclAllReduce") as growth:
            for _ in range(8):
                dist.all_reduce(tensor, group=world.group)
                assert "mw-nccl-launch" not in nccl_threads()
        assert growth == [0, 8]
        same(tensor, total(world, 9) * 2**7)

    gpus.run_world(main, 2)


def test_equal_lists_take_one_call_of_nccl_and_match_the_flat_form(gpus):
    def main(world, device):
        rank, group = world.rank, world.group
        names = "ReduceScatter", "AllGather", "Reduce", "Broadcast"
        with counting(*(f"calls.nccl{name}" for name in names)) as growth:
            full, shard = data(rank, 12), ones(4)
            blocks = [ones(4) for _ in range(3)]
            if rank == 0:
                dist.reduce_scatter_tensor(shard, full, group=group)
                dist.all_gather_into_tensor(full, shard, group)
            else:
                dist.reduce_scatter(shard, [block.clone() for block in full.chunk(3)], group=group)
                dist.all_gather(blocks, shard, group)
            world.synchronize()
        assert growth == [1, 1, 0, 0]
        same(full if rank == 0 else torch.cat(blocks), total(world, 12))

    gpus.run_world(main, 3)


@pytest.mark.parametrize("on_device", [False, True])
def test_premul_sum_makes_no_copy(gpus, on_device):
    def main(world, device):
        tensor = data(world.rank, 1 << 16)
        op = dist._make_nccl_premul_sum(ones(1) / 2 if on_device else 0.5)
        torch.cuda.reset_peak_memory_stats()
        with counting("calls.ncclRedOpCreatePreMulSum", "calls.ncclRedOpDestroy") as growth:
            dist.all_reduce(tensor, op, world.group)
        assert growth == [1, 1]
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < tensor.nbytes
        same(tensor, total(world, 1 << 16) / 2)

    gpus.run_world(main, 2)


def test_ranks_may_differ_in_memory_format(gpus):
    """This is the reason why a channels-last tensor is copied first."""

    def main(world, device):
        layout = torch.channels_last if world.rank else torch.contiguous_format
        tensor = data(world.rank, 48).view(2, 4, 3, 2).contiguous(memory_format=layout)
        dist.all_reduce(tensor, group=world.group)
        same(tensor, total(world, 48).view(2, 4, 3, 2))

    gpus.run_world(main, 2)


def test_all_to_all_sends_no_control_message_per_block(gpus):
    def main(world, device):
        works(world)
        before = world.stats()["bytes_sent"]
        reduce_async(world, ones(6))
        world.synchronize()
        between = world.stats()["bytes_sent"]
        dist.all_to_all_single(ones(6), ones(6), group=world.group)
        world.synchronize()
        return world.stats()["bytes_sent"] - between - (between - before)

    # One checksum with its frame, from each rank but the root.
    assert max(gpus.run_world(main, 6)) < 100


def test_a_long_wait_sleeps_in_cuda_and_does_not_poll(gpus):
    def main(world, device):
        warm(world)
        gpu["hold_kernels"] = 1
        reduce_async(world)

        def release():
            until(lambda: gpu["calls.cudaEventSynchronize"] > before)
            gpu["hold_kernels"] = 0

        before = gpu["calls.cudaEventSynchronize"]
        threading.Thread(target=release).start()
        world.synchronize()
        until(lambda: "mw-nccl-wait" not in nccl_threads())

    gpus.run_world(main, 2)
