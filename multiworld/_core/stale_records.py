"""Deletes the store keys of sub-worlds whose first rank died while they formed.

Normally only the first rank erases such a key. No later world would overwrite it, since its name
has the epoch.
"""

import atexit
import contextlib
import re
import threading

import torch.distributed as dist

from multiworld._core.state import WorldState
from multiworld._core.store import connect_store
from multiworld._extension import C

_THREAD_NAME = "mw-store"
_EXIT_PATIENCE = 1.0  # Seconds.


def delete_in_background(parent: WorldState) -> None:
    """Deletes the keys on a thread, since a regroup must not depend on the store."""
    kinds = (re.escape(purpose) or "[0-9,]+" for purpose in list(parent.subworld_purposes))
    prefix = re.escape(f"{C.RECORD_PREFIX}{parent.core.name}/")
    pattern = re.compile(f"{prefix}(?:{'|'.join(kinds)})(?:@([0-9]+))?".encode())
    arguments = parent.group.store, pattern, parent.core.epoch.number
    atexit.unregister(_wait_at_exit)
    atexit.register(_wait_at_exit)
    threading.Thread(target=_delete, args=arguments, name=_THREAD_NAME, daemon=True).start()


def _delete(address: str | dist.Store, pattern: re.Pattern[bytes], epoch: int) -> None:
    """Deleting a key by mistake is harmless, since a live first rank writes it again."""
    # The store may be gone, or unable to list its keys. The next loss of a member tries again.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        store = connect_store(address)
        for key, value in C.read_records(store):
            found, record = pattern.fullmatch(key), C.describe_record(value)
            if found and record and record["state"] != "formed" and int(found[1] or 0) != epoch:
                name = key.decode().removeprefix(C.RECORD_PREFIX)
                # The record goes last, since a later sweep finds the report only through it.
                store.delete_key(C.DIAL_REPORT_PREFIX + name)
                store.delete_key(C.RECORD_PREFIX + name)


def _wait_at_exit() -> None:
    """A daemon thread that returns from a torch call while Python exits aborts the process."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(_EXIT_PATIENCE)
