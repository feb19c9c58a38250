"""Finds a shard's place in its tensor, and notices writes to a tensor."""

import torch
from torch.distributed.tensor import DTensor


def shard_bounds(tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and sizes of this rank's shard, as torch's checkpoints record them."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def write_count(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place operation on the tensor or on a view of it."""
    return tensor._version
