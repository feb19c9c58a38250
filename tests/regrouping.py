"""Helpers for tests that change a world's membership."""

import functools
import os

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli.status import _worlds_in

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


def status_of(store, name="w"):
    """What `multiworld status` shows for this world. One that has no record has no state."""
    worlds = _worlds_in(_client(store, os.getpid()))
    absent = {"state": None, "epoch": None, "max_size": None, "members": [], "spares": []}
    return next((world for world in worlds if world["name"] == name), absent)


def spare_labels(store, name="w"):
    return [spare["label"] for spare in status_of(store, name)["spares"]]


@functools.lru_cache(maxsize=1)
def _client(store, _pid):
    """One connection per process, since these helpers are polled."""
    return mw.connect_store(store)


def recover(world, **options):
    until(lambda: world.error)
    world.regroup(**options)
    return gather_pids(world)
