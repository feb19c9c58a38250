"""Checks the pieces of one release as they arrive, and puts them into its tensors."""

import asyncio
from typing import Any

import torch

from multiworld._codec.tensors import CPU
from multiworld.weights import _deltas
from multiworld.weights._connection import Connection
from multiworld.weights._copies import Assembly
from multiworld.weights._manifest import digest_of
from multiworld.weights._messages import invalid_message


class Intake:
    """Each `take` method returns whether its piece had the right digest.

    A piece is requested twice if its first source stalls. Only one receive at a time may write to
    the piece's final memory, and none once the piece has been checked.
    """

    def __init__(self, assembly: Assembly, base: Assembly | None) -> None:
        self.assembly = assembly
        self._pieces = assembly.manifest.layout.pieces
        # The release to which deltas apply.
        self.base = (
            base if base and base.manifest.layout.id == assembly.manifest.layout.id else None
        )
        self._in_place: dict[int, tuple[Connection, asyncio.Event]] = {}

    async def take_data(self, index: int, nbytes: int, source: Connection) -> bool:
        """Receives the bytes that follow a PIECE. It posts that receive before it first waits."""
        if nbytes != self._pieces[index].nbytes:
            raise invalid_message(f"piece {index} with {nbytes} bytes")
        place = self._free_place(index) if self.assembly.device_of(index) == CPU else None
        if place is None:
            return await self.take_copy(index, await source.receive_data(nbytes))
        self._in_place[index] = source, (has_ended := asyncio.Event())
        try:
            await source.receive_data(nbytes, into=place)
            return self._accept(index, place)
        finally:
            del self._in_place[index]
            has_ended.set()

    async def take_copy(self, index: int, data: torch.Tensor) -> bool:
        """Takes a piece that is not in its final memory."""
        if data.nbytes != self._pieces[index].nbytes or not self._is_right(index, data):
            return False
        while overtaken := self._in_place.get(index):
            source, has_ended = overtaken
            source.abort("its peer stalled in the middle of a piece that another then delivered")
            await has_ended.wait()
        if not self._has(index):
            self.assembly.unpack(index, data.view(self._pieces[index].word))
            self.assembly.holds |= 1 << index
        return True

    async def take_deltas(self, index: int, steps: list[Any]) -> bool:
        chain = [_deltas.Delta(*each).to(self.assembly.device_of(index)) for each in steps]
        if self.base is None:
            return False
        place, old = self._free_place(index), self.base.piece(index)
        words = old.clone() if place is None else place.copy_(old)
        _deltas.apply(chain, words)
        is_right = (
            await self.take_copy(index, words) if place is None else self._accept(index, place)
        )
        if is_right:
            self.assembly.chains[index] = chain
        else:  # The program may have changed its tensors, so take whole pieces from now on.
            self.base = None
        return is_right

    def _has(self, index: int) -> bool:
        return bool(self.assembly.holds >> index & 1)

    def _free_place(self, index: int) -> torch.Tensor | None:
        is_taken = self._has(index) or index in self._in_place
        return None if is_taken else self.assembly.place_of(index)

    def _is_right(self, index: int, data: torch.Tensor) -> bool:
        return digest_of(data) == self.assembly.manifest.digests[index]

    def _accept(self, index: int, place: torch.Tensor) -> bool:
        if is_right := self._is_right(index, place):
            self.assembly.holds |= 1 << index
        return is_right
