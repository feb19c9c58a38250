"""Every use of torch's private names. Nothing here changes how torch behaves."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as _native
from torch.distributed import distributed_c10d as _c10d

from multiworld._registration import BACKEND

_DEVICE_TYPES = ("cpu", "cuda")


def make_group(backend: Any, name: Any, description: str) -> dist.ProcessGroup:
    """A process group around `backend` that belongs to no default group."""
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device_type in _DEVICE_TYPES:
        group._register_backend(torch.device(device_type), custom, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group


def enlist(group: dist.ProcessGroup, ranks: Mapping[int, int]) -> None:
    """Enters `group` in the tables that torch.distributed consults, unless it is there.

    It stays out of `pg_names`, or destroying the default group would shut it down as well.
    """
    tables: Any = _c10d._world
    if group in tables.pg_map:
        return
    tables.pg_group_ranks[group] = ranks
    tables.pg_backend_config[group] = ",".join(f"{kind}:{BACKEND}" for kind in _DEVICE_TYPES)
    tables.pg_map[group] = (BACKEND, group.get_group_store())
    _native._register_process_group(group.group_name, group)


def delist(group: dist.ProcessGroup) -> None:
    tables = _c10d._world
    tables.pg_map.pop(group, None)
    tables.pg_group_ranks.pop(group, None)
    tables.pg_backend_config.pop(group, None)
    _native._unregister_process_group(group.group_name)


def group_named(name: Any) -> dist.ProcessGroup:
    return _native._resolve_process_group(name)


def backends_of(group: dist.ProcessGroup) -> list[object]:
    """One for each device type, without the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL adds."""
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def default_store() -> dist.Store:
    return _c10d._get_default_store()
