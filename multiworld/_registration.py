"""Makes "multiworld" a backend name that torch knows.

Entry points call this during `import torch`, so it imports nothing else until a group is made.
"""

import contextlib
from typing import Any

from multiworld import _stored

BACKEND = "multiworld"


def register() -> None:
    import torch.distributed as dist
    from torch.serialization import add_safe_globals

    add_safe_globals([_stored.mesh])
    if dist.is_available() and BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])


def try_to_register() -> None:
    """Never raises, for that would break `import torch`. Making a world shows what is wrong."""
    with contextlib.suppress(Exception):
        register()


def _create(group: Any, options: object) -> Any:
    from multiworld._core.drop_in import create_backend

    return create_backend(group, options)
