"""One rank's part of the state dict that is being published."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.tensors import unwrap_async
from multiworld._c10d.private.weights import shard_bounds
from multiworld._codec.digest import as_integers
from multiworld._codec.manifest import describe, local_shard
from multiworld.weights._layout import Layout, Piece, Shape
from multiworld.weights._plan import Description, Shard

# Torch takes about 100 µs to place a shard, and a model has the same ones at every version.
Bounds = dict[object, tuple[Shape, Shape]]


class LocalState:
    """Checks a state dict, and raises TypeError or ValueError. It copies nothing."""

    def __init__(self, state_dict: object, known_bounds: Bounds) -> None:
        if not isinstance(state_dict, Mapping):
            kind = type(state_dict).__name__
            raise TypeError(
                f"state_dict must be a mapping, such as model.state_dict(), not a {kind}"
            )
        self.description: Description = {}
        self.values: dict[str, Any] = {}  # The non-tensors, as nodes of `_codec.manifest`.
        self.gpu: torch.device | None = None  # That of the first CUDA tensor.
        self._known_bounds = known_bounds
        self._shards: dict[str, tuple[torch.Tensor, Shape]] = {}  # With their offsets.
        self._first_keys: dict[object, str] = {}
        for key, value in state_dict.items():
            if not isinstance(key, str):
                raise TypeError(f"the keys of a state dict must be strings, not {key!r}")
            if isinstance(value, torch.Tensor):
                self.description[key] = self._add_tensor(key, value)
            else:
                self.description[key], self.values[key] = None, _describe_value(key, value)

    def packer(self, layout: Layout) -> Callable[[Piece, torch.Tensor], None]:
        """Returns `pack(piece, words)`, which copies one of this rank's pieces into `words`."""
        held = {layout.keys[key]: shard for key, shard in reversed(self._shards.items())}
        return functools.partial(_pack, held)

    def _add_tensor(self, key: str, tensor: torch.Tensor) -> Shard:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        offsets, sizes = (0,) * len(shape), shape
        if isinstance(tensor, DTensor):
            offsets, sizes = self._bounds(key, tensor)
        local = unwrap_async(local_shard(tensor))
        _check(key, local)
        first_key = None
        if local.numel():
            if tuple(local.shape) != sizes:
                raise ValueError(
                    f"{key!r} has a shard of shape {list(local.shape)}, but its placements give"
                    f" this rank one of {list(sizes)}"
                )
            place = local.device, local.data_ptr(), local.stride(), local.is_conj(), local.is_neg()
            first_key = self._first_keys.setdefault((*place, local.dtype, shape, sizes), key)
            self._shards[key] = local, offsets
            self.gpu = self.gpu or (local.device if local.is_cuda else None)
        elif isinstance(tensor, DTensor):  # Also that of a rank outside the tensor's mesh.
            offsets = sizes = (0,) * max(len(shape), 1)
        return Shard(str(tensor.dtype), shape, tensor.is_cuda, offsets, sizes, first_key)

    def _bounds(self, key: str, tensor: DTensor) -> tuple[Shape, Shape]:
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{key!r} is a partial sum: redistribute it first")
        mesh = tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return (), ()
        place = tensor.shape, tensor.placements, mesh.shape, tuple(coordinate)
        if place not in self._known_bounds:
            self._known_bounds[place] = shard_bounds(tensor)
        return self._known_bounds[place]


def _pack(
    held: dict[int | None, tuple[torch.Tensor, Shape]], piece: Piece, words: torch.Tensor
) -> None:
    start = 0
    for segment in piece.segments:
        view = as_integers(segment.of(*held[segment.tensor]))
        words[start : (start := start + view.numel())].view(view.shape).copy_(view)


def _check(key: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"{key!r} is a {type(tensor).__name__}, not a plain tensor or a DTensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{key!r} must be dense, not sparse, nested or quantized")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{key!r} must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.numel() and not tensor.untyped_storage().data_ptr():
        raise ValueError(f"{key!r} has no memory: its storage has been freed")


def _describe_value(key: str, value: object) -> Any:
    tensors: list[torch.Tensor] = []
    try:
        node = describe(value, key, tensors)
    except TypeError:
        raise TypeError(
            f"{key!r} is a {type(value).__name__} that cannot be published. Beside tensors, a state"
            " dict may hold numbers, strings, bytes, None, and containers of these"
        ) from None
    if tensors:
        raise TypeError(f"{key!r} has tensors inside a {type(value).__name__}: give each a key")
    return node
