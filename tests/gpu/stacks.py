"""Shows where the threads of a rank are, when it hangs."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path


def enable():
    """Installs a stack dump on SIGUSR1, which needs no GIL. Forked processes inherit it."""
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)


def dump():
    """Writes the threads of every live child to stderr, and the stacks of its Python threads."""
    if multiprocessing.active_children():
        time.sleep(0.5)  # Let a rank that has just reported its failure exit.
    for child in sorted(multiprocessing.active_children(), key=lambda child: child.pid):
        with contextlib.suppress(OSError):  # It may end meanwhile.
            threads = [_describe(task) for task in Path(f"/proc/{child.pid}/task").iterdir()]
            print(f"\nThreads of process {child.pid}:", *threads, sep="\n  ", file=sys.__stderr__)
            sys.__stderr__.flush()
            os.kill(child.pid, signal.SIGUSR1)
            time.sleep(0.2)  # Keeps the stacks of different processes from interleaving.


def _describe(task):
    name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(")")
    wchan = task / "wchan"
    return f"{name}: state {rest.split()[0]}, in {wchan.read_text() if wchan.exists() else '?'}"
