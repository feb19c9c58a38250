"""Makes the c10d backend of a world, and ties it to the member's GPU."""

import torch

from multiworld._extension import C
from multiworld._options import Settings


def make_backend(core: C.World, settings: Settings) -> C.ProcessGroupMultiWorld:
    backend = C.ProcessGroupMultiWorld(core)
    if settings.transport == "host":
        backend.stage_through_host()
    device = settings.device
    if device is not None and device.type == "cuda":
        index: int | None = device.index
        backend.bind(torch.cuda.current_device() if index is None else index)
        backend.connect(False)
    return backend
