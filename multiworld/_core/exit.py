"""Tells an orderly end of the process, which leaves its worlds, from any other, which breaks them.

The extension sees the exit status for itself. This covers what happens before and instead of that.
"""

import atexit
import multiprocessing.util
import os
import sys
from types import FrameType

from multiworld._extension import C

_watched_pid: int | None = None


class _LastWord:
    """Acts after all the `atexit` handlers, which may still use worlds.

    They run latest first, but their arguments are freed only once all have run.
    """

    def __del__(self) -> None:
        C.stop_nccl()  # CUDA is unloaded before the worlds are left, so its work must end earlier.
        C.stop_callbacks()


def watch_for_exit() -> None:
    global _watched_pid
    if _watched_pid == os.getpid():
        return
    _watched_pid = os.getpid()
    atexit.register(id, _LastWord())
    # A multiprocessing child ends in os._exit, and runs only these finalizers first.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _after_target, exitpriority=-100)


def _after_target() -> None:
    if _target_succeeded():
        C.leave_all()


def _target_succeeded() -> bool:
    # Before Python 3.12.4, finalizers run while the target's exception is on its way out.
    error = sys.exc_info()[1]
    if error is not None:
        return isinstance(error, SystemExit) and error.code in (None, 0)
    # Since then they run later, and only the launcher's frame knows the status.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("multiprocessing."):
            if frame.f_code.co_name == "_bootstrap":
                return True
            if frame.f_code.co_name in ("_launch", "main") and "code" in frame.f_locals:
                return bool(frame.f_locals["code"] == 0)
        frame = frame.f_back
    return False  # A spawned child, which goes on to exit with a status that the extension sees.
