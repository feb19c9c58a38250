"""Writes and reads one checkpoint, in the format of torch.distributed.checkpoint.

Each shard of a replica writes its part without any collective, and the one that finishes last
merges their metadata. Beside torch's files, each shard has a manifest. It tells a new process what
to load into, such as the moments that its optimizer does not have yet, and where each tensor lies.
Resuming therefore does not read torch's metadata, which is a pickle and has no checksums.

A key is a value's path in the state, joined by dots. A tensor that each shard has for itself is
prefixed with "<shard 1>." and so on, except in shard 0. A manifest has these keys:
    format, step, shards: 1, the step, and the number of processes in a replica.
    outline: The keys of the state, the classes of its optimizers and schedulers, and the sampler.
    frozen: The parameters that require no gradient.
    state: This shard's state, as a tree of `_codec/manifest.py`.
    twins: For each tensor of that tree, the index of the first one with the same memory.
    offsets: For each, where it begins in its DTensor, or null. `Shards` reshards by these.
    tensors: For each, its file, offset, length and CRC-32, or null if it is empty.
    samples: From `Shards` only. Sums over each parameter that is no DTensor, which show whether the
        ranks agree.
"""

import dataclasses
import io
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import (
    create_default_global_save_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from multiworld._codec.digest import memory_of
from multiworld.training._checkpoint_folder import read_json, write_json
from multiworld.training._snapshot import Leaf, Snapshot


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, copies: dict[str, Any]) -> None:
        super().__init__()
        self._copies = copies

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._copies[index.fqn]


def _manifest(path: Path, shard: int) -> Path:
    return path / f"multiworld-{shard}.json"


def _writer(path: Path) -> dcp.FileSystemWriter:
    return dcp.FileSystemWriter(path, per_thread_copy_ahead=0)  # The default would touch CUDA.


def _write_item(key: str, leaf: Leaf) -> dcp.WriteItem:
    if leaf.whole is None or leaf.offsets is None:
        return create_default_local_save_plan({key: leaf.copy}, True).items[0]
    chunk = dcp.ChunkStorageMetadata(leaf.offsets, leaf.copy.shape)
    data = TensorWriteData(chunk, TensorProperties(leaf.copy.dtype), leaf.whole)
    return dcp.WriteItem(MetadataIndex(key, leaf.offsets), WriteItemType.SHARD, tensor_data=data)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(memory_of(tensor))


def write_part(path: Path, snapshot: Snapshot, shard: int, manifest: dict[str, Any]) -> None:
    items: list[dcp.WriteItem] = []
    keys: list[str | None] = []  # For each tensor of the snapshot. None if it has no elements.
    copies: dict[str, Any] = {}
    paths = {}
    for leaf in snapshot.leaves:
        is_tensor, is_shared = isinstance(leaf.copy, torch.Tensor), leaf.whole is not None
        if shard > 0 and not (is_tensor and leaf.copy.numel()):
            keys += [None] * is_tensor
            continue
        place = leaf.path if is_shared or shard == 0 else (f"<shard {shard}>", *leaf.path)
        key = ".".join(map(str, place))
        while key in copies:  # The keys 1 and "1" have the same text.
            key += "'"
        items.append(_write_item(key, leaf))
        copies[key], paths[key] = leaf.copy, place
        if is_tensor:
            keys.append(key if leaf.copy.numel() else None)

    (plan,), metadata = create_default_global_save_plan([dcp.SavePlan(items)])
    writer = _writer(path)
    writer.set_up_storage_writer(True, rank=shard, use_collectives=False)
    plan = writer.prepare_local_plan(plan)
    snapshot.wait()
    results = writer.write_data(plan, _SavePlanner(copies)).wait()
    writer.finish(dataclasses.replace(metadata, planner_data=paths), [results])
    stored = {each.index.fqn: each.storage_data for each in results}

    def locate(key: str) -> list[Any]:
        where = stored[key]
        return [where.relative_path, where.offset, where.length, _checksum(copies[key])]

    locations = [None if key is None else locate(key) for key in keys]
    contents = snapshot.manifest | {"tensors": locations}
    write_json(_manifest(path, shard), manifest | contents, sync=True)


def has_all_parts(path: Path, shards: int) -> bool:
    try:
        return {_manifest(path, shard) for shard in range(shards)}.issubset(path.iterdir())
    except FileNotFoundError:  # Another shard has completed the checkpoint, or has given it up.
        return False


def merge_parts(path: Path, shards: int) -> None:
    entries: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    results: dict[MetadataIndex, WriteResult] = {}
    for shard in range(shards):
        part: Any = dcp.FileSystemReader(path).read_metadata(rank=shard)
        paths |= part.planner_data
        # A late shard makes the folder anew if another saver has removed it in mid-write.
        for name in {place.relative_path for place in part.storage_data.values()}:
            (path / name).stat()
        for index, place in part.storage_data.items():
            entry = part.state_dict_metadata[index.fqn]
            known = entries.setdefault(index.fqn, entry)
            if index not in results:  # Otherwise the tensor is replicated inside the replica.
                if known is not entry:
                    known.chunks += entry.chunks
                results[index] = WriteResult(index, place.length, place)
    _writer(path).finish(dcp.Metadata(entries, planner_data=paths), [list(results.values())])
    for part_path in path.glob("__*.metadata"):
        part_path.unlink()


def read_manifest(path: Path, shard: int) -> dict[str, Any]:
    return read_json(_manifest(path, shard))


def read_tensor(path: Path, location: list[Any]) -> torch.Tensor:
    name, offset, length, checksum = location
    with (path / name).open("rb") as file:
        file.seek(offset)
        stored: torch.Tensor = torch.load(io.BytesIO(file.read(length)), weights_only=True)
    if _checksum(stored) != checksum:
        raise ValueError(f"the tensor at byte {offset} of {name} has a wrong checksum")
    return stored


def read_tensors(path: Path, locations: list[Any], tensors: list[torch.Tensor]) -> None:
    """Fills the tensors, which are those of a manifest's tree, in order."""
    for location, tensor in zip(locations, tensors, strict=True):
        if location is not None:
            tensor.copy_(read_tensor(path, location))
