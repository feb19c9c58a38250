"""Builds a process group around a backend, and finds the backends inside a group."""

from typing import Any

import torch
import torch.distributed as dist

BACKEND = "multiworld"
DEVICE_TYPES = ("cpu", "cuda")


def make_group(backend: Any, name: Any, description: str) -> dist.ProcessGroup:
    """Creates a process group that is independent of any default group."""
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device_type in DEVICE_TYPES:
        group._register_backend(torch.device(device_type), custom, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group


def backend_for(group: dist.ProcessGroup, device: torch.device) -> object:
    """Removes the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around a backend."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def backends_of(group: dist.ProcessGroup) -> list[object]:
    return [backend_for(group, device) for device in group._device_types]


def serves_cpu(backend: object, group: dist.ProcessGroup) -> bool:
    """Whether the group passes CPU tensors to this very backend, and not to a wrapper of it."""
    cpu = torch.device("cpu")
    return cpu in group._device_types and group._get_backend(cpu) is backend


def has_only(group: dist.ProcessGroup, kinds: tuple[type, ...]) -> bool:
    """Whether all the group's backends are of these kinds. A wrapped backend is not."""
    return all(isinstance(group._get_backend(device), kinds) for device in group._device_types)
