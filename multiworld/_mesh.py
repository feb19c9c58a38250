"""Meshes over a world's members. A mesh names its world, and finds it again at every use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.groups import OwnGroup
from multiworld._c10d.private.mesh import layout
from multiworld._c10d.private.mesh.layout import Axes
from multiworld._c10d.private.mesh.world import WorldMesh
from multiworld._checks import choice
from multiworld._core import registry, subworlds
from multiworld._core.state import WorldState

# Turns a mesh's record into the value of its `__reduce__`.
Reducer = Callable[[dict[str, Any]], tuple[Any, ...]]

_ranks_along = functools.lru_cache(maxsize=256)(layout.ranks_along)


class _Place:
    def __init__(self, world: WorldState, reducer: Reducer) -> None:
        self._scope = registry.lookup(world.core).scope  # It raises for a destroyed world.
        self._reducer = reducer
        epoch = world.core.epoch
        self.name, self.rank, self.size = world.core.name, epoch.rank, epoch.size
        self.identity = repr((self._scope, self.name))
        self._member, self._reorderings = epoch.members()[self.rank][0], world.reorderings
        # Torch's caches must not give a mesh from before a reordering in place of a later one.
        self.version = f"{self.rank}.{self._reorderings}" if self._reorderings else str(self.rank)
        self.independent = isinstance(world.group, OwnGroup)  # Of the default group.

    def _world(self) -> WorldState:
        world = _world_for(self.name, self.size, self._scope)
        epoch = world.core.epoch
        if epoch.rank != self.rank:
            raise ValueError(
                f"this mesh is that of rank {self.rank} in world {self.name!r}, where this process"
                f" now has rank {epoch.rank}: make a new one with world.mesh()"
            )
        # Those whose rank has changed raise above, and this member would wait for them.
        if world.reorderings != self._reorderings and self._member in dict(epoch.members()):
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
        return self._world().group.global_ranks()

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
            dist.barrier(self._world().group.get())

    def reduce(self, device_type: str, shapes: dict[str, Any]) -> tuple[Any, ...]:
        record = {"world": self.name, "size": self.size, "device_type": device_type, **shapes}
        return self._reducer(record)


def _world_for(name: str, size: int, scope: str | None = None) -> WorldState:
    if (world := registry.find(name, scope)) is None:
        known = [each.core.name for each in registry.worlds()]
        raise ValueError(f"this mesh needs a world named {name!r}, but this process has {known}")
    if (actual := world.core.epoch.size) != size:
        raise ValueError(
            f"this mesh needs world {name!r} to have {size} members, but it has {actual}"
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
    world: WorldState,
    device_type: str,
    shape: Sequence[int] | None,
    names: Sequence[str] | None,
    reducer: Reducer,
) -> DeviceMesh:
    place = _Place(world, reducer)
    axes = layout.row_major((place.size,) if shape is None else shape, place.size)
    device_type = _checked_device_type(device_type)
    mesh = WorldMesh(place, device_type, axes, _checked_names(names, len(axes)))
    # DTensor and FSDP put their shards on the current device.
    if device_type == "cuda" and world.device is not None and world.device.index is not None:
        torch.cuda.set_device(world.device)
    place.found_together(axes)
    return mesh


def restore(record: dict[str, Any], reducer: Reducer) -> DeviceMesh:
    place = _Place(_world_for(record["world"], record["size"]), reducer)
    return WorldMesh.restored(place, _checked_device_type(record["device_type"]), record)
