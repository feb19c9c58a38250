"""The messages between a channel's two ends, and the tags that keep their kinds apart."""

import enum

import torch
import torch.distributed as dist

from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World


class Tag(enum.IntEnum):
    """Just above those that the core reserves."""

    HEAD = -(2**31) + 64
    TAIL = enum.auto()
    TENSOR = enum.auto()
    READY = enum.auto()
    GO = enum.auto()


class Lane:
    """Starts sends to, and receives from, one rank of one epoch."""

    def __init__(self, world: World, peer: int) -> None:
        self._core = world._core
        self._group = world.group
        self._epoch = world.epoch
        self.peer = peer

    def send_bytes(self, tag: Tag, data: bytearray) -> dist.Work:
        self._require_epoch()
        return C.post_on_host(self._core, True, self.peer, tag, _tensor_over(data))

    def recv_bytes(self, tag: Tag, room: bytearray | memoryview) -> dist.Work:
        self._require_epoch()
        return C.post_on_host(self._core, False, self.peer, tag, _tensor_over(room))

    def move(self, outgoing: bool, tensors: list[torch.Tensor]) -> list[dist.Work]:
        self._require_epoch()
        start = self._group.send if outgoing else self._group.recv
        return [start([tensor], self.peer, Tag.TENSOR) for tensor in tensors]

    def abort(self, reason: str) -> BrokenWorldError:
        """Breaks the lane's epoch, and never a later one. Gives the error to raise."""
        error = None
        if (epoch := self._core.epoch).number == self._epoch:
            self._core.abort(reason.encode(errors="backslashreplace"))
            error = epoch.error()
        return error or self._error(reason)

    def _require_epoch(self) -> None:
        """In a later epoch the rank may be another member's, and the messages another payload's."""
        if self._core.epoch.number != self._epoch:
            raise self._error("it regrouped while a payload was on its way")

    def _error(self, reason: str) -> BrokenWorldError:
        name = self._core.name
        return BrokenWorldError(f"world {name!r}: {reason}", name, self._epoch)


def _tensor_over(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
