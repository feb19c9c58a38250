"""The settings in which a world relates to the default group, and a small model to train."""

import contextlib
import copy
import functools

import torch
import torch._dynamo  # Optimizers need it. Importing it here saves time in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import multiworld as mw

from harness import Cluster, free_address

SETTINGS = [
    "default",
    "alone",
    "default_before",
    "default_after",
    "default_destroyed",
    "separate_jobs",
]


def join(setting, rank, size, addresses):
    """Returns the world, and a reference to its group from before the default group changes."""

    def init(backend, global_rank):
        dist.init_process_group(backend, f"tcp://{addresses[0]}", rank=global_rank, world_size=size)

    if setting == "default":
        init("multiworld", rank)
        return mw.world_of(), dist.group.WORLD
    if setting in ("default_before", "default_destroyed"):
        init("gloo", (rank + 1) % size)
    if setting == "separate_jobs":  # Each member is rank 0 of a job of its own.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    world = mw.create_world("test", rank, size, addresses[1])
    group = world.group
    if setting == "default_after":
        init("gloo", (rank + 1) % size)
    if setting == "default_destroyed":
        dist.barrier()
        dist.destroy_process_group()
    return world, group


def run_in(cluster, setting, client, size):
    """Runs `client(world, group)` on every member."""
    addresses = free_address(), free_address()

    def member(rank):
        world, group = join(setting, rank, size, addresses)
        result = client(world, group)
        dist.barrier(group)
        if dist.is_initialized():
            expected = {"default": rank, "separate_jobs": 0}.get(setting, (rank + 1) % size)
            assert dist.get_rank() == expected
            dist.barrier()
            dist.destroy_process_group()
        return result

    return cluster.run_ranks(member, size, hang_timeout=180)


def forked(test):
    """Runs a test in a child process. After backward, autograd may refuse to run in a fork."""

    @functools.wraps(test)
    def run(**arguments):
        with contextlib.closing(Cluster()) as cluster:
            cluster.start(lambda: test(**arguments)).result(hang_timeout=180)

    return run


def needs_default(world):
    """Makes `world` the default group only if there is none."""
    return contextlib.nullcontext() if dist.is_initialized() else world.as_default()


def random(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def mlp(seed=0):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(random(seed * 10 + index, *parameter.shape) / 2)
    return model


def train(model, share=0, shares=1, steps=range(3)):
    """Splits each batch into `shares` equal parts, and trains on part number `share`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(random(100 + step, 12, 6).chunk(shares)[share]).square().mean().backward()
        optimizer.step()
    return model


def trained_alone(model, **options):
    return train(copy.deepcopy(model), **options)


def full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_weights(model, reference, **tolerance):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(full_tensor(actual), full_tensor(expected), **tolerance)
