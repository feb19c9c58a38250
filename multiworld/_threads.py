"""Runs one blocking call on a thread of its own."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def run_in_thread(function: Callable[[], _T], name: str) -> Future[_T]:
    """Starts `function` at once.

    An executor would not do: it may queue the call, it makes the process wait for the call at exit,
    and it refuses calls once the main thread has ended.
    """
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name=name, daemon=True).start()
    return outcome
