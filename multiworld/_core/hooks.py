"""What the extension calls when torch, and not this package, has driven a backend."""

from collections.abc import Callable

from multiworld._c10d.groups import TorchGroup
from multiworld._c10d.private import tables
from multiworld._core import registry
from multiworld._core.epoch_sync import changing, follow
from multiworld._extension import C


def forget_batch(core: C.World) -> None:
    tables.forget_batch(core)


def change_members(core: C.World, change: Callable[[], None]) -> None:
    with changing(registry.world_around(core)._group):
        change()


def hand_over(core: C.World, shrink: Callable[[], C.ProcessGroupMultiWorld]) -> None:
    """For `shrink_group`, which destroys the old group and makes a new one."""
    world = registry.world_around(core)
    if not isinstance(world._group, TorchGroup):
        raise ValueError(f"torch did not make the group of {world.name!r}: use world.regroup()")
    before = core.epoch
    try:
        backend = shrink()
    except BaseException:  # Torch then keeps the old group, though the new epoch may have started.
        follow(world._group, before)
        raise
    world._group.release()
    world._backend, world._group = backend, TorchGroup(backend, None)
