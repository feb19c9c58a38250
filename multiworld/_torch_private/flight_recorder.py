"""Torch's record of recent operations, which has no public way to be saved."""

import logging
import os
from pathlib import Path

from torch._C import _distributed_c10d as _native

_log = logging.getLogger("multiworld")


def dump(rank: int) -> None:
    """Writes the record where torch's NCCL backend does, for `torchfrtrace` to read."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = (
        os.environ.get("TORCH_FR_DUMP_TEMP_FILE")
        or os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        or cache / "torch" / "comm_lib_trace_rank_"
    )
    path = Path(f"{prefix}{rank}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_native._dump_fr_trace())  # type: ignore[attr-defined, unused-ignore]
    _log.warning("wrote torch's flight record to %s", path)
