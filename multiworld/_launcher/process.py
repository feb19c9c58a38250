"""One supervised process: starting it, reading its notices, and ending it."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from multiworld import _notices
from multiworld._launcher.descendants import MARK_VARIABLE, Guard
from multiworld._launcher.output import Console, Output

_PR_SET_PDEATHSIG = 1
_MAX_NOTICE_BYTES = 2**16
_prctl = ctypes.CDLL(None).prctl


@dataclasses.dataclass
class Member:
    """One call of `join_world`, as far as the notices tell."""

    world: str
    generation: str = ""  # Tells worlds of one name apart. It is empty until the admission.
    is_founder: bool = False
    is_spare: bool = False
    has_left: bool = False


class Process:
    def __init__(
        self,
        label: str,
        program: Sequence[str],
        environment: Mapping[str, str],
        console: Console,
        guard: Guard,
    ) -> None:
        self.label = label
        self.members: dict[str, Member] = {}  # By member id.
        self.drained_by: int | None = None  # The signal, or 0 if it has drained without one.
        self.status: int | None = None  # As in `subprocess`: a signal's number is negative.
        self.is_stopped = False
        self.was_ended = False  # Whether the launcher has chosen to end it.
        self._guard, self._mark = guard, guard.new_mark()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.notices, sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self.notices).setblocking(False)
            descriptor = theirs.enter_context(sender).fileno()
            pipes = []
            for _ in "stdout", "stderr":
                pipes.append(os.pipe())
                ours.callback(os.close, pipes[-1][0])
                theirs.callback(os.close, pipes[-1][1])
            own_variables = {
                _notices.VARIABLE: f"{descriptor}:{os.fstat(descriptor).st_ino}",
                MARK_VARIABLE: self._mark,
            }
            self._popen = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *program],
                stdin=subprocess.DEVNULL,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                env={**environment, **own_variables},
                pass_fds=[descriptor],
                start_new_session=True,
                # For the case that the guard is killed together with the launcher.
                preexec_fn=functools.partial(_prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )
            ours.pop_all()
        self.pid = self._popen.pid
        guard.add(self.pid)
        self.output = Output(console, label, pipes[0][0], pipes[1][0])

    def read_notices(self) -> Iterator[list[str]]:
        """Yields the fields of each notice that has arrived, once `members` reflects it."""
        while self.notices.fileno() >= 0:
            try:
                data = self.notices.recv(_MAX_NOTICE_BYTES)
            except BlockingIOError:
                return
            if not data:
                self.notices.close()
                return
            self._apply(fields := data.decode(errors="backslashreplace").split("\n"))
            yield fields

    def poll(self) -> bool:
        """Returns True once, when the process has ended. Its descendants are then killed."""
        if self.status is not None:
            return False
        change = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        self.is_stopped = change is not None and change.si_code == os.CLD_STOPPED
        if change is None or self.is_stopped:
            return False
        self._guard.kill(self.pid, self._mark)
        self.status = self._popen.wait()
        self.output.end()
        return True

    def send_signal(self, number: int) -> None:
        """Descendants do not get it, since the death of a loader's workers would spoil a drain."""
        if self.status is None:
            os.kill(self.pid, number)

    def abort(self) -> None:
        """Has `faulthandler`, which needs no GIL, print all stacks and end the process."""
        if self.status is not None or self.was_ended:
            return
        self.was_ended = True
        # A core dump could take minutes. Where cores go to a pipe, only a limit of 1 prevents it.
        with contextlib.suppress(OSError):
            hard = resource.prlimit(self.pid, resource.RLIMIT_CORE)[1]
            resource.prlimit(self.pid, resource.RLIMIT_CORE, (1 if hard else 0, hard))
        self.send_signal(signal.SIGABRT)
        self.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.was_ended |= self.status is None
        self.send_signal(signal.SIGKILL)

    def _apply(self, fields: list[str]) -> None:
        match fields:
            case ["joining", member, world]:
                self.members[member] = Member(world)
            case ["spare", member] if member in self.members:
                self.members[member].is_spare = True
            case ["admitted", member, generation, epoch, _] if member in self.members:
                self.members[member] = Member(self.members[member].world, generation, epoch == "0")
            case ["left", member] if member in self.members:
                self.members[member].has_left = True
            case ["drained", number] if number.isdecimal():
                self.drained_by = int(number)


def describe_status(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by {name_of(-status)}"


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
