"""The internals of DDP, FSDP2, modules and process groups that multiworld.training needs."""

from multiworld._c10d.private.training.ddp import RenewableDDP, plain_name
from multiworld._c10d.private.training.fsdp import FsdpUnit, stored_parameters
from multiworld._c10d.private.training.group import PythonGroup, never_compiled, start_nccl
from multiworld._c10d.private.training.rollback import (
    BufferSnapshot,
    forget_unscaling,
    unsaved_buffers,
)

__all__ = [
    "BufferSnapshot",
    "FsdpUnit",
    "PythonGroup",
    "RenewableDDP",
    "forget_unscaling",
    "never_compiled",
    "plain_name",
    "start_nccl",
    "stored_parameters",
    "unsaved_buffers",
]
