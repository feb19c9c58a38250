"""Fills a newly built state from the mirrors or from a checkpoint, whatever their sharding."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.manifest import MismatchError
from multiworld._codec.tensors import DTYPES
from multiworld.training import _checkpoint_files as files
from multiworld.training._checkpoints import Restorer
from multiworld.training._shards.messages import exchange, gather
from multiworld.training._shards.mirrors import Part
from multiworld.training._shards.placement import Census
from multiworld.training._shards.plan import Manifest, Read, Stored, plan_load, region
from multiworld.training._shards.state import ShardedState
from multiworld.training._summary import restore


def load_mirrors(
    world: mw.World, state: ShardedState, source: Census, held: Mapping[int, Part]
) -> None:
    """All ranks call it, each with the parts that it holds, and serve what the others lack."""
    rank = world.rank
    on_mismatch = f"this process's state does not match that of world {world.name!r}"
    manifests = _gather_manifests(world, source, held)
    try:
        plan = plan_load(state, manifests, held)
    except MismatchError as error:
        raise ValueError(f"{on_mismatch}: {error}") from None

    def view(stored: Stored, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
        start = manifests[stored.part]["starts"][stored.number]
        whole = held[stored.part].memory.tensor(start, stored.shape, DTYPES[stored.dtype])
        return region(whole, offsets, lengths)

    def serve(requests: list[Any]) -> Iterator[torch.Tensor]:
        return (view(Stored(*stored), offsets, lengths) for stored, offsets, lengths in requests)

    reads: dict[int, list[Read]] = defaultdict(list)  # By the rank that serves them.
    for read in plan.reads:
        holders = source.holders[read.source.part]
        reads[rank if rank in holders else holders[rank % len(holders)]].append(read)
    local = reads.pop(rank, [])
    requests = {peer: [(*each[:2], each.target.shape) for each in reads[peer]] for peer in reads}
    asked = enumerate(each.get(str(rank), []) for each in gather(world, requests))
    incoming = {peer: [each.target for each in reads[peer]] for peer in reads}
    exchange(world, world.epoch, {peer: serve(wanted) for peer, wanted in asked}, incoming)
    for stored, offsets, target in local:
        target.copy_(view(stored, offsets, target.shape))
    restore(state, plan.values, plan.manifest, on_mismatch)


def _gather_manifests(world: mw.World, source: Census, held: Mapping[int, Part]) -> list[Manifest]:
    first = [part for part, holders in enumerate(source.holders) if holders[0] == world.rank]
    gathered = gather(world, {part: json.loads(held[part].manifest) for part in first})
    return [gathered[holders[0]][str(part)] for part, holders in enumerate(source.holders)]


class ReshardingRestorer(Restorer):
    """Loads a checkpoint of any number of ranks. It holds one stored tensor at a time."""

    _state: ShardedState

    def _read(self, step: int, gpu: torch.device | None) -> tuple[Manifest, dict[str, Any]]:
        count = self._read_manifest(step, 0)["shards"]
        manifests = [self._read_manifest(step, shard) for shard in range(count)]
        if "offsets" not in manifests[0]:
            raise MismatchError("it does not say where its shards lie, so only Replicas reads it")
        plan = plan_load(self._state, manifests)
        for stored, offsets, target in plan.reads:
            location = manifests[stored.part]["tensors"][stored.number]
            whole = files.read_tensor(self._folder.checkpoint(step), location)
            target.copy_(region(whole, offsets, target.shape))
        return plan.manifest, plan.values
