"""Runs test functions in real processes, forked from one that has already imported torch.

The timeouts here catch hangs, and do not measure speed. They allow for a busy machine, where a
test can take ten times as long as it does alone.
"""

import contextlib
import ctypes
import itertools
import mmap
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist

import multiworld as mw

HANG_TIMEOUT = 60.0  # For a forked process.
START_TIMEOUT = 240.0  # For a new interpreter, which must first import torch.
PROGRAM_TIMEOUT = 780.0  # For a program that compiles, or starts several interpreters in turn.
SLOW_TEST_TIMEOUT = PROGRAM_TIMEOUT + 2 * HANG_TIMEOUT  # Leaves time to report such a program.
# The launcher replaces a replica whose join times out, which would hide a join that hangs.
NO_JOIN_TIMEOUT = {"MULTIWORLD_JOIN_TIMEOUT": 2 * PROGRAM_TIMEOUT}
ROOT = Path(__file__).resolve().parent.parent

_PORT_BLOCK = 1000


def _claim_ports():
    """Reserves a block of ports against other test runs, while the returned socket is open.

    The ports are below the ephemeral range, so no outgoing connection takes one before it is used.
    """
    claim = socket.socket(socket.AF_UNIX)
    for first in range(10000, 32000, _PORT_BLOCK):
        with contextlib.suppress(OSError):
            claim.bind(f"\0multiworld-tests-{first}")
            return claim, itertools.cycle(range(first, first + _PORT_BLOCK))
    raise AssertionError("too many test runs at once")


_CLAIM, _PORTS = _claim_ports()


def free_port():
    for port in itertools.islice(_PORTS, _PORT_BLOCK):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("no free port")


def free_address():
    return f"127.0.0.1:{free_port()}"


def forget_interfaces():
    """Lets worlds choose their own address, which conftest.py otherwise pins to loopback."""
    for library in ("MULTIWORLD", "GLOO", "NCCL"):
        os.environ.pop(f"{library}_SOCKET_IFNAME", None)


def client_of(address):
    host, port = address.split(":")
    return dist.TCPStore(host, int(port))


def until(condition, hang_timeout=HANG_TIMEOUT):
    """Waits for `condition()` to be true, and returns its value."""
    deadline = time.monotonic() + hang_timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def blame(error):
    return error.cause, error.ranks


def broken_by(action, *args, **kwargs):
    """The BrokenWorldError that `action` must raise."""
    with pytest.raises(mw.BrokenWorldError) as caught:
        action(*args, **kwargs)
    return caught.value


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def end_with_parent():
    """Has the kernel kill this process when its parent dies, so a killed test leaves none."""
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def without_lookup_warnings(stderr):
    """Drops torch's warning about the name of a store's client, since tests ask no name server."""
    return re.sub(r"(?m)^.*The hostname of the client socket cannot be retrieved.*\n", "", stderr)


def run_program(*command, env=None, hang_timeout=PROGRAM_TIMEOUT):
    """Runs a command with the variables of `env` added. If it hangs, the test shows its output."""
    arguments = [str(each) for each in command]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=environment, **pipes) as program:
        try:
            stdout, stderr = program.communicate(timeout=hang_timeout)
        except subprocess.TimeoutExpired as hang:
            program.send_signal(signal.SIGINT)  # Lets it end the processes that it has started.
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.communicate(timeout=HANG_TIMEOUT)
            streams = (each.decode(errors="replace") for each in (hang.stdout, hang.stderr) if each)
            output = "\n".join(without_lookup_warnings(each)[-8000:] for each in streams)
            raise AssertionError(f"the program hangs. Its last output:\n{output}") from None
        finally:
            program.kill()
    stderr = without_lookup_warnings(stderr)
    return subprocess.CompletedProcess(arguments, program.returncode, stdout, stderr)


def run_script(source, *args, env=None):
    """Runs Python source in a fresh interpreter."""
    return run_program(sys.executable, "-c", source, *args, env=env, hang_timeout=START_TIMEOUT)


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            names.append((task / "comm").read_text().strip())
    return names


