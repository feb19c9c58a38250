"""Streams a state from one member of a world to another: a manifest in JSON, then the tensors.

Between the two, both sides compare digests, and leave out what the receiver has already.

They first compare a few elements of each piece, which tells changed state apart without reading it
all, and only then the digest of the whole piece. Pieces go straight into place, so a transfer needs
little extra memory. A replica that has not trained yet, and is at its donor's step, keeps its own
state usable in case the donor dies: it stores a piece only once that is known to be valid.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._codec.digest import memory_of
from multiworld._codec.limits import MAX_METADATA_BYTES
from multiworld._codec.manifest import MismatchError
from multiworld.training._device import gpu_of
from multiworld.training._digest import DIGEST_BYTES, spot_checks, tensor_digests
from multiworld.training._state import State

# Larger tensors are split into messages of at most this size.
_PIECE_BYTES = 8 << 20
# How much unverified data a receiver buffers on its GPU before it synchronizes.
_BATCH_BYTES = 64 << 20
_ALIGNMENT = 16  # Enough for every dtype.

_TAG = 0x6D77  # Avoids the program's own messages, which mostly have small tags.

_CPU = torch.device("cpu")


def pieces_of(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Splits tensors by shape alone, since the sender's and the receiver's strides may differ."""
    for tensor in tensors:
        if tensor.nbytes > _PIECE_BYTES:
            rows = _PIECE_BYTES // tensor[0].nbytes
            yield from tensor.split(rows) if rows else pieces_of(tensor.unbind())
        elif tensor.nbytes:
            yield tensor


def _padded_size(piece: torch.Tensor) -> int:
    return piece.nbytes + -piece.nbytes % _ALIGNMENT


class _Route:
    """A device through which pieces travel, with a staging buffer for those that need a copy.

    On a GPU, copies and transfers all follow the order of the current stream. So the buffer may be
    reused as soon as the call that reads it has returned.
    """

    def __init__(self, device: torch.device, limit: int, pieces: list[torch.Tensor]) -> None:
        self.tag = _TAG if device == _CPU else 0
        self._device = device
        self._capacity = min(limit, sum(map(_padded_size, pieces)))
        self._buffer: torch.Tensor | None = None
        self._used = 0

    def is_direct(self, piece: torch.Tensor) -> bool:
        """Returns whether the piece can be sent or received in place, without staging."""
        return piece.device == self._device and piece.is_contiguous()

    def has_room_for(self, piece: torch.Tensor) -> bool:
        return self._used + piece.nbytes <= self._capacity

    def reserve(self, piece: torch.Tensor) -> torch.Tensor:
        """Returns an unused part of the buffer, with the shape and dtype of the piece."""
        if self._buffer is None:
            self._buffer = torch.empty(self._capacity, dtype=torch.uint8, device=self._device)
        start, self._used = self._used, self._used + _padded_size(piece)
        return self._buffer[start : start + piece.nbytes].view(piece.dtype).view(piece.shape)

    def release_all(self) -> None:
        self._used = 0


def _routed(
    pieces: list[torch.Tensor], gpu: torch.device | None, gpu_limit: int
) -> list[tuple[torch.Tensor, _Route]]:
    """Returns each piece with its route. CUDA pieces use `gpu`, or the CPU if that is None."""
    on_host = _Route(_CPU, _PIECE_BYTES, pieces)
    on_gpu = on_host if gpu is None else _Route(gpu, gpu_limit, [p for p in pieces if p.is_cuda])
    return [(piece, on_gpu if piece.is_cuda else on_host) for piece in pieces]


class Peer:
    """Another member, pinned to one epoch since a later one may give its rank to someone else."""

    def __init__(self, world: mw.World, epoch: int, rank: int) -> None:
        self.world, self._epoch, self._rank = world, epoch, rank

    def send(self, tensor: torch.Tensor, tag: int = _TAG) -> None:
        self._require_epoch()
        dist.send(tensor, group=self.world.group, group_dst=self._rank, tag=tag)
        self._require_epoch()

    def recv(self, tensor: torch.Tensor, tag: int = _TAG) -> torch.Tensor:
        self._require_epoch()
        try:
            dist.recv(tensor, group=self.world.group, group_src=self._rank, tag=tag)
        except ValueError as error:
            if not self.world._core.destroyed:
                raise
            # Torch looks up the group after the receive, and has forgotten a destroyed one.
            reason = f"another thread destroyed world {self.world.name!r} during a transfer"
            raise mw.BrokenWorldError(reason, self.world.name, self._epoch) from error
        self._require_epoch()
        return tensor

    def _require_epoch(self) -> None:
        """Raises if the epoch has changed, and aborts the new one to discard any stray message."""
        if self.world.epoch != self._epoch:
            reason = "another thread regrouped during a transfer of state"
            self.world.abort(reason)
            raise mw.BrokenWorldError(reason, self.world.name, self._epoch)


