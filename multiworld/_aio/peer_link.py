"""The point-to-point messages that carry a channel's CUDA tensors, and order their launches."""

import enum

import torch
import torch.distributed as dist

from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._world import World


class Tag(enum.IntEnum):
    """The tag of each kind of message. The first three are also in csrc/python/channel.cc."""

    HEADER = -(2**31) + 64
    OVERFLOW = enum.auto()
    TENSOR = enum.auto()
    READY = enum.auto()
    LAUNCHED = enum.auto()


class PeerLink:
    """Starts transfers with one rank of one epoch. After a regroup they fail, as ranks change."""

    def __init__(self, world: World, epoch: C.Epoch, peer: int) -> None:
        self._backend = world._backend
        self.epoch = epoch
        self.peer = peer

    def start(self, outgoing: bool, tag: Tag, tensor: torch.Tensor) -> dist.Work:
        return self._backend.transfer(self.epoch, outgoing, self.peer, tag, tensor)

    def send_bytes(self, tag: Tag, data: bytearray) -> dist.Work:
        return self.start(True, tag, torch.frombuffer(data, dtype=torch.uint8))

    def recv_bytes(self, tag: Tag, buffer: bytearray) -> dist.Work:
        return self.start(False, tag, torch.frombuffer(buffer, dtype=torch.uint8))

    def transfer(self, outgoing: bool, tensors: list[torch.Tensor]) -> list[dist.Work]:
        return [self.start(outgoing, Tag.TENSOR, tensor) for tensor in tensors]

    def bind_gpu(self, tensors: list[torch.Tensor]) -> None:
        """Binds the world to the tensors' GPU, so that a wrong device raises before any send."""
        gpus = {tensor.device.index for tensor in tensors}
        if len(gpus) > 1:  # Binding to one of them would make later payloads fail too.
            raise ValueError(f"a payload may have tensors on one GPU, not on GPUs {sorted(gpus)}")
        for gpu in gpus:
            self._backend.bind(gpu)

    def abort(self, reason: str) -> BrokenWorldError:
        """Breaks this link's epoch, never a later one, and returns the error to raise."""
        self.epoch.abort(encoded := reason.encode(errors="backslashreplace"))
        name, number = self._backend.world.name, self.epoch.number
        message = f"world {name!r}: {self.epoch.with_labels(encoded.decode())}"
        return self.epoch.error() or BrokenWorldError(message, name, number)
