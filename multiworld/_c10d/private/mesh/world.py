"""A DeviceMesh that takes its ranks and groups from a world instead of the default group."""

import functools
import random
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import _mesh_layout
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.private.callers import refuse_partial_resharding, refuse_uncoordinated_save
from multiworld._c10d.private.mesh import layout
from multiworld._c10d.private.mesh.layout import Axes, Axis

Names = tuple[str, ...] | None


class Place(Protocol):
    """One member's place in a world that is known by name."""

    @property
    def name(self) -> str: ...
    @property
    def identity(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def independent(self) -> bool: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def require_current(self) -> None: ...
    def labels(self) -> list[int]: ...
    def group_names(self, axes: Axes) -> list[str]: ...
    def groups(self) -> dict[str, dist.ProcessGroup]: ...
    def found_together(self, axes: Axes) -> None: ...
    def reduce(self, device_type: str, shapes: dict[str, Any]) -> tuple[Any, ...]: ...


def _layout_of(axes: Axes) -> Any:
    module: Any = _mesh_layout
    pairs = [tuple(zip(*axis or [(1, 1)], strict=True)) for axis in axes]
    if hasattr(module, "_FlatLayout"):
        return module._MeshLayout([module._FlatLayout(*pair) for pair in pairs])
    # Torch 2.11 wants plain numbers where a dimension has one stride.
    sizes, strides = (
        [each[0] if len(each) == 1 else each for each in side] for side in zip(*pairs, strict=True)
    )
    return module._MeshLayout(tuple(sizes), tuple(strides))


def _axes_of(torch_layout: Any) -> Axes:
    return tuple(tuple(torch_layout[i].sizes_and_strides) for i in range(len(torch_layout)))


@functools.lru_cache(maxsize=64)
def _marks(identity: str, size: int) -> tuple[int, ...]:
    """Stand-ins for ranks: above any real one, within an int32, and each drawn anew per world."""
    return tuple(random.Random(identity).sample(range(1 << 30, 1 << 31), size))


def _refuse_override(overrides: Sequence[tuple[object, object]]) -> None:
    if any(override != (None, None) for override in overrides):
        raise ValueError(
            "backend_override is not possible: a mesh's groups are made like its world"
        )


class WorldMesh(DeviceMesh):
    """Holds no group: it looks its world up by name whenever torch asks for one.

    Torch caches sharding decisions and compiled graphs by mesh equality, which ignores groups. So
    the two fields that equality does read and that nothing else needs, `_flatten_rank_map` and
    `_thread_id`, identify the world and this member's rank in it.
    """

    def __init__(
        self,
        place: Place,
        device_type: str,
        axes: Axes,
        names: Names,
        root: "WorldMesh | None" = None,
    ) -> None:
        torch_layout = _layout_of(axes)
        self._place, self._axes = place, _axes_of(torch_layout)
        self._flatten_rank_map = marks = _marks(place.identity, place.size)
        super().__init__(
            device_type,
            mesh_dim_names=names,
            _init_backend=False,
            _rank=self.get_rank(),
            _layout=torch_layout,
            _rank_map=self._rank_map,
            _root_mesh=root,
        )
        self._flatten_rank_map = marks
        self._thread_id = f"{place.identity} {place.version}"  # type: ignore[assignment]

    @property
    def _rank_map(self) -> torch.Tensor:
        """For the plain mesh that FSDP2 joins two of ours into, where only this reaches.

        That mesh finds its coordinate by the global rank, and still differs from world to world.
        """
        marks = list(self._flatten_rank_map)
        marks[self._place.rank] = self.get_rank()
        return torch.tensor(marks, dtype=torch.int, device="cpu")

    @_rank_map.setter
    def _rank_map(self, value: torch.Tensor) -> None:
        """It follows the default group, so there is nothing to keep."""

    @property
    def _pg_registry(self) -> dict[str, dist.ProcessGroup]:
        return self._place.groups()

    @_pg_registry.setter
    def _pg_registry(self, value: dict[str, dist.ProcessGroup]) -> None:
        """The world has the groups."""

    @property
    def _coordinate_on_dim(self) -> tuple[int, ...] | None:
        """Optimizers and checkpoints ask a mesh for this and for no group, so it is checked too."""
        self._place.require_current()
        return self._coordinate

    @_coordinate_on_dim.setter
    def _coordinate_on_dim(self, value: tuple[int, ...] | None) -> None:
        self._coordinate = value

    @property
    def _dim_group_names(self) -> list[Any]:  # type: ignore[override]
        return self._place.group_names(self._axes)

    @property
    def mesh(self) -> torch.Tensor:
        if self._place.independent:
            refuse_partial_resharding(self._place.name)
        labels = self._place.labels()
        ranks = layout.ranks_along(sum(self._axes, ()), self._place.rank)
        mine = torch.tensor([labels[rank] for rank in ranks], dtype=torch.int, device="cpu")
        return mine.view(self.shape)

    def get_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else self._place.rank

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"a mesh of {self.ndim} dimensions needs mesh_dim")
        if not isinstance(mesh_dim, str):
            axis = self._axes[mesh_dim or 0]
        elif mesh_dim in (flattened := self._root()._flatten_mapping):
            axis = _axes_of(flattened[mesh_dim]._layout)[0]
        else:
            axis = self._axes[self._get_mesh_dim_by_name(mesh_dim)]
        return layout.index_along(axis, self._place.rank)

    def get_coordinate(self) -> tuple[int, ...] | None:
        if self._place.size > 1 and not dist.is_initialized():
            refuse_uncoordinated_save(self._place.name)
        return self._coordinate_on_dim

    def _root(self) -> "WorldMesh":
        root = self._get_root_mesh()
        assert isinstance(root, WorldMesh)
        return root

    def _derive(self, axes: Axes, names: Names) -> "WorldMesh":
        return WorldMesh(self._place, self._device_type, axes, names, self._root())

    def _create_sub_mesh(self, layout: Any, submesh_dim_names: tuple[str, ...]) -> DeviceMesh:
        return self._derive(_axes_of(layout), submesh_dim_names)

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        """Dynamo traces this, and lets it use only the members that a plain mesh has."""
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
        root, name = self._root(), mesh_dim_name
        flat = self._derive((layout.flattened(self._axes),), (name,))
        if name in (root._mesh_dim_names or ()) or root._flatten_mapping.get(name, flat) != flat:
            raise ValueError(f"{root} has another dimension named {name!r}")
        if name not in root._flatten_mapping:
            self._place.found_together(flat._axes)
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
        axes[dim : dim + 1] = _axes_of(self._layout[dim].composition(_layout_of(inner)))
        names[dim : dim + 1] = mesh_dim_names
        self._place.found_together(tuple(axes))
        return self._derive(tuple(axes), tuple(names))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, world={self._place.name!r})"

    def __deepcopy__(self, memo: object) -> "WorldMesh":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        root = self._root()
        flattened: dict[str, Axis] = {
            name: _axes_of(flat._layout)[0] for name, flat in root._flatten_mapping.items()
        }
        shapes = {
            "shape": tuple(root.shape),
            "names": root._mesh_dim_names,
            "flattened": flattened,
            "view": None if self is root else (self._axes, self._mesh_dim_names),
        }
        return self._place.reduce(self._device_type, shapes)

    @staticmethod
    def restored(place: Place, device_type: str, shapes: dict[str, Any]) -> "WorldMesh":
        """The inverse of pickling. It founds no group, since the other members may not call it."""
        axes = layout.row_major(shapes["shape"], place.size)
        root = WorldMesh(place, device_type, axes, shapes["names"])
        for name, axis in shapes["flattened"].items():
            root._flatten_mapping[name] = root._derive((axis,), (name,))
        return root if shapes["view"] is None else root._derive(*shapes["view"])