def _differing_pieces(
    tensors: list[torch.Tensor], peer: Peer, is_donor: bool
) -> list[torch.Tensor]:
    """Returns the pieces that the receiver lacks. Both sides call it, and get the same choice.

    A few elements of each piece are compared first, so that changed state is not hashed in full.
    Nothing is remembered: after a donor's death, the next transfer compares what is there by then.
    """
    if not (pieces := list(pieces_of(tensors))):
        return []
    seed = torch.frombuffer(bytearray(os.urandom(DIGEST_BYTES)), dtype=torch.uint8)
    (peer.send if is_donor else peer.recv)(seed)
    key, equal = bytes(memory_of(seed)), list(range(len(pieces)))
    for digests in spot_checks, lambda candidates: tensor_digests(candidates, key):
        if not equal:
            break
        own = digests([pieces[index] for index in equal])
        if is_donor:
            peer.send(matches := (own == peer.recv(torch.empty_like(own))).all(1))
        else:
            peer.send(own)
            matches = peer.recv(torch.empty(len(equal), dtype=torch.bool, device="cpu"))
        equal = list(itertools.compress(equal, matches.tolist()))
    skipped = set(equal)
    return [piece for index, piece in enumerate(pieces) if index not in skipped]


def send_state(state: State, peer: Peer) -> None:
    gpu = gpu_of(peer.world)
    try:
        manifest, tensors = state.pack()
        if gpu is None:  # The other members may have no GPU to form a communicator with.
            manifest["through_cpu"] = True
        text = json.dumps(manifest).encode()
        if len(text) > MAX_METADATA_BYTES:
            raise TypeError(f"all but its tensors must fit in {MAX_METADATA_BYTES} bytes")
    except dist.DistError:  # A `state_dict()` may communicate inside this replica.
        raise
    except Exception as error:  # Only the newcomer fails. The donor keeps training.
        text, tensors = json.dumps({"error": f"{type(error).__name__}: {error}"}).encode(), []
    peer.send(torch.tensor([len(text)], device="cpu"))
    peer.send(torch.frombuffer(bytearray(text), dtype=torch.uint8))
    for piece, route in _routed(_differing_pieces(tensors, peer, True), gpu, _PIECE_BYTES):
        packed = piece if route.is_direct(piece) else route.reserve(piece).copy_(piece)
        peer.send(packed, route.tag)
        route.release_all()


def receive_state(state: State, peer: Peer, *, keep_valid: bool) -> dict[str, Any]:
    """Receives into the state's tensors, and returns the values for `State.load`.

    The data is valid once `world.synchronize()` has returned. A failed transfer leaves garbage,
    unless `keep_valid` is set: then every element keeps its old value or has its new one.
    """
    world, recv = peer.world, peer.recv
    length = int(recv(torch.tensor([0], device="cpu")))
    if not 0 < length <= MAX_METADATA_BYTES:
        raise MismatchError(f"a manifest cannot be {length} bytes long")
    recv(torch.frombuffer(text := bytearray(length), dtype=torch.uint8))
    values, tensors, gpu = state.prepare(text, gpu_of(world))
    unverified: list[tuple[torch.Tensor, torch.Tensor]] = []  # Pieces, and their data as received.

    def verify_and_store() -> None:
        world.synchronize()
        for piece, received in unverified:
            piece.copy_(received)
        unverified.clear()

    pieces = _differing_pieces(tensors, peer, False)
    for piece, route in _routed(pieces, gpu, _BATCH_BYTES if keep_valid else _PIECE_BYTES):
        if keep_valid and piece.is_cuda and gpu is not None:
            # A receive on a GPU returns before its result is known, and may deliver garbage.
            if not route.has_room_for(piece):
                verify_and_store()
                route.release_all()
            unverified.append((piece, recv(route.reserve(piece), route.tag)))
        elif keep_valid or not route.is_direct(piece):
            piece.copy_(recv(route.reserve(piece), route.tag))
            route.release_all()
        else:
            recv(piece, route.tag)
    if unverified:
        verify_and_store()
    return values
