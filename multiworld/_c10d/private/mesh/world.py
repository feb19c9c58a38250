"""A DeviceMesh that takes its ranks and groups from a world instead of the default group."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.private import callers
from multiworld._c10d.private.mesh import layout
from multiworld._c10d.private.mesh.base import CustomMesh, Names, axes_of, torch_layout_of
from multiworld._c10d.private.mesh.layout import Axes

# Turns a mesh's record into the value of its `__reduce__`.
Reducer = Callable[[dict[str, Any]], tuple[Any, ...]]


class Context(Protocol):
    """What a mesh needs of its world. `multiworld._mesh` implements and documents it."""

    name: str
    rank: int
    size: int
    world_id: str
    cache_key: str
    independent: bool
    reducer: Reducer

    def check_current(self) -> None: ...
    def global_ranks(self) -> list[int]: ...
    def group_names(self, axes: Axes) -> list[str]: ...
    def groups(self) -> dict[str, dist.ProcessGroup]: ...
    def create_groups(self, axes: Axes) -> None: ...


@functools.lru_cache(maxsize=64)
def _rank_ids(world_id: str, size: int) -> tuple[int, ...]:
    """Placeholder ranks that differ between worlds. They exceed any real rank, and fit an int32."""
    return tuple(random.Random(world_id).sample(range(1 << 30, 1 << 31), size))


def _refuse_override(overrides: Sequence[tuple[object, object]]) -> None:
    if any(override != (None, None) for override in overrides):
        raise ValueError(
            "backend_override is not possible: a mesh's groups are made like its world"
        )


class WorldMesh(CustomMesh):
    """Holds no process group, but looks its world up by name whenever torch asks for one.

    Properties replace the fields in which a plain mesh stores its ranks and groups.
    """

    def __init__(
        self,
        context: Context,
        device_type: str,
        axes: Axes,
        names: Names,
        root: DeviceMesh | None = None,
    ) -> None:
        self._context = context
        self._ids = _rank_ids(context.world_id, context.size)
        super().__init__(
            device_type, axes, names, root, self._rank_map, self._ids, context.cache_key
        )

    @property
    def _rank_map(self) -> torch.Tensor:
        """The placeholder ranks, but with the real global rank for this process.

        FSDP2 concatenates two of our meshes into a plain one, which inherits this map. That mesh
        finds its coordinate by the global rank, and the placeholders keep it unique to the world.
        """
        ranks = list(self._ids)
        ranks[self._context.rank] = self.get_rank()
        return torch.tensor(ranks, dtype=torch.int, device="cpu")

    @_rank_map.setter
    def _rank_map(self, value: torch.Tensor) -> None:
        """Ignores the assignment in torch's constructor."""

    @property
    def _pg_registry(self) -> dict[str, dist.ProcessGroup]:
        return self._context.groups()

    @_pg_registry.setter
    def _pg_registry(self, value: dict[str, dist.ProcessGroup]) -> None:
        """Ignores the assignment in torch's constructor."""

    @property
    def _coordinate_on_dim(self) -> tuple[int, ...] | None:
        """Raises on a stale mesh. Optimizers and checkpoints read this, but ask for no group."""
        self._context.check_current()
        return self._coordinate

    @_coordinate_on_dim.setter
    def _coordinate_on_dim(self, value: tuple[int, ...] | None) -> None:
        self._coordinate = value

    @property
    def _dim_group_names(self) -> list[Any]:  # type: ignore[override]
        return self._context.group_names(self._axes)

    @property
    def mesh(self) -> torch.Tensor:
        if self._context.independent:
            callers.refuse_partial_resharding(self._context.name)
        global_ranks = self._context.global_ranks()
        ranks = layout.ranks_along(sum(self._axes, ()), self._context.rank)
        members = [global_ranks[rank] for rank in ranks]
        return torch.tensor(members, dtype=torch.int, device="cpu").view(self.shape)

    def get_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else self._context.rank

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        flattened, rank = self._get_root_mesh()._flatten_mapping, self._context.rank
        if isinstance(mesh_dim, str) and mesh_dim in flattened:
            return flattened[mesh_dim].get_local_rank()
        return layout.ranks_along(self._axes[self._dim_index(mesh_dim)], rank).index(rank)

    def get_coordinate(self) -> tuple[int, ...] | None:
        if self._context.size > 1 and not dist.is_initialized():
            callers.refuse_uncoordinated_save(self._context.name)
        return self._coordinate_on_dim

    def _derive(self, axes: Axes, names: Names) -> "WorldMesh":
        return WorldMesh(self._context, self._device_type, axes, names, self._get_root_mesh())

    def _create_sub_mesh(self, layout: Any, submesh_dim_names: tuple[str, ...]) -> DeviceMesh:
        return self._derive(axes_of(layout), submesh_dim_names)

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        """Dynamo traces this method, and allows it only the members that a plain mesh has."""
        if not self._mesh_dim_names:
            raise RuntimeError("cannot flatten a mesh that has no mesh_dim_names")
        name = mesh_dim_name or "_".join(self._mesh_dim_names)
        if self._mesh_dim_names == (name,):
            return self
        self._create_flatten_mesh(name, (backend_override, None))
        return self._get_root_mesh()._flatten_mapping[name]

    def _create_flatten_mesh(
        self, mesh_dim_name: str, backend_override: Any = (None, None)
    ) -> None:
        _refuse_override([backend_override])
        root, name = self._get_root_mesh(), mesh_dim_name
        flat = self._derive((layout.flatten(self._axes),), (name,))
        if name in (root._mesh_dim_names or ()) or root._flatten_mapping.get(name, flat) != flat:
            raise ValueError(f"{root} has another dimension named {name!r}")
        if name not in root._flatten_mapping:
            self._context.create_groups(flat._axes)
            root._flatten_mapping[name] = flat

    def _create_unflatten_mesh(
        self,
        dim: int,
        mesh_sizes: tuple[int, ...],
        mesh_dim_names: tuple[str, ...],
        backend_override: Any = ((None, None),),
    ) -> DeviceMesh:
        _refuse_override(backend_override)
        inner = layout.row_major(mesh_sizes, self.size(dim))
        axes, names = list(self._axes), list(self._mesh_dim_names or ())
        axes[dim : dim + 1] = axes_of(self._layout[dim].composition(torch_layout_of(inner)))
        names[dim : dim + 1] = mesh_dim_names
        self._context.create_groups(tuple(axes))
        return self._derive(tuple(axes), tuple(names))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, world={self._context.name!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        root = self._get_root_mesh()
        flattened = {name: axes_of(flat._layout)[0] for name, flat in root._flatten_mapping.items()}
        record = {
            "world": self._context.name,
            "size": self._context.size,
            "device_type": self._device_type,
            "shape": tuple(root.shape),
            "names": root._mesh_dim_names,
            "flattened": flattened,
            "view": None if self is root else (self._axes, self._mesh_dim_names),
        }
        return self._context.reducer(record)


def restore_mesh(context: Context, device_type: str, record: dict[str, Any]) -> WorldMesh:
    """Unpickles a mesh. It creates no group, because the other members may not be loading it."""
    axes = layout.row_major(record["shape"], context.size)
    root = WorldMesh(context, device_type, axes, record["names"])
    for name, axis in record["flattened"].items():
        root._flatten_mapping[name] = root._derive((axis,), (name,))
    return root if record["view"] is None else root._derive(*record["view"])
