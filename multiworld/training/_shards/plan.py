"""Plans how this rank fills a newly built state from the parts of a snapshot or a checkpoint.

The parts may be those of any number of ranks, and torch's checkpoint planner finds where their
shards overlap with this rank's. Whatever is not sharded comes from the part of the same rank,
modulo the number of parts. So a world of the same size gets back each rank's own buffers. A DTensor
on a sub-mesh likewise comes only from the parts of that part's sub-mesh.
"""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor, Replicate

from multiworld._codec.manifest import Builder, MismatchError, local_shard
from multiworld._codec.tensors import DTYPES
from multiworld.training._device import gpu_of
from multiworld.training._shards.samples import ranks_of, require_replicated, sub_mesh_shards
from multiworld.training._shards.state import ShardedState
from multiworld.training._shards.zero import ZeroShare
from multiworld.training._snapshot import offsets_of
from multiworld.training._summary import require_outline

Manifest = dict[str, Any]


class Stored(NamedTuple):
    """A tensor of a part."""

    part: int
    number: int  # Its position among the part's tensors.
    shape: list[int]
    dtype: str
    offsets: list[int]  # Where it begins in the whole tensor.


class Read(NamedTuple):
    source: Stored
    offsets: list[int]  # Where the elements begin in `source`.
    target: torch.Tensor  # A view of this rank's shard.


class Plan(NamedTuple):
    manifest: Manifest  # That of the part from which unsharded values come.
    values: dict[str, Any]  # For `restore`, once the reads are done.
    reads: list[Read]


