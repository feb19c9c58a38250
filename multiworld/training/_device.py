"""Chooses the GPU that a replica uses in its world."""

import itertools

import torch

import multiworld as mw
from multiworld._torch_private.training import start_nccl
from multiworld.training._state import State


def gpu_of(world: mw.World) -> torch.device | None:
    device = world.device
    return device if device is not None and device.type == "cuda" else None


def bind_to_state(world: mw.World, state: State) -> None:
    """Binds the world to the GPU of the state's models, and starts to form its communicator.

    A transfer of state then knows which GPU to use, and the communicator for the gradients forms
    meanwhile. Only parameters and buffers count: all replicas have those, while any other CUDA
    tensor may exist in the donor alone.
    """
    averaged = (each for model in state.models for each in model.parameters() if each.requires_grad)
    devices = {each.device for each in averaged if each.is_cuda}
    if len(devices) > 1:
        raise ValueError(
            f"the models given to ddp() and hsdp() lie on {' and '.join(sorted(map(str, devices)))}"
            f", but a member of world {world.name!r} averages its gradients on one GPU"
        )
    buffers = (each for module in state.modules() for each in module.buffers())
    others = (each.device for each in itertools.chain(state.parameters(), buffers) if each.is_cuda)
    if (device := next(iter(devices), None) or gpu_of(world) or next(others, None)) is not None:
        start_nccl(world.group, device)
