"""Turns the launcher's signals into events of its loop."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterable

STOPPING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
PASSED_ON = *STOPPING, signal.SIGUSR1, signal.SIGUSR2


class Signals:
    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # Python writes the number to this pipe, even if one of a store's threads gets the signal.
        signal.set_wakeup_fd(self._write_end)
        for number in *PASSED_ON, signal.SIGCHLD:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)

    def wake(self) -> None:
        """Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_end, b"\0")

    def wait(self, sockets: Iterable[socket.socket], timeout: float) -> list[int]:
        """Waits for a signal or for data, and returns the signals that are to be passed on."""
        poller = select.poll()
        for descriptor in self._read_end, *(each.fileno() for each in sockets):
            if descriptor >= 0:
                poller.register(descriptor, select.POLLIN)
        poller.poll(timeout * 1000)
        try:
            return [number for number in os.read(self._read_end, 4096) if number in PASSED_ON]
        except BlockingIOError:
            return []

    def release(self) -> None:
        """Lets a signal end the launcher, whose last output may block."""
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
