"""Samples the tensors that resharding treats as copies of each other, to check that they are.

These are plain parameters, and DTensors whose mesh is a *sub-mesh*, which has only some of the
ranks. Nothing in such a tensor says whether the other ranks hold it too, or another of that name.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from multiworld._codec.manifest import MismatchError, local_shard
from multiworld.training._snapshot import Path, flatten

# A tensor is compared between the ranks by the sum of about this many elements.
_SAMPLES = 64
_TOLERANCE = 1e-3  # Of the sum of their magnitudes. Other hardware may round differently.

Summary = Mapping[str, Any]


class SubMeshShard(NamedTuple):
    """One rank's shard of a DTensor on a sub-mesh. The order of the fields is a stored format."""

    number: int  # Its position among the rank's tensors.
    name: str
    ranks: list[int]  # Those of the sub-mesh.
    layout: str  # The tensor's shape and placements, and the shape of the sub-mesh.
    coordinate: str  # The rank's place in the sub-mesh.
    sample: list[float]


def name_of(path: Path) -> str:
    return "state" + "".join(f"[{each!r}]" for each in path)


def ranks_of(mesh: DeviceMesh) -> list[int]:
    return mesh.mesh.flatten().tolist()


def sample(tensor: torch.Tensor) -> list[float]:
    spots = tensor.detach().flatten()[:: tensor.numel() // _SAMPLES | 1]
    spots = (spots.real if spots.is_complex() else spots).cpu().double().nan_to_num(0, 0, 0)
    return [spots.sum().item(), spots.abs().sum().item()]


def sample_sub_meshes(values: Mapping[str, Any], world_size: int) -> list[SubMeshShard]:
    tensors = (each for each in flatten(values, ()) if isinstance(each[1], torch.Tensor))
    shards, ranks = [], functools.cache(ranks_of)
    for number, (path, tensor) in enumerate(tensors):
        if isinstance(tensor, DTensor) and (mesh := tensor.device_mesh).size() < world_size:
            layout = f"{list(tensor.shape)} {tensor.placements} {list(mesh.shape)}"
            where = name_of(path), ranks(mesh), layout, str(mesh.get_coordinate())
            shards.append(SubMeshShard(number, *where, sample(local_shard(tensor))))
    return shards


def sub_mesh_shards(summary: Summary) -> list[SubMeshShard]:
    return [SubMeshShard(*each) for each in summary.get("sub_meshes", ())]


def require_replicated(summaries: Sequence[Summary]) -> None:
    """Raises if a supposed copy differs between ranks, since nothing says how to reshard it."""
    _require_equal_parameters([each.get("samples", {}) for each in summaries])
    by_name: dict[str, list[SubMeshShard]] = defaultdict(list)
    for summary in summaries:
        for shard in sub_mesh_shards(summary):
            by_name[shard.name].append(shard)
    for name, shards in by_name.items():
        first = {each.coordinate: each.sample for each in reversed(shards)}
        if len(shards) < len(summaries) or not all(
            each.layout == shards[0].layout and _is_close(each.sample, first[each.coordinate])
            for each in shards
        ):
            raise MismatchError(
                f"{name} is a DTensor over only {len(shards[0].ranks)} of {len(summaries)} ranks,"
                " and the others do not hold a copy of it, so it cannot be resharded. Make the"
                " experts or the stages one DTensor over all ranks. If they are meant to be copies,"
                " keep them equal"
            )


def _is_close(own: Sequence[float], first: Sequence[float]) -> bool:
    return all(abs(a - b) <= _TOLERANCE * first[1] for a, b in zip(own, first, strict=True))


def _require_equal_parameters(samples: Sequence[dict[str, list[float]]]) -> None:
    first = samples[0]
    for own in samples:
        for name in first | own:
            if not (name in first and name in own and _is_close(own[name], first[name])):
                raise MismatchError(
                    f"{name} differs between the ranks, but is no DTensor, and so cannot be"
                    " resharded. Shard it with fully_shard, or keep it equal with DDP"
                )
