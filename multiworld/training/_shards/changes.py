"""Refuses a change that the program makes to the state between two loops over the steps.

A recovery goes back to a snapshot or a checkpoint and repeats only the steps, so it would undo such
a change. Another snapshot would not be enough: a newcomer, or a run that has resumed, passes
through the earlier loops with a later state, and would make the change a second time.
"""

import contextlib
import zlib
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from multiworld._codec.digest import memory_of
from multiworld._codec.manifest import describe
from multiworld.training._shards.state import ShardedState
from multiworld.training._transfer import pieces_of


def _bytes_of(piece: torch.Tensor) -> memoryview:
    if type(piece) is not torch.Tensor:  # A subclass may have no memory of its own.
        piece = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece.detach())
    return memory_of(piece)


class ChangeGuard:
    """Compares checksums of this rank's state, so that it needs no copy and no other rank."""

    def __init__(self, state: ShardedState) -> None:
        self._state = state
        self._recorded: dict[str, int] = {}  # By the state's keys. It is empty during a loop.
        self._reads_tensors = False
        self._last_step: int | None = None  # At which the previous loop ended.

    def end_loop(self, step: int, total: float, is_valid: bool) -> None:
        """Records the checksums. It skips an invalid state's tensors, which may still change.

        The others wait while a newcomer passes through the loops that the run has finished. So its
        tensors are read only after the first of those, however many they are.
        """
        is_passing = total < step == self._last_step
        self._recorded, self._last_step = {}, step
        self._reads_tensors = is_valid and not is_passing
        # A loop that the program has left cannot raise. The next snapshot refuses such a value.
        with contextlib.suppress(TypeError), self._unless_world_is_broken():
            self._recorded = self._checksums()

    def start_loop(self) -> None:
        if not self._recorded:
            return
        self._state.require_same_keys()
        with self._unless_world_is_broken():
            present = self._checksums()
            if changed := [key for key in present if present[key] != self._recorded.get(key)]:
                raise ValueError(
                    f"{', '.join(f'state[{key!r}]' for key in changed)} changed between two loops"
                    " over shards.steps(), and a recovery would undo that. Make the change inside"
                    " shards.attempt(), at a step that you choose by its number"
                )
        self._recorded = {}

    @contextlib.contextmanager
    def _unless_world_is_broken(self) -> Iterator[None]:
        """The `state_dict` of a program's own object may communicate."""
        try:
            yield
        except RuntimeError:
            if not self._state.world.error:
                raise

    def _checksums(self) -> dict[str, int]:
        overwritten, checksums = self._overwritten_buffers(), {}
        # An evaluation may fill a cache, so non-persistent buffers do not count.
        for key, value in self._state.own_state_dicts().items():
            tensors: list[torch.Tensor] = []
            checksum = zlib.crc32(repr(describe(value, f"state[{key!r}]", tensors)).encode())
            if self._reads_tensors:
                for piece in pieces_of(t for t in tensors if t.data_ptr() not in overwritten):
                    checksum = zlib.crc32(_bytes_of(piece), checksum)
            checksums[key] = checksum
        return checksums

    def _overwritten_buffers(self) -> set[int]:
        """Returns the addresses of the buffers that DDP copies from rank 0, even in evaluation."""
        return {
            buffer.data_ptr()
            for root in self._state.modules()
            for each in root.modules()
            if isinstance(each, DistributedDataParallel)
            if each.broadcast_buffers and each.process_group.rank() != 0
            for buffer in each.buffers()
        }
