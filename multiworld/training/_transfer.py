"""Streams a state from one member of a world to another: a manifest in JSON, then the tensors."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._manifest import MismatchError
from multiworld.training._state import State

# The most that either side copies at once, for a tensor that cannot be moved where it lies.
_PIECE_BYTES = 8 << 20

_LONGEST_MANIFEST = 256 << 20
_TAG = 0x6D77  # Apart from the program's own messages, which mostly have small tags.


def _pieces(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Cuts by shape alone, since the two sides may differ in layout."""
    for tensor in tensors:
        if tensor.nbytes > _PIECE_BYTES:
            rows = _PIECE_BYTES // tensor[0].nbytes
            yield from tensor.split(rows) if rows else _pieces(tensor.unbind())
        elif tensor.nbytes:
            yield tensor


class _Scratch:
    """One piece's worth of memory for each device, taken when first needed."""

    def __init__(self) -> None:
        self._memory: dict[torch.device, torch.Tensor] = {}

    def like(self, piece: torch.Tensor) -> torch.Tensor:
        if piece.device not in self._memory:
            self._memory[piece.device] = piece.new_empty(_PIECE_BYTES, dtype=torch.uint8)
        return self._memory[piece.device][: piece.nbytes].view(piece.dtype).view(piece.shape)


def send(state: State, world: mw.World, peer: int) -> None:
    try:
        manifest, tensors = state.pack()
        text = json.dumps(manifest).encode()
        if len(text) > _LONGEST_MANIFEST:
            raise TypeError(f"all but its tensors must fit in {_LONGEST_MANIFEST} bytes")
    except TypeError as error:  # It is no reason for this replica to stop.
        text, tensors = json.dumps({"error": str(error)}).encode(), []
    length, scratch = torch.tensor([len(text)], device="cpu"), _Scratch()
    for each in length, torch.frombuffer(bytearray(text), dtype=torch.uint8), *_pieces(tensors):
        packed = each if each.is_contiguous() else scratch.like(each).copy_(each)
        dist.send(packed, group=world.group, group_dst=peer, tag=_TAG if each.is_cpu else 0)


def receive(state: State, world: mw.World, peer: int, *, careful: bool) -> dict[str, Any]:
    """Fills the state's tensors, and returns the values for `State.load`.

    A receive that fails leaves garbage. If `careful`, every element is left either old or new.
    """

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        dist.recv(tensor, group=world.group, group_src=peer, tag=_TAG if tensor.is_cpu else 0)
        return tensor

    length = int(fill(torch.tensor([0], device="cpu")))
    if not 0 < length <= _LONGEST_MANIFEST:
        raise MismatchError(f"a manifest cannot be {length} bytes long")
    fill(torch.frombuffer(text := bytearray(length), dtype=torch.uint8))
    values, tensors = state.prepare(text, world.device)
    scratch = _Scratch()
    for piece in _pieces(tensors):
        if careful or not piece.is_contiguous():
            arrived = fill(scratch.like(piece))
            world.synchronize()
            piece.copy_(arrived)
        else:
            fill(piece)
    return values
