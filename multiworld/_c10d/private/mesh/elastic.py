"""A DeviceMesh with an elastic dimension, which spans replicas and so changes its size."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.mesh.base import CustomMesh, axes_of


class Dimension(NamedTuple):
    """Spans all replicas if `elastic`, and the `fixed` dimensions of each replica's own mesh."""

    name: str
    elastic: bool
    fixed: tuple[str, ...]


class MeshRoot(Protocol):
    """The state that a mesh shares with its slices. `multiworld.training` implements it."""

    inner: DeviceMesh  # The mesh inside this replica.
    flattened: dict[str, Dimension]

    @property
    def root(self) -> DeviceMesh: ...
    def replica_position(self) -> tuple[int, int]: ...  # This replica's rank, and how many exist.
    def group(self, dimension: Dimension) -> dist.ProcessGroup: ...
    def reduce(self, dimensions: tuple[Dimension, ...]) -> tuple[Any, ...]: ...


def flat_submesh(inner: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """Flattens some dimensions of `inner`. The first call for these names is collective."""
    return inner[names] if len(names) == 1 else inner[names]._flatten()


class ElasticMesh(CustomMesh):
    """Reports sizes and coordinates over all replicas, but has the layout of a single replica.

    Torch hashes meshes, concatenates them and places shards by their layout, which therefore must
    never change. A slice with no elastic dimension is a slice of the replica's own mesh.
    """

    def __init__(self, shared: MeshRoot, dimensions: tuple[Dimension, ...], is_root: bool) -> None:
        self._shared, self._dimensions = shared, dimensions
        inner = shared.inner
        self._fixed = [flat_submesh(inner, dim.fixed) if dim.fixed else None for dim in dimensions]
        axes = tuple(() if each is None else axes_of(each._layout)[0] for each in self._fixed)
        names, root = tuple(each.name for each in dimensions), None if is_root else shared.root
        rank_map, rank_ids = inner._rank_map, inner._flatten_rank_map
        super().__init__(inner.device_type, axes, names, root, rank_map, rank_ids, id(shared))
        self._dim_group_names = [shared.group(each).group_name for each in dimensions]
        self._pg_registry = {group.group_name: group for group in self.get_all_groups()}

    def _is_flattened_elsewhere(self, name: object) -> bool:
        return name in self._shared.flattened and name not in (self.mesh_dim_names or ())

    def _rank_and_size(self, index: int) -> tuple[int, int]:
        rank, size = self._shared.replica_position() if self._dimensions[index].elastic else (0, 1)
        if (fixed := self._fixed[index]) is None:
            return rank, size
        return rank * fixed.size() + fixed.get_local_rank(), size * fixed.size()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._rank_and_size(index)[1] for index in range(self.ndim))

    def size(self, mesh_dim: int | None = None) -> int:
        return math.prod(self.shape) if mesh_dim is None else self._rank_and_size(mesh_dim)[1]

    @property
    def mesh(self) -> torch.Tensor:
        """Holds only this replica's ranks, because other replicas have no global ranks here."""
        names = sum((each.fixed for each in self._dimensions), ())
        own = torch.tensor([self.get_rank()], device="cpu")
        ranks = self._shared.inner[names].mesh if names else own
        return ranks.to(torch.int).reshape(self._layout.top_level_sizes)

    def get_rank(self) -> int:
        return self._shared.inner.get_rank()

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if isinstance(mesh_dim, str) and self._is_flattened_elsewhere(mesh_dim):
            return self[mesh_dim].get_local_rank()
        return self._rank_and_size(self._dim_index(mesh_dim))[0]

    def get_coordinate(self) -> tuple[int, ...]:
        return tuple(self._rank_and_size(index)[0] for index in range(self.ndim))

    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        if isinstance(mesh_dim, str) and self._is_flattened_elsewhere(mesh_dim):
            return self[mesh_dim].get_group()
        return self._shared.group(self._dimensions[self._dim_index(mesh_dim)])

    def __getitem__(self, mesh_dim_names: str | tuple[str, ...]) -> DeviceMesh:
        names = (mesh_dim_names,) if isinstance(mesh_dim_names, str) else tuple(mesh_dim_names)
        if names == self.mesh_dim_names:
            return self
        known = {each.name: each for each in self._dimensions} | self._shared.flattened
        if not names or any(name not in known for name in names):
            raise KeyError(f"{names} are not all among this mesh's dimensions, {list(known)}")
        chosen = tuple(known[name] for name in names)
        if not any(each.elastic for each in chosen):
            return self._shared.inner[names]
        if sum(each.elastic for each in chosen) > 1:
            raise KeyError(f"the dimensions {names} overlap")
        return ElasticMesh(self._shared, chosen, is_root=False)

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        if backend_override is not None:
            raise ValueError("backend_override is not possible on an elastic mesh")
        name = mesh_dim_name or "_".join(each.name for each in self._dimensions)
        if self.mesh_dim_names == (name,):
            return self
        shared = self._shared
        flat = Dimension(name, True, sum((each.fixed for each in self._dimensions), ()))
        if name in (shared.root.mesh_dim_names or ()) or shared.flattened.get(name, flat) != flat:
            raise ValueError(f"{shared.root} has another dimension named {name!r}")
        shared.flattened[name] = flat
        return shared.root[name]

    def _unflatten(self, *arguments: Any, **keywords: Any) -> DeviceMesh:
        raise NotImplementedError("slice the elastic dimension off before unflattening a mesh")

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{each.name}={size}{' (elastic)' * each.elastic}"
            for each, size in zip(self._dimensions, self.shape, strict=True)
        )
        return f"ElasticMesh(({sizes}), {self.device_type!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._shared.reduce(self._dimensions)


def differs_between_replicas(tensor: DTensor) -> bool:
    """Whether `tensor` is sharded or partial along an elastic dimension."""
    mesh = tensor.device_mesh
    return isinstance(mesh, ElasticMesh) and any(
        dimension.elastic and not placement.is_replicate()
        for dimension, placement in zip(mesh._dimensions, tensor.placements, strict=True)
    )
