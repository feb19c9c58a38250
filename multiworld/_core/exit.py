"""Leaves all worlds when the process ends normally. Any other end breaks them.

The extension handles `exit()` itself, where it sees the status. This module covers the steps that
must come before that, and multiprocessing children, which end without it.
"""

import atexit
import multiprocessing.util
import os
import sys
import traceback

from multiworld._extension import C

_installed_pid: int | None = None


class _ExitHook:
    """Runs after all `atexit` handlers, which may still use worlds.

    A handler of ours would run before those that were registered earlier. But `atexit` frees the
    handlers' arguments only once all have run, so this object is passed as one.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        # From Python 3.13, a forked multiprocessing child frees its parent's hook when it starts.
        if self._pid != os.getpid():
            return
        C.stop_nccl()  # CUDA is unloaded before the worlds are left, so NCCL must stop now.
        C.stop_callbacks()


def install_exit_hooks() -> None:
    global _installed_pid
    if _installed_pid == os.getpid():
        return
    _installed_pid = os.getpid()
    atexit.register(id, _ExitHook())
    # A multiprocessing child ends in os._exit, and runs only these finalizers first.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave_if_target_succeeded, exitpriority=-100)


def _leave_if_target_succeeded() -> None:
    if _target_succeeded():
        C.leave_all()


def _target_succeeded() -> bool:
    # Before Python 3.12.4, finalizers run while the target's exception is still propagating.
    error = sys.exc_info()[1]
    if error is not None:
        return isinstance(error, SystemExit) and error.code in (None, 0)
    # In later versions they run afterwards, and only the launcher's frame holds the status.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("multiprocessing."):
            if frame.f_code.co_name == "_bootstrap":
                return True
            if frame.f_code.co_name in ("_launch", "main") and "code" in frame.f_locals:
                return bool(frame.f_locals["code"] == 0)
    return False  # A spawned child goes on to call exit(), so the extension sees its status.
