"""The polling with which a wait on an event loop begins. Its clock is the tests' own."""

import asyncio
import random

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._aio import notifier, polling
from multiworld._aio.polling import POLL_TIME, PollingBudget

from harness import Flags, blame, die


class Clock:
    def __init__(self):
        self.now = 1000.0

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Unless a test advances it, polling never ends. Forked ranks inherit that."""
    clock = Clock()
    monkeypatch.setattr(polling, "monotonic", lambda: clock.now)
    monkeypatch.setattr(polling, "_budget", PollingBudget())
    return clock


class PendingWork:
    def __init__(self, on_check):
        self.on_check = on_check

    def is_completed(self):
        self.on_check()
        return False


def test_other_tasks_run_before_every_check_until_polling_gives_up(clock, run):
    events = []

    async def other():
        while True:
            events.append("other")
            clock.advance(POLL_TIME / 4.5)
            await asyncio.sleep(0)

    async def main():
        task = asyncio.create_task(other())
        assert not await polling.poll(PendingWork(lambda: events.append("check")))
        task.cancel()

    run(main())
    assert events == ["other", "check"] * 5


def test_polling_gives_up_when_another_thread_takes_the_core_and_then_pauses(clock, monkeypatch):
    checks = []
    monkeypatch.setattr(polling.os, "sched_yield", lambda: clock.advance(POLL_TIME / 4))

    async def count_checks(waits):
        checks.clear()
        for _ in range(waits):
            assert not await polling.poll(PendingWork(lambda: checks.append(clock.now)))
        return len(checks)

    assert asyncio.run(count_checks(1)) == 1
    assert asyncio.run(count_checks(1000)) < 20
    assert asyncio.run(count_checks(1000)) == 0
    clock.advance(1)
    assert asyncio.run(count_checks(1)) == 1


@pytest.mark.parametrize("longest", [POLL_TIME, PollingBudget.MAX_WASTE])
def test_wasted_polls_take_a_small_share_of_the_time_whatever_came_before(longest):
    rng, budget, now, wasted = random.Random(0), PollingBudget(), 0.0, 0.0
    for _ in range(100_000):
        budget.on_success()
    while now < 20:
        if budget.allows(now):
            length = rng.uniform(POLL_TIME, longest)
            budget.on_waste(now, now + length)
            now, wasted = now + length, wasted + length
        now += rng.uniform(0, 1e-3)
    assert wasted / now == pytest.approx(PollingBudget.SHARE, rel=0.05)


def test_polling_goes_on_while_most_polls_succeed():
    budget = PollingBudget()
    for number in range(1000):
        assert budget.allows(0)
        if number % 10:
            budget.on_success()
        else:
            budget.on_waste(0, 0)


@pytest.mark.parametrize("tasks", [1, 1000])
def test_a_loop_that_was_blocked_for_long_polls_again_within_a_second(clock, tasks):
    async def block():
        clock.advance(3600)

    async def main():
        polls = [polling.poll(PendingWork(lambda: None)) for _ in range(tasks)]
        assert not any(await asyncio.gather(*polls, block()))

    asyncio.run(main())
    assert not polling._budget.allows(clock.now)
    assert polling._budget.allows(clock.now + 1)


def test_a_polled_wait_gets_its_message_is_cancelled_and_fails_as_a_sleeping_one(
    cluster, clock, run
):
    cancelled, received = Flags(), Flags()

    def receive(world, tensor):
        return mw.wait(dist.irecv(tensor, group=world.group, group_src=1))

    async def main(world):
        channel = mw.Channel(world, 1 - world.rank)
        if world.rank == 1:
            cancelled.wait()
            dist.send(torch.ones(1), group=world.group, group_dst=0)
            await channel.send("payload")
            received.wait()
            die()
        abandoned, tensor = torch.zeros(1), torch.zeros(1)
        for call in (receive(world, abandoned), channel.recv()):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(call, 0.01)
        asyncio.get_running_loop().call_soon(cancelled.set)
        await receive(world, tensor)
        assert (abandoned.item(), tensor.item(), await channel.recv()) == (0, 1, "payload")

        asyncio.get_running_loop().call_soon(received.set)
        with pytest.raises(mw.BrokenWorldError) as caught:
            await receive(world, tensor)
        assert not notifier._notifiers  # No wait has slept.
        return blame(caught.value)

    assert cluster.start_world(lambda world: run(main(world)), 2)[0].result() == ("exited", (1,))
