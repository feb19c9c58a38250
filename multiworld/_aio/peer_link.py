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
        assert isinstance(world._backend, C.ProcessGroupMultiWorld)
        self._backend = world._backend
        self._epoch = world._core.epoch
        self.peer = peer

    def send_bytes(self, tag: Tag, data: bytearray) -> dist.Work:
        return self._start(True, tag, _tensor_over(data))

    def recv_bytes(self, tag: Tag, room: bytearray | memoryview) -> dist.Work:
        return self._start(False, tag, _tensor_over(room))

    def move(self, outgoing: bool, tensors: list[torch.Tensor]) -> list[dist.Work]:
        return [self._start(outgoing, Tag.TENSOR, tensor) for tensor in tensors]

    def abort(self, reason: str) -> BrokenWorldError:
        """Breaks the lane's epoch, and never a later one. Gives the error to raise."""
        self._epoch.abort(reason.encode(errors="backslashreplace"))
        name = self._backend.world.name
        return self._epoch.error() or BrokenWorldError(
            f"world {name!r}: {reason}", name, self._epoch.number
        )

    def _start(self, outgoing: bool, tag: Tag, tensor: torch.Tensor) -> dist.Work:
        """The work fails if the world has regrouped, since the rank may be another member's."""
        return self._backend.transfer(self._epoch, outgoing, self.peer, tag, tensor)


def _tensor_over(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
