"""A copy of a state in host memory, which another thread can read while training goes on."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from multiworld._codec.manifest import alias_indices, describe

Path = tuple[str | int, ...]

_SEQUENCES = list, tuple, set, frozenset


class Leaf(NamedTuple):
    path: Path  # The keys and indices that lead to it.
    original: Any  # If it is a tensor, only its layout may be read: training changes its data.
    copy: Any  # Of a DTensor, the local shard.


def _is_plain(value: object) -> bool:
    if isinstance(value, _SEQUENCES):
        return all(map(_is_plain, value))
    return not isinstance(value, torch.Tensor | Mapping)


def _flatten(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Finds the leaves that torch's checkpoints would, and tensors in the order of `describe`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, (*path, str(key)))
    elif isinstance(value, _SEQUENCES) and not _is_plain(value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index))
    else:
        yield path, value


class Snapshot:
    """Reuses its memory from one `take` to the next, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self.tree: Any = None  # The state as `describe` encodes it.
        self.twins: list[int] = []  # Which of its tensors share memory, by `alias_indices`.
        self.leaves: list[Leaf] = []
        self._buffers: dict[tuple[Path, torch.Size, torch.dtype], torch.Tensor] = {}
        self._copies: list[torch.cuda.Event] = []

    def take(self, values: Mapping[str, Any]) -> None:
        """Copies from a GPU follow the current stream, and the host does not wait for them."""
        shards: list[torch.Tensor] = []
        self.tree = describe(values, "state", shards)
        self.twins = alias_indices(shards)
        found = list(_flatten(values, ()))
        if len(shards) != sum(isinstance(value, torch.Tensor) for _, value in found):
            raise TypeError("a tensor cannot be saved as the key of a dict")
        spare, remaining = self._buffers, iter(shards)
        self._buffers, self.leaves = {}, []
        for path, value in found:
            if not isinstance(value, torch.Tensor):
                self.leaves.append(Leaf(path, None, copy.deepcopy(value)))
                continue
            shard = next(remaining)
            if (buffer := spare.pop(key := (path, shard.shape, shard.dtype), None)) is None:
                buffer = torch.empty(
                    shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda
                )
            self._buffers[key] = buffer.copy_(shard, non_blocking=shard.is_cuda)
            self.leaves.append(Leaf(path, value, buffer))
        gpus = {shard.device for shard in shards if shard.is_cuda}
        self._copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait(self) -> None:
        """Returns once the copies hold their data."""
        for event in self._copies:
            event.synchronize()
