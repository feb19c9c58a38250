"""Lets a launcher fork its workers, which saves each the seconds that importing torch takes.

A worker is still the launcher's own child, with the session, descriptors, environment and signal
handling that `subprocess.Popen` would have given it. It does not finalize its interpreter.
"""

import faulthandler
import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
import types

from multiworld._launcher import process


def fork_workers():
    """Applies to the launchers that are forked from this process."""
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
            gc.freeze()  # Collecting an object of the launcher could close a reused descriptor.
            os.setsid()
            options["preexec_fn"]()
            _reset_signals()
            _keep_descriptors([os.open(os.devnull, os.O_RDONLY), stdout, stderr], pass_fds)
            os.environ.clear()
            os.environ.update(env)
            sys.argv = command[command.index("--") + 1 :]
            runpy.run_path(sys.argv[0], run_name="__main__")
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _reset_signals():
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(2)


def _keep_descriptors(standard, others):
    for number, descriptor in enumerate(standard):
        os.dup2(descriptor, number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    first = 3
    for kept in [*sorted(others), os.sysconf("SC_OPEN_MAX")]:
        os.closerange(first, kept)
        first = kept + 1
