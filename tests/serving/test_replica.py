"""A replica whose callers are played by the test."""

import asyncio
import threading

from multiworld.serving import _replica
from multiworld.serving._connection import Edge, Say
from multiworld.serving._runner import Runner

from harness import PATIENCE


class PlayedEdge(Edge):
    """A send returns only while the caller is `reading`, as on a channel that is out of credit."""

    def __init__(self):
        self._tasks, self.sent = set(), []
        self.inbox, self.reading = asyncio.Queue(), asyncio.Event()
        self.recv = self.inbox.get

    async def send(self, *message):
        self.sent.append(message)
        await self.reading.wait()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_news_does_not_pile_up_for_a_caller_whose_loop_is_blocked(cluster, monkeypatch):
    monkeypatch.setattr(_replica, "_STATUS_DELAY", 0)

    async def main():
        runner, blocked, busy = Runner(abs, 0), PlayedEdge(), PlayedEdge()
        replica = _replica.Replica(runner, 0, 1, window=50, tries=3)
        attending = [asyncio.create_task(replica.attend(edge)) for edge in (blocked, busy)]
        await settle()
        for number in range(50):
            busy.inbox.put_nowait((Say.CALL, number, False, 0))
            await settle()
        blocked.reading.set()
        await settle()
        told = [others for _, _, others, _, _ in blocked.sent]
        for task in attending:
            task.cancel()
        await settle()
        return told

    assert cluster.start(lambda: asyncio.run(main())).result() == [0, 50]


def test_the_function_does_not_wait_for_a_caller_that_has_gone(cluster, monkeypatch):
    monkeypatch.setattr(_replica, "_CALLER_PATIENCE", 10 * PATIENCE)

    async def main():
        running, gone = threading.Event(), threading.Event()
        runner, edge = Runner(lambda _: (running.set(), gone.wait()), 0), PlayedEdge()
        attending = asyncio.create_task(_replica.Replica(runner, 0, 1, 8, 3).attend(edge))
        working = asyncio.create_task(asyncio.to_thread(runner.work))
        edge.inbox.put_nowait((Say.CALL, 0, True, None))
        while (Say.RUNNING, 0) not in edge.sent:
            await asyncio.sleep(0.001)
        edge.inbox.put_nowait((Say.NOTED,))
        await asyncio.to_thread(running.wait)
        attending.cancel()
        await settle()
        gone.set()
        runner.stop()
        await working

    cluster.start(lambda: asyncio.run(main())).result()
