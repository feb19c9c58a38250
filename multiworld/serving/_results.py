"""Finds out whether one of the function's own worlds has failed under a request."""

import multiworld as mw


def is_world_failure(error: BaseException | None) -> bool:
    """Whether `error` reports a world that has failed, or was raised `from` such an error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, mw.BrokenWorldError | mw.RegroupError):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


class GpuWorlds:
    """The worlds whose NCCL kernels may have computed a result. Make it before the function runs.

    A kernel that is aborted ends normally and leaves garbage, so the function may see no error.
    """

    def __init__(self) -> None:
        self._epochs = _healthy_epochs()

    def note_return(self) -> None:
        """The function may have made a world, or regrouped one."""
        self._epochs |= _healthy_epochs()

    def first_broken(self) -> mw.World | None:
        """Ask once the function's kernels have ended."""
        for world, epoch in self._epochs.items():
            on_gpu = world.device is not None and world.device.type == "cuda"
            if on_gpu and (world.error or world.epoch != epoch):
                return world
        return None


def _healthy_epochs() -> dict[mw.World, int]:
    return {world: world.epoch for world in mw.worlds() if world.error is None}