def region(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    for dimension, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        tensor = tensor.narrow(dimension, offset, length)
    return tensor


def plan_load(
    state: ShardedState,
    manifests: Sequence[Manifest],
    nearby: Container[int] = (),
) -> Plan:
    """Plans the reads. If several parts hold the same shard, it prefers those that are `nearby`.

    Raises:
        MismatchError: The parts are not those of this state.
    """
    home, count = state.world.rank % len(manifests), len(manifests)
    require_outline(state, manifests[home])
    if count != state.world.size:
        require_replicated(manifests)
    stored: dict[str, list[Stored]] = defaultdict(list)
    order = [(home + distance) % count for distance in range(count)]
    catalogs = {part: _Catalog(manifests[part]) for part in order}
    sub_meshes = {part: catalogs[part].sub_meshes for part in order}
    for part in sorted(order, key=lambda part: part not in nearby):
        for number, (path, spec) in enumerate(catalogs[part].specs):
            offsets = manifests[part]["offsets"][number]
            is_on_same_mesh = sub_meshes[part].get(path) == sub_meshes[home].get(path)
            is_shard = offsets is not None and is_on_same_mesh
            if is_shard or part == home or path not in catalogs[home].paths:
                shape = spec.get("shard", spec["shape"])
                entry = Stored(part, number, shape, spec["dtype"], offsets or [0] * len(shape))
                stored[path].append(entry)
    targets = _Targets(state, gpu_of(state.world))
    values = targets.build(_tree_for(state, manifests, home), state.own_state_dicts(), "state")
    if any(_has_moved(each, sub_meshes[home].get(path)) for path, each in targets.found):
        require_replicated(manifests)
    reads = [read for path, each in targets.found for read in _reads(path, each, stored[path])]
    state.buffers.warn_of_new_values(manifests[home].get("buffers", {}))
    return Plan(manifests[home], values, reads)


def _has_moved(tensor: torch.Tensor, sub_mesh: list[int] | None) -> bool:
    """Returns whether a tensor that was stored on this sub-mesh now lies on other ranks."""
    if sub_mesh is None:
        return False
    return not isinstance(tensor, DTensor) or ranks_of(tensor.device_mesh) != sub_mesh


class _Catalog(Builder):
    """Lists a part's tensors, in their order."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__((), None)
        self.specs: list[tuple[str, dict[str, Any]]] = []
        self.build(manifest["state"], None, "state")
        self.paths = {path for path, _ in self.specs}
        # The ranks of each DTensor that lies on a sub-mesh, by its path.
        self.sub_meshes = {self.specs[s.number][0]: s.ranks for s in sub_mesh_shards(manifest)}

    def _tensor(self, theirs: dict[str, Any], own: object, path: str) -> Any:
        self.specs.append((path, theirs))


class _Targets(Builder):
    """Finds or makes the tensors to load into. They may be sharded unlike the stored ones."""

    def __init__(self, state: ShardedState, gpu: torch.device | None) -> None:
        super().__init__(state.parameters(), gpu)
        self.found: list[tuple[str, torch.Tensor]] = []
        self._buffers = state.buffers.by_path()
        self._parameters = {
            f"state[{name!r}]['state'][{number}]": parameter
            for name, parameters in state.optimized()
            for number, parameter in enumerate(parameters)
        }

    def _tensor(self, theirs: dict[str, Any], own: object, path: str) -> torch.Tensor:
        tensor = own if isinstance(own, torch.Tensor) else self._allocate(theirs, path)
        for key, ours in ("shape", list(tensor.shape)), ("dtype", str(tensor.dtype)):
            if ours != theirs[key]:
                raise MismatchError(f"{path} has {key} {ours} here, but {theirs[key]} there")
        self.found.append((path, tensor))
        return tensor

    def _allocate(self, theirs: dict[str, Any], path: str) -> torch.Tensor:
        """Makes a tensor that the new state lacks, such as a moment of an unstepped optimizer."""
        shape, dtype = theirs["shape"], DTYPES[theirs["dtype"]]
        parameter = self._parameters.get(path.rpartition("[")[0])
        if parameter is not None and shape and list(parameter.shape) == shape:
            return torch.empty_like(parameter, dtype=dtype)
        if isinstance(buffer := self._buffers.get(path), DTensor):
            mesh, placements = buffer.device_mesh, buffer.placements
            return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
        if buffer is not None:
            return buffer.new_empty(shape, dtype=dtype)
        if "sharding" not in theirs:
            return super()._allocate(theirs, path)
        if (like := self._examples.get(theirs["sharding"])) is not None:
            mesh, placements = like.device_mesh, like.placements
        elif isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, (Replicate(),) * len(parameter.placements)
        else:
            raise MismatchError(f"{path} is a DTensor there, so build() must make it here")
        return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def _pairs(node: Mapping[str, Any]) -> dict[Any, Any]:
    return dict(node["dict"])


def _replaced(node: Mapping[str, Any], key: str, child: object) -> dict[str, Any]:
    return {"dict": list((_pairs(node) | {key: child}).items())}


def _tree_for(state: ShardedState, manifests: Sequence[Manifest], home: int) -> Any:
    """Returns one part's tree, but with the state that ZeRO now gives to this rank."""
    tree = manifests[home]["state"]
    for name, value in state.all_entries().items():
        if isinstance(value, ZeroShare):
            known: dict[int, Any] = {}
            for manifest in manifests:
                known |= _pairs(_pairs(_pairs(manifest["state"])[name])["state"])
            owned = {"dict": [(each, known[each]) for each in value.owned() if each in known]}
            tree = _replaced(tree, name, _replaced(_pairs(tree)[name], "state", owned))
    return tree


def _reads(path: str, tensor: torch.Tensor, stored: Sequence[Stored]) -> list[Read]:
    shard = local_shard(tensor)
    if not shard.numel():
        return []
    distinct = {tuple(each.offsets): each for each in reversed(stored) if math.prod(each.shape)}
    sources = list(distinct.values())
    chunks = [
        dcp.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.shape))
        for each in sources
    ]
    start = offsets_of(tensor) if isinstance(tensor, DTensor) else torch.Size([0] * tensor.ndim)
    metadata = dcp.TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
    wanted = dcp.ChunkStorageMetadata(start, shard.shape)
    reads = [
        Read(
            distinct[tuple(item.storage_index.offset or ())],
            list(item.storage_offsets),
            region(shard, item.dest_offsets, item.lengths),
        )
        for item in create_read_items_for_chunk_list(path, metadata, [wanted])
    ]
    if sum(read.target.numel() for read in reads) != shard.numel():
        raise MismatchError(f"the stored shards of {path} do not make up the whole tensor")
    return reads
