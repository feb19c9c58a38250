"""The processes' output and the launcher's timeline, on the terminal and in `--log-dir`.

Only threads write. So a terminal or a disk that blocks delays a process that prints, as it would
without a launcher, but never the supervision.
"""

import collections
import contextlib
import datetime
import os
import queue
import re
import select
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_STDOUT, _STDERR = 1, 2
_MAX_LINE_BYTES = 2**20  # A longer line is cut into several. No pipe holds more, either.
_KEPT_LINES = 500  # Of each process's standard error, for its traceback.
_LINES_WITHOUT_TRACEBACK = 20
_POLL_MILLISECONDS = 200

# Torch's excepthook starts each line with the rank.
_RANK = r"(\[rank\d+\]: )?"
_HEADER = re.compile(_RANK + r"(Traceback \(most recent call last\):|Fatal Python error:)")
_CHAIN = re.compile(_RANK + r"(During handling of the above|The above exception was the direct)")


def as_text(line: str) -> str:
    """Escapes whatever could move a terminal's cursor, and so forge another process's line."""
    if line.isprintable():
        return line
    return "".join(
        each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in line
    )


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()


class Console:
    """Whole lines on the launcher's own output, and the timeline."""

    def __init__(self, log_dir: Path | None, name: str) -> None:
        self._log_dir = log_dir
        self._locks = {_STDOUT: threading.Lock(), _STDERR: threading.Lock()}
        if os.path.sameopenfile(_STDOUT, _STDERR):
            self._locks[_STDERR] = self._locks[_STDOUT]
        self._events: queue.SimpleQueue[tuple[str, list[str]] | None] = queue.SimpleQueue()
        self._log = LogFile(self, self.log_path(f"{name}-timeline"))
        if log_dir is not None:
            try:
                log_dir.mkdir(parents=True, exist_ok=True)
                self._log.open()
            except OSError as error:
                raise OSError(f"cannot write to --log-dir {log_dir}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._write_events, name="mw-timeline")
        self._thread.start()

    def log_path(self, label: str) -> Path | None:
        return self._log_dir and self._log_dir / (re.sub(r"[^\w.-]", "_", label) + ".log")

    def event(self, *lines: str) -> None:
        """Adds to the timeline, and returns at once."""
        self._events.put((f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S.%f}"[:-3], list(lines)))

    def write(self, descriptor: int, prefix: str, lines: Iterable[str]) -> bytes:
        """Returns what it has written. Output that nobody reads any more does not end a run."""
        data = "".join(f"[{prefix}] {as_text(line)}\n" for line in lines).encode()
        with self._locks[descriptor], contextlib.suppress(OSError):
            _write_all(descriptor, data)
        return data

    def close(self) -> None:
        self._events.put(None)
        self._thread.join()
        self._log.close()

    def _write_events(self) -> None:
        while (event := self._events.get()) is not None:
            self._log.write(self.write(_STDERR, f"multiworld {event[0]}", event[1]))


class LogFile:
    """A file that is appended to. After an error it is left alone, and the timeline says so."""

    def __init__(self, console: Console, path: Path | None) -> None:
        self._console, self._path = console, path
        self._descriptor: int | None = None

    def open(self) -> None:
        if self._path is not None and self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def write(self, data: bytes) -> None:
        try:
            self.open()
            if self._descriptor is not None:
                _write_all(self._descriptor, data)
        except OSError as error:
            self._console.event(f"cannot write to {self._path}: {error.strerror}")
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._path = self._descriptor = None


class Traceback(NamedTuple):
    time: float  # When it began, by `time.monotonic`.
    lines: list[str]


class Output:
    """Relays one process's standard output and error, which are the given ends of two pipes."""

    def __init__(self, console: Console, label: str, stdout: int, stderr: int) -> None:
        self._console, self._label = console, label
        self._log = LogFile(console, console.log_path(label))
        self._targets = {stdout: _STDOUT, stderr: _STDERR}
        self._unfinished = dict.fromkeys(self._targets, b"")
        self._errors: collections.deque[tuple[float, str]] = collections.deque(maxlen=_KEPT_LINES)
        self._ended_at: float | None = None
        self.thread = threading.Thread(target=self._run, name="mw-output")
        self.thread.start()

    def end(self) -> None:
        """Stops after what the pipes hold now, even if some process still has them open."""
        self._ended_at = time.monotonic()

    def traceback(self) -> Traceback:
        """Returns the last traceback with its causes, or else the last lines. Call `end` first."""
        self.thread.join()
        lines = [line for _, line in self._errors]
        headers = [index for index, line in enumerate(lines) if _HEADER.match(line)]
        if not headers:
            return Traceback(self._ended_at or 0, lines[-_LINES_WITHOUT_TRACEBACK:])
        first = headers.pop()
        while headers and _CHAIN.match(lines[first - 2]):
            first = headers.pop()
        return Traceback(self._errors[first][0], lines[first:])

    def _run(self) -> None:
        poller = select.poll()
        for pipe in self._targets:
            poller.register(pipe, select.POLLIN)
        is_last, open_pipes = False, len(self._targets)
        while open_pipes and not is_last:
            is_last = self._ended_at is not None
            for pipe, _ in poller.poll(0 if is_last else _POLL_MILLISECONDS):
                if data := os.read(pipe, _MAX_LINE_BYTES):
                    self._log.write(data)
                    self._relay(pipe, data)
                else:
                    poller.unregister(pipe)
                    open_pipes -= 1
        for pipe, rest in self._unfinished.items():
            if rest:
                self._relay(pipe, b"\n")
            os.close(pipe)
        self._log.close()

    def _relay(self, pipe: int, data: bytes) -> None:
        """A carriage return ends a line too, since progress bars print no other line end."""
        data = self._unfinished[pipe] + data
        whole = data.splitlines()
        is_unfinished = not data.endswith((b"\n", b"\r")) and len(whole[-1]) < _MAX_LINE_BYTES
        self._unfinished[pipe] = whole.pop() if is_unfinished else b""
        lines = [line.decode(errors="backslashreplace") for line in whole]
        if self._targets[pipe] == _STDERR:
            now = time.monotonic()
            self._errors.extend((now, line) for line in lines)
        self._console.write(self._targets[pipe], self._label, lines)
