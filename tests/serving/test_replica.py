"""A replica with fake connections to its callers."""

import asyncio
import threading
import types

from multiworld.serving import _callers, _replica, _runner
from multiworld.serving._connection import Connection, MessageType
from multiworld.serving._function import StageFunction
from multiworld.serving._runner import Runner

from harness import HANG_TIMEOUT, until


class FakeConnection(Connection):
    """A send returns only while the caller is `reading`, as on a channel that is out of credit."""

    def __init__(self):
        self._tasks, self.sent = set(), []
        self.incoming, self.reading = asyncio.Queue(), asyncio.Event()

    async def listen(self, on_payload):
        while on_payload(await self.incoming.get()):
            pass

    def post(self, *message):
        self.sent.append(message)

    async def send(self, *message):
        self.sent.append(message)
        await self.reading.wait()


async def run_ready_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


def test_status_messages_do_not_pile_up_for_a_caller_whose_loop_is_blocked(cluster, monkeypatch):
    monkeypatch.setattr(_replica, "_STATUS_DELAY", 0)

    async def main():
        runner = Runner(StageFunction(abs, 0).run, 0)
        blocked, busy = FakeConnection(), FakeConnection()
        replica = _replica.Replica(runner, 0, 1, window=50, tries=3)
        handling = [
            asyncio.create_task(replica.handle(connection)) for connection in (blocked, busy)
        ]
        await run_ready_tasks()
        for number in range(50):
            busy.incoming.put_nowait((MessageType.CALL, number, False, None, None, 0))
            await run_ready_tasks()
        blocked.reading.set()
        await run_ready_tasks()
        other_loads = [load for _, _, load, *_ in blocked.sent]
        for task in handling:
            task.cancel()
        await run_ready_tasks()
        return other_loads

    assert cluster.start(lambda: asyncio.run(main())).result() == [0, 50]


def test_the_function_does_not_wait_for_a_caller_that_has_gone(cluster, monkeypatch):
    monkeypatch.setattr(_callers, "CALLER_TIMEOUT", 10 * HANG_TIMEOUT)

    async def main():
        running, gone = threading.Event(), threading.Event()
        function = StageFunction(lambda _: (running.set(), gone.wait()), 0)
        runner, connection = Runner(function.run, 0), FakeConnection()
        handling = asyncio.create_task(_replica.Replica(runner, 0, 1, 8, 3).handle(connection))
        working = asyncio.create_task(asyncio.to_thread(runner.run_jobs))
        connection.incoming.put_nowait((MessageType.CALL, 0, True, None, None, None))
        while (MessageType.RUNNING, 0) not in connection.sent:
            await asyncio.sleep(0.001)
        connection.incoming.put_nowait((MessageType.ACK,))
        await asyncio.to_thread(running.wait)
        handling.cancel()
        await run_ready_tasks()
        gone.set()
        runner.stop()
        await working

    cluster.start(lambda: asyncio.run(main())).result()


def test_a_full_replica_takes_calls_and_the_streams_that_have_begun_elsewhere(cluster):
    async def main():
        runner, connection = Runner(StageFunction(abs, 0).run, 0), FakeConnection()
        replica = _replica.Replica(runner, 0, 1, 8, 3, max_sessions=1)
        handling = asyncio.create_task(replica.handle(connection))
        for number, start in enumerate([(0, b"", 8), (0, b"", 8), (5, b"digest", 13), None]):
            connection.incoming.put_nowait((MessageType.CALL, number, False, None, start, 0))
        await run_ready_tasks()
        handling.cancel()
        await run_ready_tasks()
        return [number for kind, number, *_ in connection.sent if kind == MessageType.DECLINED]

    assert cluster.start(lambda: asyncio.run(main())).result() == [1]


def test_a_stream_whose_call_took_long_is_returned_only_after_a_much_longer_stall(cluster):
    clock, hangs, recover = [0], threading.Event(), threading.Event()

    def function(payload):
        if payload == "hang":
            hangs.set()
            recover.wait(HANG_TIMEOUT)
        clock[0] += 10
        return iter([1])

    async def main():
        _runner.time = types.SimpleNamespace(monotonic=lambda: clock[0])
        runner, connection = Runner(StageFunction(function, 0).run, 0), FakeConnection()
        handling = asyncio.create_task(_replica.Replica(runner, 0, 1, 8, 3).handle(connection))
        for number, payload in enumerate(["slow", "hang"]):
            start = 0, b"", 8
            connection.incoming.put_nowait((MessageType.CALL, number, False, None, start, payload))
        await run_ready_tasks()
        working = asyncio.create_task(asyncio.to_thread(runner.run_jobs))
        await asyncio.to_thread(until, lambda: hangs.is_set() and runner._queue._jobs)
        returned = []
        for _ in range(2):
            clock[0] += 15
            connection.incoming.put_nowait((MessageType.RECALL,))
            await run_ready_tasks()
            returned.append((MessageType.RETURNED, 0) in connection.sent)
        handling.cancel()
        await run_ready_tasks()
        runner.stop()
        recover.set()
        await working
        return returned

    assert cluster.start(lambda: asyncio.run(main())).result() == [False, True]
