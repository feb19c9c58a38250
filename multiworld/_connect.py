"""A client of the store that an address names."""

from datetime import timedelta

import torch.distributed as dist

from multiworld._extension import C
from multiworld._store import parse_store

_PATIENCE = timedelta(seconds=3)


def connect_store(store: str | dist.Store) -> dist.Store:
    """The `dist.Store` that a `store` argument stands for. It never hosts one.

    Raises:
        ConnectionError: No store answers there now.
    """
    place = parse_store(store)
    if isinstance(place, dist.Store):
        return place
    # Torch's client would keep trying, and log every attempt.
    if not C.store_answers(*place):
        raise ConnectionError(f"no store answers at {store}")
    try:
        return dist.TCPStore(*place, timeout=_PATIENCE)
    except dist.DistError as error:
        raise ConnectionError(f"no store answers at {store}") from error
