"""Creates and restores the meshes of `World.mesh`, and connects them to their world."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.groups import OwnGroup
from multiworld._c10d.private.mesh import layout
from multiworld._c10d.private.mesh.layout import Axes
from multiworld._c10d.private.mesh.world import Reducer, WorldMesh, restore_mesh
from multiworld._checks import choice
from multiworld._core import registry, subworlds
from multiworld._core.state import WorldState


class MeshContext:
    """Finds a mesh's world by name at every use, and checks that the mesh still fits that world."""

    def __init__(self, world: WorldState, reducer: Reducer) -> None:
        self._scope = registry.lookup(world.core).scope  # Raises if the world is destroyed.
        self.reducer = reducer
        epoch = world.core.epoch
        self.name, self.rank, self.size = world.core.name, epoch.rank, epoch.size
        self._member, self._reorderings = epoch.members()[self.rank][0], world.reorderings
        self.world_id = repr((self._scope, self.name))
        # Meshes from before and after a change of ranks must be unequal for torch's caches.
        suffix = f".{self._reorderings}" if self._reorderings else ""
        self.cache_key = f"{self.world_id} {self.rank}{suffix}"
        # True if the world's processes may differ from those of the default group.
        self.independent = isinstance(world.group, OwnGroup)

    def _world(self) -> WorldState:
        world = _world_for(self.name, self.size, self._scope)
        epoch = world.core.epoch
        if epoch.rank != self.rank:
            raise ValueError(
                epoch.with_labels(
                    f"this mesh was made for rank {self.rank} of world {self.name!r}, but this"
                    f" process now has rank {epoch.rank}: make a new one with world.mesh()"
                )
            )
        # Members whose rank has changed raise above. Raise here too, or we would wait for them.
        if world.reorderings != self._reorderings and self._member in dict(epoch.members()):
            raise ValueError(
                f"other members of world {self.name!r} have changed their ranks since this mesh"
                " was made: make a new one with world.mesh()"
            )
        return world

    def check_current(self) -> None:
        """Raises if the world's ranks have changed. A mesh without a world is harmless."""
        if registry.find(self.name, self._scope) is not None:
            self._world()

    def global_ranks(self) -> list[int]:
        return self._world().group.global_ranks()

    def group_names(self, axes: Axes) -> list[str]:
        """Names this member's group along each axis, and creates the groups that are missing."""
        world, members = self._world(), [layout.ranks_along(axis, self.rank) for axis in axes]
        return [subworlds.mesh_group(world, ranks).group_name for ranks in members]

    def groups(self) -> dict[str, dist.ProcessGroup]:
        return {group.group_name: group for group in subworlds.mesh_groups(self._world())}

    def create_groups(self, axes: Axes) -> None:
        """Creates the groups along `axes`. Every member of the world must call it."""
        self.group_names(axes)
        if any(len(layout.ranks_along(axis, self.rank)) < self.size for axis in axes):
            # The member that hosts the store must not exit while other groups are still forming.
            dist.barrier(self._world().group.get())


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
    context = MeshContext(world, reducer)
    axes = layout.row_major((context.size,) if shape is None else shape, context.size)
    device_type = _checked_device_type(device_type)
    mesh = WorldMesh(context, device_type, axes, _checked_names(names, len(axes)))
    # DTensor and FSDP put their shards on the current device.
    if device_type == "cuda" and world.device is not None and world.device.index is not None:
        torch.cuda.set_device(world.device)
    context.create_groups(axes)
    return mesh


def restore(record: dict[str, Any], reducer: Reducer) -> DeviceMesh:
    context = MeshContext(_world_for(record["world"], record["size"]), reducer)
    return restore_mesh(context, _checked_device_type(record["device_type"]), record)
