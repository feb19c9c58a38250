"""Helpers for tests that use the virtual GPU's knobs to force timings that are rare on hardware."""

import datetime
import importlib

import gpu_checks
import torch
import torch.distributed as dist

from harness import blame, broken_by

BRIEF = datetime.timedelta(milliseconds=100)
LONG = datetime.timedelta(seconds=50)


class _Knobs:
    """`gpu[name]` is one of this process's knobs or counters. See virtual_gpu.py."""

    def __getitem__(self, name):
        return importlib.import_module("virtual_gpu").get(name)

    def __setitem__(self, name, value):
        importlib.import_module("virtual_gpu").set(name, int(value))


gpu = _Knobs()


def data(rank, count):
    return gpu_checks.data(rank, count, "cuda")


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def reduce_async(world, tensor=None):
    tensor = data(world.rank, 9) if tensor is None else tensor
    return dist.all_reduce(tensor, group=world.group, async_op=True)


def transfer(world, tensor, tag=0):
    """Starts a transfer from rank 1 to rank 0."""
    return (dist.isend if world.rank else dist.irecv)(tensor, 1 - world.rank, world.group, tag)


def batch(world, *operations):
    """Each operation is a function, a tensor and a peer. Returns the one Work."""
    [work] = dist.batch_isend_irecv(
        [dist.P2POp(op, each, group=world.group, group_peer=peer) for op, each, peer in operations]
    )
    return work


def works(world):
    """Asserts that an all_reduce gives the right result."""
    dist.all_reduce(tensor := data(world.rank, 9), group=world.group)
    world.synchronize()
    gpu_checks.same(tensor, gpu_checks.total(world, 9))


def warm(world):
    """Sets up the two communicators that `reduce_async` and `transfer` use."""
    works(world)
    if world.rank < 2:
        transfer(world, ones(1))
    world.synchronize()
    dist.barrier(world.group)


def failure_of(work):
    return blame(broken_by(work.wait, LONG))


def is_torn_down():
    return gpu["communicators"] == 0
