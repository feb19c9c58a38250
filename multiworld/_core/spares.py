"""The order of spares, which the worlds of a replica's processes share.

A replica of several processes has each of them in another world, and trains only once all are
members. Those worlds must therefore admit the same replica, though none knows of the others.
"""

import hashlib
import os
import time

import torch.distributed as dist

from multiworld._c10d import ranks
from multiworld._core import registry
from multiworld._core.state import WorldState
from multiworld._extension import C

_LAUNCHER_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"


def spare_order() -> int:
    """A number that all processes of this replica share. A lone process gets the time instead."""
    if (replica := _replica_id()) is None:
        return time.time_ns()
    return int.from_bytes(hashlib.sha256(replica).digest()[:8], "big")


def _replica_id() -> bytes | None:
    if dist.is_initialized() and dist.get_world_size() > 1 and (job := ranks.job_id()):
        return job
    for world in registry.worlds():
        epoch = world.core.epoch
        if epoch.size > 1 and not may_have_spares(world):
            return b"%d" % min(member for member, _ in epoch.members())
    host, port, size = (os.environ.get(each, "").strip() for each in _LAUNCHER_VARIABLES)
    if host and port and size.isdecimal() and int(size) > 1:
        return os.fsencode(ranks.location_of(host, port))
    return None


def may_have_spares(world: WorldState) -> bool:
    return bool(world.core.max_size or world.joined_with.max_size)


def must_give_way(world: WorldState, store: dist.Store) -> bool:
    """Whether this member holds a place that an earlier replica needs, and cannot use it.

    Two worlds admit different replicas if a spare comes, or answers, in time for only one of them.
    Both worlds are then full, and both replicas wait for a process that is still a spare. The
    replica that is later in the order sees that in the records, and the earlier one never does.
    """
    epoch = world.core.epoch
    own_id = epoch.members()[epoch.rank][0]
    own_order = world.joined_with.order
    is_preceded = has_partner_waiting = False
    for _, value in C.read_records(store):
        if record := C.describe_record(value):
            orders = [order for _, order in record["spares"]]
            if any(member[0] == own_id for member in record["members"]):
                is_preceded = any(order < own_order for order in orders)
            elif own_order in orders:
                has_partner_waiting = True
    return is_preceded and has_partner_waiting
