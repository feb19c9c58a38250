"""Chooses the storage for a checkpoint as torch.distributed.checkpoint does."""

import os
from typing import Any

from torch.distributed.checkpoint._storage_utils import _storage_setup

Location = str | os.PathLike[str] | None


def storage_for(given: Any, location: Location, *, reader: bool) -> Any:
    """Points `given` at `location`, or creates a reader or writer if `given` is None."""
    if given is None and not location:
        raise ValueError(f"give checkpoint_id or storage_{'reader' if reader else 'writer'}")
    return _storage_setup(given, location, reader=reader)
