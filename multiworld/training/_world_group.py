"""What the groups that DDP and FSDP2 are given have in common."""

import multiworld as mw
from multiworld._c10d.private.training import PythonGroup
from multiworld.training._attempt import Attempt


class WorldGroup(PythonGroup):
    """Stands for a world during attempts. Its rank and size follow the world's."""

    def __init__(self, world: mw.World, attempt: Attempt) -> None:
        self._world, self._attempt = world, attempt
        super().__init__()

    def rank(self) -> int:
        return self._world.rank

    def size(self) -> int:
        return self._world.size
