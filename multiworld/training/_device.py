"""Chooses the GPU on which a replica communicates."""

import itertools

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._c10d.private.training.group import start_nccl
from multiworld.training._state import State


def gpu_of(world: mw.World) -> torch.device | None:
    device = world.device
    return device if device is not None and device.type == "cuda" else None


def bind_to_state(world: mw.World, state: State) -> None:
    """Binds the world to the GPU of the state's models, and starts to form its communicator.

    The state transfer needs this GPU, and overlaps with the communicator's set-up. Only parameters
    and buffers count: every replica has them, while other tensors may exist only on a donor.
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
    if any(each.is_cuda for each in state.parameters()):
        is_staged = world._settings.transport == "host"
        state.settings["the transport of CUDA tensors"] = "the host" if is_staged else "NCCL"


def mark_end_of_attempt(world: mw.World) -> None:
    """Issues a marker collective per device, so that a skipped collective cannot cause a hang.

    CPU and CUDA collectives are matched separately, so the CPU vote would never mismatch with a
    peer's CUDA all_reduce. Neither marker blocks, since peers may be waiting on either device.
    """
    if world.size > 1:
        for device in torch.device("cpu"), gpu_of(world):
            marker = torch.zeros(1, dtype=torch.int8, device=device)
            dist.all_reduce(marker, dist.ReduceOp.MIN, world.group, async_op=True)
