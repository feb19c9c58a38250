"""What must be waited for, or checked, before a payload may leave its process."""

from typing import Any

import torch

import multiworld as mw
from multiworld._torch_private import async_tensors


def tensors_in(payload: Any) -> list[torch.Tensor]:
    """Takes any object, since the function may return one that is no payload, or has a cycle."""
    found, unvisited, seen = [], [payload], set()
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            unvisited += [*value, *value.values()] if isinstance(value, dict) else value
    return found


def wait_for_collectives(payload: Any) -> None:
    """For the thread that made `payload`, which then gets the error of a collective that fails."""
    if async_tensors.may_exist():
        for tensor in tensors_in(payload):
            async_tensors.wait(tensor)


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
        self._healthy = [world for world in mw.worlds() if world.error is None]
        self._epochs: list[tuple[mw.World, int]] = []

    def note_return(self) -> None:
        self._epochs = [
            (world, world.epoch)
            for world in self._healthy
            if world.device is not None and world.device.type == "cuda"
        ]

    def first_broken(self) -> mw.World | None:
        """Ask once the function's kernels have ended."""
        broken = (world for world, epoch in self._epochs if world.error or world.epoch != epoch)
        return next(broken, None)
