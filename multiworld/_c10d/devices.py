"""The device of the small tensors that a layer exchanges over a group of any backend."""

import torch
import torch.distributed as dist

from multiworld._c10d.private.backends import backends_of, serves_cpu


def device_for(group: dist.ProcessGroup) -> torch.device:
    """The CPU if the backend takes CPU tensors, or else the group's GPU or the current one."""
    # Torch's tables have no entry for a destroyed world, whose own error is the one to raise.
    has_cpu_backend = any(serves_cpu(backend, group) for backend in backends_of(group))
    if has_cpu_backend or "cpu" in dist.get_backend_config(group):
        return torch.device("cpu")
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
