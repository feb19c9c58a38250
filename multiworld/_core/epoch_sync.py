"""Updates torch's ranks and tables after a world's members have changed."""

import contextlib
import functools
from collections.abc import Iterator

import torch.distributed as dist

from multiworld._c10d.groups import Backend, OwnGroup, TorchGroup, is_default_overridden
from multiworld._c10d.private import sharded, tables
from multiworld._c10d.private.backends import has_only
from multiworld._core import stale_records
from multiworld._core.frameworks import warn_of_stale_frameworks
from multiworld._core.state import WorldState
from multiworld._errors import RegroupError
from multiworld._extension import C


@contextlib.contextmanager
def changing_members(world: WorldState) -> Iterator[None]:
    """Wraps a call that may start new epochs, as it may even if it raises."""
    name = world.core.name
    if world.core.destroyed:  # The call will report that. Torch may no longer know the group.
        yield
        return
    if not has_only(world.group.get(), (Backend,)):
        raise ValueError(
            "a group cannot change its members while it also holds another backend. Give"
            ' "multiworld" as its only backend, and leave TORCH_DISTRIBUTED_DEBUG=DETAIL unset'
        )
    if world.is_subworld:
        raise ValueError(f"{name!r} is part of a mesh: regroup the mesh's world instead")
    if isinstance(world.group, TorchGroup) and is_default_overridden():
        raise RegroupError(f"world {name!r} cannot regroup inside an as_default() block")
    with world.sync_lock:
        if world.is_syncing:  # A signal handler has interrupted this thread's own sync.
            raise RegroupError(f"world {name!r} did not regroup: it is regrouping already")
        renumberings, size = world.renumberings, world.synced_epoch.size
    try:
        yield
    finally:
        sync_epoch(world)
    # This comes last, since the program may have turned warnings into errors.
    if world.renumberings != renumberings and _may_serve_a_framework(world):
        warn_of_stale_frameworks(size, world.synced_epoch.size)


def _may_serve_a_framework(world: WorldState) -> bool:
    """Frameworks use the default group. A `Replicas` follows its world's ranks by itself."""
    is_default = not world.core.destroyed and world.group.get() is dist.group.WORLD
    return is_default and world.may_hold_shards


def sync_epoch(world: WorldState) -> None:
    """Brings torch up to the current epoch. Any thread may call it: only the first does so."""
    if world.core.destroyed:
        world.release()
        return
    with world.sync_lock:
        before, after = world.synced_epoch, world.core.epoch
        if after.number == before.number:
            return
        world.is_syncing = True
        try:
            _renumber(world, before, after)
            world.earlier_epochs, world.synced_epoch = world.earlier_epochs.plus(before), after
        except (RuntimeError, ValueError):
            if not world.core.destroyed:  # Otherwise torch has dropped the group meanwhile.
                raise
        finally:
            world.is_syncing = False
    world.group.backend.abandon_batch()
    world.group.backend.connect(False)


def _new_ranks(before: C.Epoch, after: C.Epoch) -> dict[int, int]:
    """Maps each survivor's old rank to its new one."""
    now = {member: rank for rank, (member, _) in enumerate(after.members())}
    return {old: now[member] for old, (member, _) in enumerate(before.members()) if member in now}


def _renumber(world: WorldState, before: C.Epoch, after: C.Epoch) -> None:
    new_ranks = _new_ranks(before, after)
    has_moved = any(old != new for old, new in new_ranks.items())
    world.reorderings += has_moved
    if has_moved or after.size != before.size:
        _invalidate_shards(world, before)
    world.release_subworlds(except_epoch=after.number)
    C.renumber(world.group.get(), after.rank, after.size)
    tables.move_ranks(world.group.get(), new_ranks)
    is_first_survivor = before.rank == min(new_ranks, default=None)
    if world.subworld_purposes and len(new_ranks) < before.size and is_first_survivor:
        stale_records.delete_in_background(world)


def _invalidate_shards(world: WorldState, before: C.Epoch) -> None:
    """Makes whatever is sharded by the ranks of `before` raise, instead of mixing up its shards."""
    backend, current = world.group.backend, world.group.get()

    @functools.cache
    def stale_group() -> dist.ProcessGroup:
        name = f"{current.group_name} in epoch {before.number}"
        world.set_stale_group(group := OwnGroup(backend.with_fixed_ranks(before), name))
        return group.get()

    if world.may_hold_shards:
        groups = [*world.fixed_groups.values(), *(each.group for each in world.mesh_subworlds())]
        sharded.replace_groups([current, *(each.get() for each in groups)], stale_group)
    world.release_fixed_groups()
    world.renumberings += 1
