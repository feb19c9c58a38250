"""Polls a Work for a moment before its task sleeps, as long as polling pays.

A sleeping task is woken through the progress thread and the loop's selector, which takes longer
than a prompt peer needs to answer.
"""

import asyncio
import os
from time import monotonic

import torch.distributed as dist

POLL_TIME = 200e-6  # As long as a blocking call stays awake.
_SLOW_YIELD = 20e-6  # A yield that takes longer has given the core to another thread.


class PollingBudget:
    """Limits the time that polling wastes to a small share of all time.

    A wasted poll is a debt. Time repays it, and so does each poll that spares a wake-up. Threads
    may race on the debt, since a lost update only shifts a pause.
    """

    SHARE = 0.02
    WAKE_UP = 50e-6
    MAX_DEBT = 2e-3  # Polling pauses only above this, so a few slow replies do not stop it.
    MAX_WASTE = 10e-3  # A loop that was blocked for long must not pause polling for minutes.

    def __init__(self) -> None:
        self._repaid_at = 0.0

    def allows(self, now: float) -> bool:
        return (self._repaid_at - now) * self.SHARE <= self.MAX_DEBT

    def on_success(self) -> None:
        self._repaid_at -= self.WAKE_UP / self.SHARE

    def on_waste(self, start: float, end: float) -> None:
        wasted = min(max(end - start, POLL_TIME), self.MAX_WASTE)
        # All the tasks that poll at one time report that same time, so the total has a limit too.
        latest = end + (self.MAX_DEBT + self.MAX_WASTE) / self.SHARE
        self._repaid_at = min(max(self._repaid_at, end) + wasted / self.SHARE, latest)


_budget = PollingBudget()


async def poll(work: dist.Work) -> bool:
    """Returns whether `work` is done. The loop's other tasks get a turn before each check.

    It gives up after POLL_TIME, or as soon as another thread, perhaps the peer, needs the core.
    """
    if not _budget.allows(start := monotonic()):
        return False
    while True:
        await asyncio.sleep(0)
        is_done, checked = work.is_completed(), monotonic()
        if checked - start > POLL_TIME:
            break
        if is_done:
            _budget.on_success()
            return True
        os.sched_yield()
        if monotonic() - checked > _SLOW_YIELD:
            break
    _budget.on_waste(start, monotonic())
    return is_done
