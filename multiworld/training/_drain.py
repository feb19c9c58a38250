"""Receives the signal on which a replica leaves the run in good order."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterable

from multiworld._notices import notify_drained
from multiworld._signals import on_signal
from multiworld.training._status import Draining

# Signals for a whole job arrive at slightly different times. So no replica leaves before every
# signal is this many seconds old, unless all replicas have one.
GRACE_PERIOD = 0.25

Signals = int | Iterable[int] | None


def _parse(given: Signals) -> list[signal.Signals]:
    values = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, int) and not isinstance(each, bool) for each in values):
        raise TypeError(f"drain_on must be a signal such as signal.SIGTERM, not {given!r}")
    catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}
    if not catchable.issuperset(values):
        raise ValueError(f"drain_on must be a signal that a process can handle, not {given!r}")
    return sorted(set(map(signal.Signals, values)))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Drain:
    def __init__(self, signals: Signals) -> None:
        self._signals = _parse(signals)
        if self._signals and not _is_main_thread():
            raise ValueError("drain_on needs the main thread, where alone Python handles signals")
        self._handlers: contextlib.ExitStack | None = None
        self._number = 0  # The first signal that has arrived.
        self._arrival = 0.0
        self.has_left = False

    @property
    def state(self) -> Draining:
        if not self._number:
            return Draining.NO
        is_recent = time.monotonic() - self._arrival < GRACE_PERIOD
        return Draining.RECENTLY if is_recent else Draining.YES

    def listen(self) -> None:
        if self._handlers is None and _is_main_thread():
            self._handlers = contextlib.ExitStack()
            for number in self._signals:
                self._handlers.enter_context(
                    on_signal(number, functools.partial(self._receive, number))
                )

    def stop_listening(self) -> None:
        """Restores the previous handlers, unless a second signal could then end a clean-up."""
        if self._handlers is not None and not self._number and _is_main_thread():
            self._handlers.close()
            self._handlers = None

    def leave(self) -> None:
        """Records that this process stops with work left. Its signal may be another shard's."""
        self.has_left = True
        notify_drained(self._number)

    def _receive(self, number: int) -> None:
        if not self._number:
            self._arrival, self._number = time.monotonic(), number
