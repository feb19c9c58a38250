"""Torch's record of recent operations, which has no public way to be saved."""

import logging
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

from torch._C import _distributed_c10d as _native

_log = logging.getLogger("multiworld")

# Torch's hook for other backends names operations in a way that its analyser does not know.
_HOOK_PREFIX = "c10d:"
_ANALYSER_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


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
    record = pickle.loads(_native._dump_fr_trace())  # type: ignore[attr-defined, unused-ignore]
    record["entries"] = list(filter(None, map(_for_analyser, record.get("entries", ()))))
    # One death can break several worlds, whose callbacks then write at the same time.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        pickle.dump(record, file)
    os.replace(file.name, path)
    _log.warning("wrote torch's flight record to %s", path)


def _for_analyser(entry: dict[str, Any]) -> dict[str, Any] | None:
    """None for a transfer: the analyser needs its peer, which the hook does not record."""
    if not entry["profiling_name"].startswith(_HOOK_PREFIX):
        return entry
    if entry["is_p2p"]:
        return None
    name = entry["profiling_name"].removeprefix(_HOOK_PREFIX)
    return entry | {
        "profiling_name": f"nccl:{_ANALYSER_NAMES.get(name, name)}",
        "state": "completed" if entry["retired"] else "scheduled",
    }
