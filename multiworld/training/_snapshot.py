"""A copy of a state in host memory, which another thread can read while training goes on."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from multiworld._codec.manifest import alias_indices, describe
from multiworld.training._host_memory import HostMemory

Path = tuple[str | int, ...]

_SEQUENCES = list, tuple, set, frozenset
_ALIGNMENT = 64  # A cache line, and enough for every dtype.


class Leaf(NamedTuple):
    path: Path  # The keys and indices that lead to it.
    copy: Any  # Of a DTensor, the local shard.
    # If the processes' tensors are pieces of one: its shape, and where in it this piece begins.
    whole: torch.Size | None = None
    offsets: torch.Size | None = None
    is_partial: bool = False  # Whether it is a DTensor's term of a sum that is still to be taken.


def offsets_of(tensor: DTensor) -> torch.Size:
    """Returns where this process's shard begins in the whole tensor."""
    (item,) = create_default_local_save_plan({"": tensor}, True).items
    assert item.tensor_data is not None
    return item.tensor_data.chunk.offsets


def _is_plain(value: object) -> bool:
    if isinstance(value, _SEQUENCES):
        return all(map(_is_plain, value))
    return not isinstance(value, torch.Tensor | Mapping)


def flatten(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Finds the leaves that torch's checkpoints would, and tensors in the order of `describe`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(item, (*path, str(key)))
    elif isinstance(value, _SEQUENCES) and not _is_plain(value):
        for index, item in enumerate(value):
            yield from flatten(item, (*path, index))
    else:
        yield path, value


def _lay_out(shards: list[torch.Tensor]) -> tuple[list[int], int]:
    """Returns the first byte of each copy, and the size of all. Tied tensors share a copy."""
    known: dict[object, int] = {}
    starts, size = [], 0
    for each in shards:
        view = each.shape, each.stride(), each.dtype, each.is_conj(), each.is_neg()
        # A subclass that wraps other tensors has no address, and so must be told apart by its id.
        if (key := (each.device, each.data_ptr() or id(each), view)) not in known:
            known[key] = size
            size += each.nbytes + -each.nbytes % _ALIGNMENT
        starts.append(known[key])
    return starts, size


class Snapshot:
    """Reuses its memory from one `take` to the next, since new pages cost more than the copy.

    It refers to none of the original tensors, so they may be freed while it is being read.
    """

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.memory = HostMemory(0)
        self.starts: list[int] = []  # Where each tensor's copy begins in `memory`.
        # The state as `describe` encodes it. For each tensor, it also has the index of the first
        # one with the same memory, and the offsets in its DTensor.
        self.manifest: dict[str, Any] = {}
        self._offsets: dict[object, torch.Size] = {}  # A cache, since torch finds them slowly.
        self._copies: list[torch.cuda.Event] = []

    def take(self, values: Mapping[str, Any]) -> None:
        """Copies from a GPU follow the current stream, and the host does not wait for them."""
        shards: list[torch.Tensor] = []
        tree = describe(values, "state", shards)
        found = list(flatten(values, ()))
        if len(shards) != sum(isinstance(value, torch.Tensor) for _, value in found):
            raise TypeError("a tensor cannot be saved as the key of a dict")
        gpus = {shard.device for shard in shards if shard.is_cuda}
        self.leaves, (self.starts, size) = [], _lay_out(shards)
        if size != self.memory.size:
            self.memory = HostMemory(0)  # Frees the old memory before the new is allocated.
            self.memory = HostMemory(size, next(iter(gpus), None))
        remaining, offsets = zip(shards, self.starts, strict=True), []
        for path, value in found:
            if not isinstance(value, torch.Tensor):
                self.leaves.append(Leaf(path, copy.deepcopy(value)))
                continue
            shard, start = next(remaining)
            buffer = self.memory.tensor(start, shard.shape, shard.dtype)
            buffer.copy_(shard, non_blocking=shard.is_cuda)
            self.leaves.append(leaf := self._leaf(path, value, buffer))
            offsets.append(leaf.offsets)
        self.manifest = {"state": tree, "twins": alias_indices(shards), "offsets": offsets}
        self._copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait(self) -> None:
        """Returns once the copies hold their data."""
        for event in self._copies:
            event.synchronize()

    def _leaf(self, path: Path, tensor: torch.Tensor, buffer: torch.Tensor) -> Leaf:
        if not isinstance(tensor, DTensor):
            return Leaf(path, buffer)
        if any(each.is_partial() for each in tensor.placements):
            return Leaf(path, buffer, is_partial=True)
        mesh = tensor.device_mesh
        key = tensor.shape, tensor.placements, tuple(mesh.shape), tuple(mesh.get_coordinate() or ())
        if key not in self._offsets:
            self._offsets[key] = offsets_of(tensor)
        return Leaf(path, buffer, tensor.shape, self._offsets[key])
