"""The internals of DDP, FSDP2, modules and process groups that multiworld.training needs."""

from multiworld._c10d.private.training.ddp import ReplaceableReducerDDP, unwrapped_name
from multiworld._c10d.private.training.fsdp import FsdpUnit, stored_parameters
from multiworld._c10d.private.training.group import PythonGroup, never_compiled, start_nccl
from multiworld._c10d.private.training.rollback import (
    BufferSnapshot,
    non_persistent_buffers,
    reset_scaler,
)

__all__ = [
    "BufferSnapshot",
    "FsdpUnit",
    "PythonGroup",
    "ReplaceableReducerDDP",
    "never_compiled",
    "non_persistent_buffers",
    "reset_scaler",
    "start_nccl",
    "stored_parameters",
    "unwrapped_name",
]
