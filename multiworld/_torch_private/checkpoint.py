"""The parts of torch.distributed.checkpoint that have no public name."""

import os
from typing import Any

from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint._storage_utils import _storage_setup
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

Location = str | os.PathLike[str] | None


def storage_for(given: Any, location: Location, *, reader: bool) -> Any:
    """`given`, pointed at `location`, or else the reader or writer that fits `location`."""
    if given is None and not location:
        raise ValueError(f"give checkpoint_id or storage_{'reader' if reader else 'writer'}")
    return _storage_setup(given, location, reader=reader)


def load_alone(
    state: dict[str, Any], reader: dcp.StorageReader, planner: dcp.LoadPlanner | None
) -> None:
    """As `dcp.load(no_dist=True)`, without its warning that nothing is distributed."""
    _load_state_dict(state, reader, no_dist=True, planner=planner)
