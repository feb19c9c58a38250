"""The messages between a channel's two ends, and the tags that keep their kinds apart."""

import enum

import torch
import torch.distributed as dist

from multiworld._extension import C
from multiworld._world import World


class Tag(enum.IntEnum):
    """Just above those that the core reserves."""

    HEAD = -(2**31) + 16
    TAIL = enum.auto()
    TENSOR = enum.auto()
    READY = enum.auto()
    GO = enum.auto()


class Lane:
    """Starts sends to, and receives from, one rank."""

    def __init__(self, world: World, peer: int) -> None:
        self._core = world._core
        self._group = world.group
        self.peer = peer

    def send_bytes(self, tag: Tag, data: bytearray) -> dist.Work:
        return C.post_on_host(self._core, True, self.peer, tag, _tensor_over(data))

    def recv_bytes(self, tag: Tag, room: bytearray | memoryview) -> dist.Work:
        return C.post_on_host(self._core, False, self.peer, tag, _tensor_over(room))

    def move(self, outgoing: bool, tensors: list[torch.Tensor]) -> list[dist.Work]:
        start = self._group.send if outgoing else self._group.recv
        return [start([tensor], self.peer, Tag.TENSOR) for tensor in tensors]


def _tensor_over(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
