"""Installs the Python functions that the extension calls. csrc/torch/hooks.h says when it does."""

import logging
from collections.abc import Callable

from multiworld._c10d.groups import Backend, TorchGroup
from multiworld._c10d.private import callers, tables
from multiworld._core import registry, subworlds
from multiworld._core.epoch_sync import changing_members, sync_epoch
from multiworld._extension import C


def _change_members(core: C.World, change: Callable[[], None]) -> None:
    with changing_members(registry.lookup(core)):
        change()


def _hand_over(core: C.World, shrink: Callable[[], Backend]) -> None:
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


C.install_hooks(
    # The logger has no handler or level of its own. So until a program configures logging, warnings
    # go to stderr and the other lines are dropped.
    log=logging.getLogger("multiworld").log,
    forget_batch=tables.forget_batch,
    change_members=_change_members,
    hand_over=_hand_over,
    split=subworlds.split,
    merge=subworlds.merge,
    before_fake_data=callers.refuse_invented_objects,
)
