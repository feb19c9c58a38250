"""The functions that the extension calls. See csrc/torch/hooks.h."""

from collections.abc import Callable

from multiworld._c10d.groups import TorchGroup
from multiworld._c10d.private import tables
from multiworld._core import registry
from multiworld._core.epoch_sync import changing_members, sync_epoch
from multiworld._extension import C


def forget_batch(core: C.World) -> None:
    tables.forget_batch(core)


def change_members(core: C.World, change: Callable[[], None]) -> None:
    with changing_members(registry.lookup(core)):
        change()


def hand_over(core: C.World, shrink: Callable[[], C.ProcessGroupMultiWorld]) -> None:
    """Moves a world to the new group that `shrink_group` makes in place of the old one."""
    world = registry.lookup(core)
    if not isinstance(world.group, TorchGroup):
        raise ValueError(f"torch did not make the group of {core.name!r}: use world.regroup()")
    try:
        backend = shrink()
    except BaseException:  # Torch keeps the old group, although a new epoch may have started.
        sync_epoch(world)
        raise
    world.release_groups()
    world.group, world.synced_epoch = TorchGroup(backend, None), core.epoch
