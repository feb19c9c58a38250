"""Lets a launcher fork its workers, which saves each the seconds that importing torch takes.

A worker is still the launcher's own child, with the session, descriptors, environment and signal
handling that `subprocess.Popen` would have given it. It does not finalize its interpreter.
"""

import faulthandler
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import traceback
import types

from multiworld._launcher import process


def fork_workers():
    """Applies to a launcher in this process, and to those that are forked from it."""
    process.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _Fork})


class _Fork:
    def __init__(self, command, *, stdin, stdout, stderr, env, pass_fds, **options):
        assert stdin == subprocess.DEVNULL
        assert options.keys() == {"start_new_session", "preexec_fn"}
        is_ready, ready = os.pipe()
        if pid := os.fork():
            self.pid = pid
            os.close(ready)
            os.read(is_ready, 1)  # As with an exec, the child is set up before anyone signals it.
            os.close(is_ready)
            return
        status = 1
        try:
            gc.freeze()  # The objects of the launcher, such as its stores, must not be collected.
            os.setsid()
            options["preexec_fn"]()
            _reset_signals()
            _keep_descriptors(stdout, stderr, pass_fds)
            logging.root.handlers.clear()  # Pytest's would keep warnings from standard error.
            os.environ.clear()
            os.environ.update(env)
            sys.argv = command[command.index("--") + 1 :]
            runpy.run_path(sys.argv[0], run_name="__main__")
            status = 0
        except SystemExit as error:
            status = error.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status if isinstance(status, int) else 1)

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _reset_signals():
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(2)


def _keep_descriptors(stdout, stderr, others):
    null = os.open(os.devnull, os.O_RDWR)
    for number, descriptor in enumerate([null, stdout, stderr]):
        os.dup2(descriptor, number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    # The rest keep their numbers, or else an inherited object could write to a worker's socket.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in others:
            os.dup2(null, descriptor)
