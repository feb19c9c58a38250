"""Saving and draining when the whole world is one replica, so that every rank saves a part."""

from typing import Any

import torch

import multiworld as mw
from multiworld.training._checkpoints import Checkpoints, Saver
from multiworld.training._device import gpu_of
from multiworld.training._drain import Drain
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._shards.load import ReshardingRestorer
from multiworld.training._shards.state import ShardedState
from multiworld.training._status import NO_STEP
from multiworld.training._upkeep import Upkeep


class _WholeWorld(ReplicaGroup):
    """A replica whose processes change, and which goes on when one of them fails."""

    def follow_members(self) -> None:
        self._groups = [(self._world.group, torch.device("cpu"))]
        self.index, self.count = self._world.rank, self._world.size

    def drop_out(self, error: BaseException) -> None:
        """Stays in the world, since the mirrors that this process holds may be needed."""


class _ShardSaver(Saver):
    _state: ShardedState

    def _summarize(self) -> dict[str, Any]:
        return self._state.summary(self._state.state_dicts())


class ShardUpkeep(Upkeep):
    _shards: _WholeWorld

    def __init__(
        self,
        world: mw.World,
        quorum: Quorum,
        state: ShardedState,
        checkpoints: Checkpoints | None,
        drain: Drain,
    ) -> None:
        super().__init__(world, _WholeWorld(world), quorum, state, checkpoints, None, drain)
        self.saves_every: int | None = None
        if self._restorer and checkpoints:
            self._saver = _ShardSaver(checkpoints, state, self._shards)
            self._restorer = ReshardingRestorer(checkpoints, state, self._shards)
            self.saves_every = checkpoints._every

    @property
    def _is_saver(self) -> bool:
        return True

    def start_over(self, reached: int) -> None:
        """Follows a change of members. `reached` is the furthest step that the run has been at."""
        self._shards.follow_members()
        if self._saver:
            self._saver.start_over(reached)

    def has_checkpoint(self) -> bool:
        if not (self._saver and self._restorer):
            return False
        self._saver.join()  # A save that is under way may be the latest, or the only one.
        self._shards.max([0])
        return self._restorer.latest() != NO_STEP

    def restore(self) -> int:
        assert self._restorer
        return self._restorer.restore(gpu_of(self._world))