def resources():
    """Counts this process's descriptors, threads and rings, once temporary threads have ended."""
    until(lambda: "mw-store" not in thread_names() and thread_names().count("mw-callbacks") <= 2)
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(thread_names()),
        "rings": Path("/proc/self/maps").read_text().count("memfd:multiworld"),
    }


def memory(field="VmRSS"):
    """A memory figure from /proc/self/status, in bytes."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


class Flags:
    """Booleans that forked processes share. They hold no lock, so a waiter may be killed."""

    def __init__(self, count=1):
        self._bytes = mmap.mmap(-1, count)

    def set(self, index=0):
        self._bytes[index] = 1

    def is_set(self, index=0):
        return bool(self._bytes[index])

    def wait(self, *indices):
        """Waits for the given flags, or for all if none is given."""
        until(lambda: all(self._bytes[i] for i in indices or range(len(self._bytes))))

    def barrier(self, index):
        """A barrier: sets one flag and waits for all."""
        self.set(index)
        self.wait()


class Member:
    """A function that runs in a process of its own."""

    def __init__(self, function, args):
        self._results, sender = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._main, args=(sender, function, args))
        self.process.start()
        sender.close()

    @staticmethod
    def _main(sender, function, args):
        try:
            sender.send((True, function(*args)))
        except BaseException:
            sender.send((False, traceback.format_exc()))
            sys.exit(1)

    def result(self, hang_timeout=HANG_TIMEOUT):
        assert self._results.poll(hang_timeout), "the process hangs"
        try:
            succeeded, value = self._results.recv()
        except EOFError:
            pytest.fail(f"the process ended with status {self.status()}", pytrace=False)
        if not succeeded:
            pytest.fail(f"in process {self.process.pid}:\n{value}", pytrace=False)
        assert self.status() == 0
        return value

    def status(self, hang_timeout=HANG_TIMEOUT):
        until(lambda: self.process.exitcode is not None, hang_timeout)
        return self.process.exitcode

    def signal(self, number):
        if self.process.exitcode is None:
            os.kill(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.status()

    def wait_until_frozen(self):
        stat = Path(f"/proc/{self.process.pid}/stat")
        until(lambda: stat.read_text().rsplit(")", 1)[1].split()[0] == "T")


def results(members, hang_timeout=HANG_TIMEOUT):
    """Returns every member's result. Reports all failures, since any may be the root cause."""
    values, failures = [], []
    for member in members:
        try:
            values.append(member.result(2 if failures else hang_timeout))
        except (pytest.fail.Exception, AssertionError) as failure:
            failures.append(str(failure))
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return values


def results_unless_killed(members, hang_timeout=HANG_TIMEOUT):
    """Returns the results of the members that SIGKILL did not end. Each must fit in a pipe."""
    return results([each for each in members if each.status(hang_timeout) != -signal.SIGKILL])


class Cluster:
    """Starts processes, and ends those that a test leaves behind."""

    def __init__(self):
        self._members = []

    def start(self, function, *args):
        self._members.append(Member(function, args))
        return self._members[-1]

    def start_store(self, address=None):
        """Serves a TCPStore from a process of its own, which is then `self.store`."""
        address, listening = address or free_address(), Flags()

        def serve():
            host, port = address.split(":")
            listener = socket.create_server((host, int(port))).detach()
            options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener}
            store = dist.TCPStore(host, int(port), **options)
            listening.set()
            time.sleep(10 * HANG_TIMEOUT)
            return store.num_keys()

        self.store = self.start(serve)
        listening.wait()
        return address

    def start_ranks(self, function, size):
        """Runs `function(rank)` in `size` processes."""
        return [self.start(function, rank) for rank in range(size)]

    def start_world(self, function, size, **options):
        """Runs `function(world)` in each member of a new world."""
        address = free_address()
        return self.start_ranks(
            lambda rank: function(mw.create_world("test", rank, size, address, **options)), size
        )

    def run_ranks(self, function, size, hang_timeout=HANG_TIMEOUT):
        return results(self.start_ranks(function, size), hang_timeout)

    def run_world(self, function, size, hang_timeout=HANG_TIMEOUT, **options):
        return results(self.start_world(function, size, **options), hang_timeout)

    def close(self):
        for member in self._members:
            member.kill()
