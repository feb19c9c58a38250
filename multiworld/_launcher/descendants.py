"""Ends all that a supervised process has started, even if the launcher itself is killed.

A descendant is found by its session or, if it has made its own, by a mark in the environment that
it has inherited. As a script, this file is the guard: it waits for the launcher's end, and then
kills what is left. It imports nothing of the package, since that would load torch.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Collection

MARK_VARIABLE = "_MULTIWORLD_MARK"


class Guard:
    """The launcher's handle on its guard process."""

    def __init__(self) -> None:
        self._prefix, self._marks = secrets.token_hex(8), 0
        self._since = _session_and_start("self")[1]
        self._sessions: set[int] = set()
        self._start()

    def new_mark(self) -> str:
        """Returns a value for `MARK_VARIABLE`. No mark is the start of another."""
        self._marks += 1
        return f"{self._prefix}-{self._marks}."

    def add(self, session: int) -> None:
        self._sessions.add(session)
        self._send_sessions()

    def kill(self, session: int, mark: str) -> None:
        """Call it before the session's leader is reaped, so that its number is not reused yet."""
        _kill_all({session}, mark, self._since)
        self._sessions.discard(session)
        self._send_sessions()

    def keep_alive(self) -> None:
        if self._process.poll() is not None:
            os.close(self._pipe)
            self._start()

    def close(self) -> None:
        os.close(self._pipe)
        self._process.send_signal(signal.SIGCONT)
        self._process.wait()

    def _start(self) -> None:
        read_end, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)  # A guard that is stopped must not block the launcher.
        command = [sys.executable, "-I", "-S", __file__, self._prefix, str(self._since)]
        # In its own session, it survives a signal to the launcher's process group.
        self._process = subprocess.Popen(command, stdin=read_end, start_new_session=True)
        os.close(read_end)
        self._send_sessions()

    def _send_sessions(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{' '.join(map(str, self._sessions))}\n".encode())


def _session_and_start(pid: str) -> tuple[int, int]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[3]), int(fields[19])


def _is_descendant(pid: str, sessions: Collection[int], mark: str, since: int) -> bool:
    try:
        session, start = _session_and_start(pid)
        if start < since or session in sessions:
            return start >= since
        with open(f"/proc/{pid}/environ", "rb") as file:
            return f"{MARK_VARIABLE}={mark}".encode() in file.read()
    except (OSError, IndexError):  # It has ended, or is another user's.
        return False


def _kill_all(sessions: Collection[int], mark: str, since: int) -> None:
    """Repeats until it finds no more, since a process may fork just before it is killed."""
    killed: set[str] = set()
    while found := [
        pid
        for pid in os.listdir("/proc")
        if pid.isdecimal() and pid not in killed and _is_descendant(pid, sessions, mark, since)
    ]:
        killed.update(found)
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)


def _guard(prefix: str, since: int) -> None:
    # A scheduler may signal every process of a job, and kill the launcher later.
    for name in "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2":
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    sessions: set[int] = set()
    for line in sys.stdin:
        sessions = set(map(int, line.split()))
    _kill_all(sessions, prefix, since)


if __name__ == "__main__":
    _guard(sys.argv[1], int(sys.argv[2]))
