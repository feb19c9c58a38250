"""Worlds that are made of some of another world's members: a mesh's groups, and splits.

They meet in their parent's store and have its settings.
"""

import dataclasses
import hashlib

import torch.distributed as dist

from multiworld import _create, _registry
from multiworld._extension import C
from multiworld._groups import Backend, OwnGroup, TorchGroup
from multiworld._world import World

_LONGEST_NAME = 160  # Bytes. It leaves a part's own parts room below the core's limit.


def _name_below(parent: World, suffix: str) -> str:
    """The same for all members and in every run, since stored DTensors may hold it."""
    name = f"{parent.name}/{suffix}"
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    start = name.encode()[: _LONGEST_NAME - 20].decode(errors="ignore")
    return f"{start}...{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _found(
    parent: World,
    name: str,
    ranks: tuple[int, ...],
    group_of: _create.GroupOf,
    timeout: float | None = None,
) -> World:
    epoch = parent._core.epoch
    settings = dataclasses.replace(
        parent._settings, min_size=1, timeout=timeout or parent._settings.timeout
    )

    def give_up_with_parent() -> None:
        if error := epoch.ending():  # A dead member would never come.
            raise error

    meet = _create.meeting_at(parent._group.store, settings, give_up_with_parent)
    with _registry.within(_registry.scope_of(parent)):
        return _create.found(name, ranks.index(epoch.rank), len(ranks), settings, meet, group_of)


def parts_of(parent: World) -> list[World]:
    return [part for epoch, part in list(parent._group.parts.values()) if epoch == parent.epoch]


def part(parent: World, ranks: tuple[int, ...], purpose: str = "") -> World:
    """The world of these members of `parent`, which all call this. It is founded at the first call.

    It breaks when its parent does, and the other way round, so that no member waits in one group
    for a peer that has failed in another. It ends with its parent, or with its parent's epoch.
    """
    if not purpose and len(ranks) == parent.size:
        return parent
    family, key = parent._group, (purpose, ranks)
    if (known := family.parts.get(key)) and known[0] == parent.epoch:
        return known[1]  # type: ignore[no-any-return]
    with family.founding:
        epoch = parent.epoch
        for stale in [each for each, (number, _) in family.parts.items() if number != epoch]:
            family.parts.pop(stale)[1].destroy()
        if key not in family.parts:
            name = _name_below(parent, purpose or ",".join(map(str, ranks)))
            world = _found(
                parent,
                name,
                ranks,
                lambda backend: OwnGroup(
                    backend, _registry.group_name(name), family.store, (family, ranks)
                ),
            )
            C.share_fate(world._core, parent._core, list(ranks))
            family.parts[key] = epoch, world
            if parent._core.destroyed:
                world.destroy()
        return family.parts[key][1]  # type: ignore[no-any-return]


def split(
    core: C.World, store: dist.Store, ranks: list[int], group_name: str, timeout: float
) -> Backend:
    """The backend for `ProcessGroup.split_group`: a world of its own, which fails alone."""
    parent = _registry.world_around(core)
    family = parent._group
    # Before 2.14, torch asks once per device type, with the same store.
    if family.last_split is None or family.last_split[0] is not store:
        family.splits[group_name] += 1
        name = _name_below(parent, f"{group_name}#{family.splits[group_name]}")
        world = _found(
            parent,
            name,
            tuple(ranks),
            lambda backend: TorchGroup(backend, group_name, family.store),
            timeout,
        )
        family.last_split = store, world._backend
    return family.last_split[1]
