"""A DeviceMesh with a dimension that runs across replicas, and so changes its size."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.mesh.world import _axes_of, _layout_of


class Dimension(NamedTuple):
    """Crosses the replicas if `elastic`, and inside each the dimensions named in `fixed`."""

    name: str
    elastic: bool
    fixed: tuple[str, ...]


class Family(Protocol):
    """What a mesh shares with its slices."""

    @property
    def inner(self) -> DeviceMesh: ...
    @property
    def root(self) -> DeviceMesh: ...
    @property
    def flattened(self) -> dict[str, Dimension]: ...
    def place(self) -> tuple[int, int]: ...
    def group(self, dimension: Dimension) -> dist.ProcessGroup: ...
    def reduce(self, dimensions: tuple[Dimension, ...]) -> tuple[Any, ...]: ...


def line(inner: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """Some dimensions of `inner` as one. Its members all make the first call."""
    return inner[names] if len(names) == 1 else inner[names]._flatten()


class ElasticMesh(DeviceMesh):
    """Answers for all replicas, but its layout is that of one, with 1 for the elastic size.

    Torch hashes meshes, joins them and places shards by the layout, so none of that ever changes.
    A slice with no elastic dimension is a slice of the replica's own mesh.
    """

    def __init__(self, family: Family, dimensions: tuple[Dimension, ...], is_root: bool) -> None:
        self._family, self._dimensions = family, dimensions
        inner = family.inner
        self._lines = [line(inner, each.fixed) if each.fixed else None for each in dimensions]
        axes = tuple(() if each is None else _axes_of(each._layout)[0] for each in self._lines)
        super().__init__(
            inner.device_type,
            mesh_dim_names=tuple(each.name for each in dimensions),
            _init_backend=False,
            _rank=inner.get_rank(),
            _layout=_layout_of(axes),
            _rank_map=inner._rank_map,
            _root_mesh=None if is_root else family.root,
        )
        # FSDP2 joins only meshes that agree on the first. Equality reads both.
        self._flatten_rank_map, self._thread_id = inner._flatten_rank_map, id(family)
        self._dim_group_names = [family.group(each).group_name for each in dimensions]
        self._pg_registry = {group.group_name: group for group in self.get_all_groups()}

    def _index(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"a mesh of {self.ndim} dimensions needs mesh_dim")
        return self._get_mesh_dim_by_name(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0

    def _is_flattened_elsewhere(self, name: object) -> bool:
        return name in self._family.flattened and name not in (self.mesh_dim_names or ())

    def _place_along(self, index: int) -> tuple[int, int]:
        rank, size = self._family.place() if self._dimensions[index].elastic else (0, 1)
        if (fixed := self._lines[index]) is None:
            return rank, size
        return rank * fixed.size() + fixed.get_local_rank(), size * fixed.size()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._place_along(index)[1] for index in range(self.ndim))

    def size(self, mesh_dim: int | None = None) -> int:
        return math.prod(self.shape) if mesh_dim is None else self._place_along(mesh_dim)[1]

    @property
    def mesh(self) -> torch.Tensor:
        """This replica's ranks: the others have no global ranks here."""
        names = sum((each.fixed for each in self._dimensions), ())
        own = torch.tensor([self.get_rank()], device="cpu")
        ranks = self._family.inner[names].mesh if names else own
        return ranks.to(torch.int).reshape(self._layout.top_level_sizes)

    def get_rank(self) -> int:
        return self._family.inner.get_rank()

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if isinstance(mesh_dim, str) and self._is_flattened_elsewhere(mesh_dim):
            return self[mesh_dim].get_local_rank()
        return self._place_along(self._index(mesh_dim))[0]

    def get_coordinate(self) -> tuple[int, ...]:
        return tuple(self._place_along(index)[0] for index in range(self.ndim))

    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        if isinstance(mesh_dim, str) and self._is_flattened_elsewhere(mesh_dim):
            return self[mesh_dim].get_group()
        return self._family.group(self._dimensions[self._index(mesh_dim)])

    def __getitem__(self, mesh_dim_names: str | tuple[str, ...]) -> DeviceMesh:
        names = (mesh_dim_names,) if isinstance(mesh_dim_names, str) else tuple(mesh_dim_names)
        if names == self.mesh_dim_names:
            return self
        known = {each.name: each for each in self._dimensions} | self._family.flattened
        if not names or any(name not in known for name in names):
            raise KeyError(f"{names} are not all among this mesh's dimensions, {list(known)}")
        chosen = tuple(known[name] for name in names)
        if not any(each.elastic for each in chosen):
            return self._family.inner[names]
        if sum(each.elastic for each in chosen) > 1:
            raise KeyError(f"the dimensions {names} overlap")
        return ElasticMesh(self._family, chosen, is_root=False)

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        if backend_override is not None:
            raise ValueError("backend_override is not possible on an elastic mesh")
        name = mesh_dim_name or "_".join(each.name for each in self._dimensions)
        if self.mesh_dim_names == (name,):
            return self
        family = self._family
        flat = Dimension(name, True, sum((each.fixed for each in self._dimensions), ()))
        if name in (family.root.mesh_dim_names or ()) or family.flattened.get(name, flat) != flat:
            raise ValueError(f"{family.root} has another dimension named {name!r}")
        family.flattened[name] = flat
        return family.root[name]

    def _unflatten(self, *arguments: Any, **keywords: Any) -> DeviceMesh:
        raise NotImplementedError("slice the elastic dimension off before unflattening a mesh")

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{each.name}={size}{' (elastic)' * each.elastic}"
            for each, size in zip(self._dimensions, self.shape, strict=True)
        )
        return f"ElasticMesh(({sizes}), {self.device_type!r})"

    def __deepcopy__(self, memo: object) -> "ElasticMesh":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._family.reduce(self._dimensions)


def differs_between_replicas(tensor: DTensor) -> bool:
    """Whether it is sharded or partial along an elastic dimension."""
    mesh = tensor.device_mesh
    return isinstance(mesh, ElasticMesh) and any(
        dimension.elastic and not placement.is_replicate()
        for dimension, placement in zip(mesh._dimensions, tensor.placements, strict=True)
    )
