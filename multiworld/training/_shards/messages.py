"""How the ranks exchange descriptions and tensors. All of it goes through host memory."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._codec.limits import MAX_METADATA_BYTES
from multiworld.training._transfer import pieces_of

_TAG = 0x6D73  # Avoids the program's own messages, which mostly have small tags.
# The pieces in flight to or from one peer. They bound the memory for staging, and the time for
# which `World.synchronize` waits on a transfer that runs in the background.
_WINDOW = 4

Tensors = Mapping[int, Iterable[torch.Tensor]]  # By the peer's rank.


def encode(value: object) -> bytearray:
    text = bytearray(json.dumps(value).encode())
    if len(text) > MAX_METADATA_BYTES:
        raise TypeError(f"all of the state but its tensors must fit in {MAX_METADATA_BYTES} bytes")
    return text


def room_for_text(length: int) -> bytearray:
    if not 0 < length <= MAX_METADATA_BYTES:
        raise ValueError(f"a peer's description cannot be {length} bytes long")
    return bytearray(length)


def as_tensor(text: bytearray) -> torch.Tensor:
    return torch.frombuffer(text, dtype=torch.uint8)


def gather(world: mw.World, value: object) -> list[Any]:
    """Returns every rank's value, as it comes out of JSON."""
    own = encode(value)
    lengths = [torch.tensor([0], device="cpu") for _ in range(world.size)]
    dist.all_gather(lengths, torch.tensor([len(own)], device="cpu"), world.group)
    texts = [room_for_text(int(length)) for length in lengths]
    dist.all_gather([as_tensor(text) for text in texts], as_tensor(own), world.group)
    return [json.loads(text) for text in texts]


def exchange(world: mw.World, epoch: int, outgoing: Tensors, incoming: Tensors) -> None:
    """Sends CPU tensors, and fills tensors on any device. Both ends list them in the same order."""
    sends = {rank: pieces_of(tensors) for rank, tensors in outgoing.items()}
    receives = {rank: pieces_of(tensors) for rank, tensors in incoming.items()}
    while True:
        leaving = _next_window(sends)
        arriving = [(rank, piece, _landing(piece)) for rank, piece in _next_window(receives)]
        if not (leaving or arriving):
            return
        if world.epoch != epoch:  # The ranks may be other members' by now.
            reason = "another thread regrouped during a transfer of shards"
            world.abort(reason)
            raise mw.BrokenWorldError(reason, world.name, epoch)
        options: dict[str, Any] = {"group": world.group, "tag": _TAG}
        works = [dist.irecv(buffer, group_src=rank, **options) for rank, _, buffer in arriving]
        works += [
            dist.isend(each.contiguous(), group_dst=rank, **options) for rank, each in leaving
        ]
        for work in works:
            assert work is not None
            work.wait()
        for _, piece, buffer in arriving:
            if buffer is not piece:
                piece.copy_(buffer)


def _next_window(queues: Mapping[int, Iterator[torch.Tensor]]) -> list[tuple[int, torch.Tensor]]:
    return [(rank, each) for rank in queues for each in itertools.islice(queues[rank], _WINDOW)]


def _landing(piece: torch.Tensor) -> torch.Tensor:
    if piece.is_cpu and piece.is_contiguous():
        return piece
    return torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
