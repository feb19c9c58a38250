"""Handles SIGTERM in this process, and not in those that it forks."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# What each handler that is installed here has replaced, oldest first.
_replaced: list[tuple[Callable[..., None], Any]] = []
_forking = threading.local()


@contextlib.contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Does nothing off the main thread, where Python cannot install a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handler(*_: object) -> None:
        action()

    before = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    _replaced.append((handler, before))
    try:
        signal.signal(signal.SIGTERM, handler)
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        _replaced.pop()


def _block() -> None:
    """A signal that reached the child before its handler was restored would be lost."""
    _forking.must_unblock = bool(_replaced) and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _unblock() -> None:
    if getattr(_forking, "must_unblock", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_in_child() -> None:
    for handler, before in reversed(_replaced):
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, before)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_in_child)
