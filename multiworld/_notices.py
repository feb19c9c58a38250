"""The socket on which a process of `multiworld run` sends notices to its launcher.

A notice is one message, whose fields are lines of text. `csrc/control/launcher_notices.h` sends
those about membership, and `_launcher/process.py` reads them all.
"""

import contextlib
import os

# "descriptor:inode". The inode shows a child process that it has not inherited the descriptor.
VARIABLE = "_MULTIWORLD_NOTICES"


def notify_drained(signal_number: int = 0) -> None:
    """Says that this process stops with work left, so its exit does not mean a finished run.

    Without a launcher it does nothing. `signal_number` is that of the signal that stopped it.
    """
    _send(b"drained\n%d" % signal_number)


def notify_evicted(member: int) -> None:
    """Has the launcher replace this replica at once, without counting an error of the script."""
    _send(b"evicted\n%d" % member)


def notify_hung() -> None:
    """Has the launcher replace this replica, whose main thread may never return."""
    _send(b"hung")


def _send(notice: bytes) -> None:
    with contextlib.suppress(OSError, ValueError):
        descriptor, inode = map(int, os.environ.get(VARIABLE, "").split(":"))
        if os.fstat(descriptor).st_ino == inode:
            os.write(descriptor, notice)
