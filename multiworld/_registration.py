"""Registers "multiworld" as a backend of torch.distributed.

Entry points run this during `import torch`, so it defers its imports until a group is made.
"""

import contextlib
from typing import Any

from multiworld import _stored

_BACKEND = "multiworld"


def register() -> None:
    import torch.distributed as dist
    from torch.serialization import add_safe_globals

    add_safe_globals([_stored.mesh])
    if dist.is_available() and _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])


def try_to_register() -> None:
    """Never raises, since that would break `import torch`. Creating a world shows the problem."""
    with contextlib.suppress(Exception):
        register()


def _create(group: Any, options: object) -> Any:
    from multiworld._core.drop_in import create_backend

    return create_backend(group, options)
