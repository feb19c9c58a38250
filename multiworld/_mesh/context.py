"""Meshes over a world's members. A mesh names its world, and finds it again at every use."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld import _stored
from multiworld._c10d.groups import OwnGroup
from multiworld._c10d.private.mesh import layout
from multiworld._c10d.private.mesh.layout import Axes
from multiworld._c10d.private.mesh.world import WorldMesh
from multiworld._checks import choice
from multiworld._core import registry, subworlds
from multiworld._world import World

_ranks_along = functools.lru_cache(maxsize=256)(layout.ranks_along)


class _Place:
    def __init__(self, world: World) -> None:
        self._scope = registry.scope_of(world)
        self.name, self.rank, self.size = world.name, world.rank, world.size
        self.identity = repr((self._scope, self.name))
        self._member, self._reorderings = world.members[self.rank], world._group.reorderings
        # Torch's caches must not give a mesh from before a reordering in place of a later one.
        self.version = f"{self.rank}.{self._reorderings}" if self._reorderings else str(self.rank)
        self.independent = isinstance(world._group, OwnGroup)  # Of the default group.

    def _world(self) -> World:
        world = _world_for(self.name, self.size, self._scope)
        if world.rank != self.rank:
            raise ValueError(
                f"this mesh is that of rank {self.rank} in world {self.name!r}, where this process"
                f" now has rank {world.rank}: make a new one with world.mesh()"
            )
        # Those whose rank has changed raise above, and this member would wait for them.
        if world._group.reorderings != self._reorderings and self._member in world.members:
            raise ValueError(
                f"other members of world {self.name!r} have changed their ranks since this mesh"
                " was made: make a new one with world.mesh()"
            )
        return world

    def require_current(self) -> None:
        """Raises if the world has renumbered its members. Without a world, no shard can stray."""
        if registry.find(self.name, self._scope) is not None:
            self._world()

    def labels(self) -> list[int]:
        return self._world()._group.labels()

    def group_names(self, axes: Axes) -> list[str]:
        world = self._world()
        return [
            subworlds.mesh_group(world, _ranks_along(axis, self.rank)).group_name for axis in axes
        ]

    def groups(self) -> dict[str, dist.ProcessGroup]:
        return {group.group_name: group for group in subworlds.mesh_groups(self._world())}

    def found_together(self, axes: Axes) -> None:
        """Founds the groups of `axes`. Every member of the world calls it."""
        self.group_names(axes)
        if any(len(_ranks_along(axis, self.rank)) < self.size for axis in axes):
            # Or the member that hosts the store could leave while others are still meeting there.
            dist.barrier(self._world().group)

    def reduce(self, device_type: str, shapes: dict[str, Any]) -> tuple[Any, ...]:
        record = {"world": self.name, "size": self.size, "device_type": device_type, **shapes}
        return _stored.mesh, (_stored.MESH_FORMAT, record)


def _world_for(name: str, size: int, scope: str | None = None) -> World:
    if (world := registry.find(name, scope)) is None:
        known = [each.name for each in registry.worlds()]
        raise ValueError(f"this mesh needs a world named {name!r}, but this process has {known}")
    if world.size != size:
        raise ValueError(
            f"this mesh needs world {name!r} to have {size} members, but it has {world.size}"
        )
    return world


def _checked_names(names: Sequence[str] | None, dimensions: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mesh_dim_names must be a sequence of strings, not {names!r}")
    if len(names) != dimensions or len(set(names)) != dimensions:
        raise ValueError(f"mesh_dim_names must be {dimensions} different names, not {names!r}")
    return tuple(names)


def _checked_device_type(device_type: str) -> str:
    return choice("device_type", device_type, ("cpu", "cuda"))


def make_mesh(
    world: World, device_type: str, shape: Sequence[int] | None, names: Sequence[str] | None
) -> DeviceMesh:
    place = _Place(world)
    axes = layout.row_major((place.size,) if shape is None else shape, place.size)
    device_type = _checked_device_type(device_type)
    mesh = WorldMesh(place, device_type, axes, _checked_names(names, len(axes)))
    # DTensor and FSDP put their shards on the current device.
    if device_type == "cuda" and world.device is not None and world.device.index is not None:
        torch.cuda.set_device(world.device)
    place.found_together(axes)
    return mesh


def restore(record: dict[str, Any]) -> DeviceMesh:
    place = _Place(_world_for(record["world"], record["size"]))
    return WorldMesh.restored(place, _checked_device_type(record["device_type"]), record)
