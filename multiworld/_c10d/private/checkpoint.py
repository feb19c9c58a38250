"""The parts of torch.distributed.checkpoint that have no public name."""

import os
from typing import Any

from torch.distributed.checkpoint._storage_utils import _storage_setup

Location = str | os.PathLike[str] | None


def storage_for(given: Any, location: Location, *, reader: bool) -> Any:
    """`given`, pointed at `location`, or else the reader or writer that fits `location`."""
    if given is None and not location:
        raise ValueError(f"give checkpoint_id or storage_{'reader' if reader else 'writer'}")
    return _storage_setup(given, location, reader=reader)
