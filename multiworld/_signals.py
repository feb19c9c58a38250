"""Handles a signal in this process. Forked children get the previous handler of SIGTERM back."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Each handler of SIGTERM that `on_signal` has installed, with the one it replaced, oldest first.
_replaced: list[tuple[Callable[..., None], Any]] = []
_forking = threading.local()


@contextlib.contextmanager
def on_signal(number: int, action: Callable[[], None]) -> Iterator[None]:
    """Does nothing off the main thread, where Python cannot install a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handler(*_: object) -> None:
        action()

    previous = signal.getsignal(number) or signal.SIG_DFL
    if number == signal.SIGTERM:  # It is how programs end their children.
        _replaced.append((handler, previous))
    try:
        signal.signal(number, handler)
        yield
    finally:
        signal.signal(number, previous)
        _replaced[:] = [each for each in _replaced if each[0] is not handler]


def _block() -> None:
    """Blocks SIGTERM during a fork: the child would lose it until its handler is restored."""
    _forking.must_unblock = bool(_replaced) and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _unblock() -> None:
    if getattr(_forking, "must_unblock", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_in_child() -> None:
    for handler, previous in reversed(_replaced):
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, previous)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_in_child)
