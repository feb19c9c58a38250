"""Replaces the group of torch's sharded objects when a regroup changes that group's ranks.

Otherwise they would use the new ranks for shards that were placed by the old ones. Torch keeps no
list of these objects and cannot notify them, so they are found through the garbage collector.
"""

import gc
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld._loaded import loaded_classes

# The module below torch.distributed, the class, and the attribute that holds the group.
_HOLDERS = (
    ("fsdp._fully_shard._fsdp_common", "FSDPMeshInfo", "shard_process_group"),
    ("fsdp._flat_param", "FlatParamHandle", "process_group"),
    ("fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "process_group"),
    ("optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer", "process_group"),
    ("_shard.sharded_tensor.api", "ShardedTensor", "_process_group"),
    ("pipelining.stage", "_PipelineStageBase", "group"),
)


def replace_groups(
    groups: Collection[dist.ProcessGroup], replacement: Callable[[], dist.ProcessGroup]
) -> None:
    """Gives `replacement()` to every sharded object and plain mesh that holds one of `groups`."""
    attributes = {
        kind: attribute
        for module, name, attribute in _HOLDERS
        for kind in loaded_classes(f"torch.distributed.{module}", name)
    }
    if not attributes and "torch.distributed.tensor" not in sys.modules:
        return
    for holder in gc.get_referrers(DeviceMesh, *attributes):  # An instance refers to its class.
        if type(holder) is DeviceMesh:
            _replace_in_mesh(holder, {group.group_name for group in groups}, replacement)
        elif attribute := attributes.get(type(holder)):
            held = vars(holder).get(attribute, False)
            if (dist.group.WORLD if held is None else held) in groups:
                vars(holder)[attribute] = replacement()


def _replace_in_mesh(
    mesh: Any, names: Collection[str], replacement: Callable[[], dist.ProcessGroup]
) -> None:
    held = getattr(mesh, "_dim_group_names", ())
    if not any(name in names for name in held):
        return
    group = replacement()
    mesh._dim_group_names = [group.group_name if name in names else name for name in held]
    getattr(mesh, "_pg_registry", {})[group.group_name] = group
    # Make this mesh unequal to a new one of the same shape, or DTensor's caches would mix them up.
    mesh._thread_id = group.group_name
