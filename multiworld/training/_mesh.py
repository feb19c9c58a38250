"""Builds the mesh whose replicate dimension is the world. Pickles name `restore`: never move it."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import multiworld as mw
from multiworld._c10d.private.mesh.elastic import Dimension, ElasticMesh, flat_submesh
from multiworld._c10d.private.training.group import PythonGroup
from multiworld._checks import integer, large_integer
from multiworld._core.subworlds import create_dependent
from multiworld._world import wrap
from multiworld.training._device import gpu_of
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup, world_or_none

_FORMAT = 1

_ids = itertools.count()
_roots: "weakref.WeakValueDictionary[int, MeshRoot]" = weakref.WeakValueDictionary()


class _FlatGroup(PythonGroup):
    """The group of a flattened dimension. It reduces within each replica, then across them."""

    def __init__(self, world: mw.World, quorum: Quorum, inner: dist.ProcessGroup) -> None:
        self._world, self._quorum, self._inner = world, quorum, inner
        super().__init__()
        self.register(f"multiworld-flat-{next(_ids)}")

    def rank(self) -> int:
        return self._quorum.rank * self._inner.size() + self._inner.rank()

    def size(self) -> int:
        return self._world.size * self._inner.size()

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        """Fails on all of a replica's ranks or on none, so that their later calls still match."""
        if op == dist.ReduceOp.PREMUL_SUM:
            raise ValueError("a flattened elastic dimension has no PREMUL_SUM")
        dist.all_reduce(tensor, op, self._inner)
        failed = tensor.new_ones(1, dtype=torch.int32)
        with contextlib.suppress(mw.BrokenWorldError):
            dist.all_reduce(tensor, op, self._world.group)
            self._world.synchronize()
            failed.zero_()
        dist.all_reduce(failed, dist.ReduceOp.MAX, self._inner)
        if failed:
            self._world.abort("an all_reduce failed in the world of another shard")
            self._world.synchronize()


class MeshRoot:
    """The state that an elastic mesh shares with every mesh sliced or flattened from it."""

    def __init__(
        self, world: mw.World, quorum: Quorum, inner: DeviceMesh, dimensions: tuple[Dimension, ...]
    ) -> None:
        self.world, self._quorum, self.inner = world, quorum, inner
        self.flattened: dict[str, Dimension] = {}
        self._flat_groups: dict[tuple[str, ...], _FlatGroup] = {}
        self.root = ElasticMesh(self, dimensions, is_root=True)
        self.outline = {  # Identifies the mesh in pickles.
            "world": world.name,
            "device_type": inner.device_type,
            "names": self.root.mesh_dim_names,
            "shape": tuple(-1 if d.elastic else inner[d.name].size() for d in dimensions),
        }
        _roots[next(_ids)] = self

    def replica_position(self) -> tuple[int, int]:
        return self._quorum.rank, self.world.size

    def group(self, dimension: Dimension) -> dist.ProcessGroup:
        if not dimension.fixed:
            return self.world.group
        inner = flat_submesh(self.inner, dimension.fixed).get_group()
        if not dimension.elastic:
            return inner
        if dimension.fixed not in self._flat_groups:
            self._flat_groups[dimension.fixed] = _FlatGroup(self.world, self._quorum, inner)
        return self._flat_groups[dimension.fixed]

    def reduce(self, dimensions: tuple[Dimension, ...]) -> tuple[Any, ...]:
        return restore, (_FORMAT, self.outline, tuple(tuple(each) for each in dimensions))


def restore(version: int, outline: dict[str, Any], view: Sequence[Sequence[Any]]) -> DeviceMesh:
    """Unpickles a mesh, as a slice of the newest live mesh that has the same outline.

    `outline` has the keys `world`, `device_type`, `names` and `shape`, in which the replicas'
    dimension is -1. `view` has each dimension's name, whether it crosses replicas, and the names of
    the fixed dimensions that it spans.
    """
    if version != _FORMAT:
        raise ValueError(
            f"this mesh was stored in format {version!r}, but this release of multiworld reads"
            f" format {_FORMAT}: upgrade it"
        )
    live = [each for each in list(_roots.values()) if each.world in mw.worlds()]
    matches = [each for each in live if each.outline == outline]
    if not matches:
        raise ValueError(f"call replicas.mesh() before loading this mesh, which is {outline}")
    owner, dimensions = matches[-1], [Dimension._make(each) for each in view]
    owner.flattened |= {each.name: each for each in dimensions if each.name not in outline["names"]}
    return owner.root[tuple(each.name for each in dimensions)]


torch.serialization.add_safe_globals([restore])


def create_mesh(
    world: mw.World,
    quorum: Quorum,
    shards: ReplicaGroup,
    replica: mw.World | None,
    device_type: str,
    shape: Sequence[int],
    names: Sequence[str],
    replicate_dim: int,
) -> MeshRoot:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mesh_dim_names must be a sequence of strings, not {names!r}")
    if not len(shape) == len(names) == len(set(names)):
        raise ValueError(f"a mesh of shape {shape} needs as many different names, not {names!r}")
    integer("replicate_dim", replicate_dim, lowest=-len(shape), highest=len(shape) - 1)
    elastic = names[replicate_dim]
    fixed = {
        name: large_integer(f"the size of {name!r}", size, lowest=1)
        for name, size in zip(names, shape, strict=True)
        if name != elastic
    }
    sizes, inner_names = tuple(fixed.values()) or (1,), tuple(fixed) or (elastic,)

    # DTensor and FSDP2 put their shards on the current device, which must be the world's GPU.
    if device_type.strip().lower() == "cuda" and (gpu := gpu_of(world)) is not None:
        torch.cuda.set_device(gpu)
    if math.prod(sizes) == 1:
        # The inner mesh still needs a world. This one survives regroups, and ends with `world`.
        replica = wrap(create_dependent(world._state, f"{world.name[:32]}/alone{next(_ids)}"))
    else:
        group = replica.group if replica else dist.group.WORLD
        if group is None or group is world.group or group.size() != math.prod(sizes):
            raise ValueError(
                f"the dimensions {fixed} need a replica of {math.prod(sizes)} processes: the"
                " default group, or the world given to Replicas as replica="
            )
        replica = world_or_none(group)
        shards.add_mesh([group])
        with shards.in_lockstep():
            quorum.wait_for_shards()
    if replica is None:
        inner = init_device_mesh(device_type.strip().lower(), sizes, mesh_dim_names=inner_names)
    else:
        inner = replica.mesh(device_type, sizes, inner_names)
    shards.add_mesh(inner.get_all_groups())
    dimensions = (Dimension(name, name == elastic, (name,) * (name in fixed)) for name in names)
    return MeshRoot(world, quorum, inner, tuple(dimensions))
