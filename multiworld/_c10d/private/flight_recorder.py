"""Saves torch's flight recorder, which has no public API for that."""

import logging
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

from torch._C import _distributed_c10d as _native

_log = logging.getLogger("multiworld")

# Torch's recorder hook for third-party backends uses names that `torchfrtrace` does not know.
_HOOK_PREFIX = "c10d:"
_ANALYSER_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


def dump(rank: int) -> None:
    """Writes the trace to the same path as torch's NCCL backend, for `torchfrtrace` to read."""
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
    # Replace the file atomically: one failure can break several worlds, which all dump at once.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        pickle.dump(record, file)
    os.replace(file.name, path)
    _log.warning("wrote torch's flight record to %s", path)


def _for_analyser(entry: dict[str, Any]) -> dict[str, Any] | None:
    """Converts an entry for `torchfrtrace`. Drops sends and receives, which lack their peer."""
    if not entry["profiling_name"].startswith(_HOOK_PREFIX):
        return entry
    if entry["is_p2p"]:
        return None
    name = entry["profiling_name"].removeprefix(_HOOK_PREFIX)
    return entry | {
        "profiling_name": f"nccl:{_ANALYSER_NAMES.get(name, name)}",
        "state": "completed" if entry["retired"] else "scheduled",
    }
