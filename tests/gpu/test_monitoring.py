"""Waits for CUDA work, in `waited_for` and in `multiworld status --live`."""

import time

import torch
import torch.distributed as dist

import multiworld as mw

from gpu.support import warm
from harness import Flags
from monitoring.command import Status


def test_everyone_charges_the_rank_that_calls_late(gpus):
    def main(world, device):
        warm(world, device)
        is_clear = torch.tensor([False])
        while not is_clear:
            time.sleep(0.3 if world.rank == 1 else 0)
            dist.all_reduce(torch.ones(1, device=device), group=world.group)
            world.synchronize()
            waited = world.stats()["waited_for"]
            share = waited.pop(1, 0) - max(waited.values(), default=0)
            is_clear[0] = world.rank == 1 or share > 0.2
            dist.all_reduce(is_clear, dist.ReduceOp.MIN, group=world.group)

    gpus.run_world(main, 3)


def test_the_status_shows_whom_a_kernel_waits_for(gpus, cluster):
    status, is_warm, seen = Status(cluster, cluster.start_store()), Flags(3), Flags()

    def main(rank, device):
        world = mw.create_world("w", rank, 3, status.store)
        warm(world, device)
        is_warm.set(rank)
        if rank == 1:
            seen.wait()
        dist.all_reduce(torch.ones(1, device=device), group=world.group)
        torch.cuda.synchronize()
        world.synchronize()

    members = gpus.start_ranks(main, 3)
    is_warm.wait()
    operation = "all_reduce(float32[1], SUM) over NCCL"
    world = status.until_members("operation", [operation, None, operation])
    assert [member["waiting_for"] for member in world["members"]] == [[1], [], [1]]
    seen.set()
    gpus.results(members)
