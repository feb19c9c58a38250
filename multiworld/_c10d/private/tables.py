"""Finds and mends what torch's tables say about a backend's group."""

import torch.distributed as dist
from torch.distributed import distributed_c10d as _c10d

from multiworld._c10d.private import backends_of


def group_around(backend: object) -> dist.ProcessGroup:
    for group in list(_c10d._world.pg_map):
        if backend in backends_of(group):
            return group
    raise ValueError("the world's group has been destroyed")


def forget_batch(world: object) -> None:
    """Closes the batch that an exception has left open in torch's `_coalescing_manager`."""
    batches = _c10d._world.pg_coalesce_state
    for group in list(batches):
        if any(getattr(backend, "world", None) is world for backend in backends_of(group)):
            batches.pop(group, None)
