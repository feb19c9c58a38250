"""Helpers for tests that change a world's membership."""

import os

import torch
import torch.distributed as dist

from harness import until


def gather_pids(world):
    """Gathers the members' process ids, in rank order, through the world's group."""
    pids = torch.empty(dist.get_world_size(world.group), dtype=torch.int64)
    dist.all_gather_into_tensor(pids, torch.tensor([os.getpid()]), world.group)
    assert (world.group.rank(), world.group.size()) == (world.rank, world.size)
    assert pids[world.rank] == os.getpid()
    return pids.tolist()


def pids(members):
    return [member.process.pid for member in members]


def recover(world, **options):
    until(lambda: world.error)
    world.regroup(**options)
    return gather_pids(world)
