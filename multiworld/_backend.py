"""Makes the c10d backend of a world."""

from multiworld._extension import C
from multiworld._options import Settings


def make_backend(core: C.World, settings: Settings) -> C.ProcessGroupMultiWorld:
    return C.ProcessGroupMultiWorld(core)
