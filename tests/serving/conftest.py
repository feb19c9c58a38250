import asyncio
import contextlib
import itertools
import os

import pytest
import torch

from multiworld._cli import store as store_command
from multiworld.serving import Client, serve
from multiworld.serving._jobs import JobQueue

from harness import HANG_TIMEOUT, Flags, free_address, until


def stamp(payload):
    """A stage that adds one to a tensor and appends its process id to a list."""
    tensor, path = payload
    return tensor + 1, [*path, os.getpid()]


class Pipeline:
    stamp = staticmethod(stamp)

    def __init__(self, cluster):
        self.cluster = cluster
        self.store = free_address()
        self.stages = 1
        self.options = {}

    def start_store(self, after=None):
        """Runs `multiworld store`, at once or when the flag `after` is set."""

        def main():
            if after:
                after.wait()
            store_command.serve(self.store)

        return self.cluster.start(main)

    def add(self, stage=0, fn=stamp, *, held=False, **options):
        """Starts a worker. A `held` worker does not serve until its `release()` is called."""
        options = {"stage": stage, "stages": self.stages} | self.options | options
        released = Flags()

        def main():
            released.wait()
            serve("p", fn, self.store, **options)

        worker = self.cluster.start(main)
        worker.release = released.set
        if not held:
            worker.release()
        return worker

    def add_ranks(self, size, make_fn, stage=0, *, world_options=None, **options):
        """Starts a replica of several ranks, each of which serves `make_fn(world)`."""
        options = {"stage": stage, "stages": self.stages} | self.options | options

        def main(world):
            serve("p", make_fn(world), self.store, world=world, **options)

        return self.cluster.start_world(main, size, **world_options or {})

    @staticmethod
    async def until(condition):
        await asyncio.to_thread(until, condition)

    @staticmethod
    def signal(worker, number):
        """Unlike `Member.signal`, this works in a process that is not the worker's parent."""
        os.kill(worker.process.pid, number)

    def run(self, main, **options):
        return self.start(main, **options).result()

    def start(self, main, **options):
        """Runs `main(client)` in a child. The test's process forks, so it must have no threads."""

        async def with_client():
            async with self.client(**options) as client:
                return await main(client)

        return self.cluster.start(lambda: asyncio.run(with_client()))

    def client(self, **options):
        return Client("p", self.store, **{"timeout": HANG_TIMEOUT / 2} | self.options | options)

    async def path_of(self, client, number=0, **options):
        """Makes a call through `stamp` stages, and returns the pid of each worker on its path."""
        sent = torch.full((number % 7 * 1000,), number)
        tensor, path = await client.call((sent, []), **options)
        assert torch.equal(tensor, sent + self.stages)
        return path

    @contextlib.asynccontextmanager
    async def traffic(self, client, callers=8):
        """Makes calls continuously, all of which must succeed.

        Yields `served_by(*workers)`, which waits until each of them has served another call.
        """
        numbers, seen, running = itertools.count(), set(), True

        async def call():
            while running:
                seen.update(await self.path_of(client, next(numbers)))

        async def served_by(*workers):
            seen.clear()
            while not seen >= {worker.process.pid for worker in workers}:
                await asyncio.wait([calls], timeout=0.005)
                assert not calls.done(), calls.result()

        calls = asyncio.gather(*(call() for _ in range(callers)))
        yield lambda *workers: asyncio.wait_for(served_by(*workers), HANG_TIMEOUT / 2)
        running = False
        await calls


@pytest.fixture
def pipeline(cluster):
    return Pipeline(cluster)


@pytest.fixture
def stored(pipeline):
    """A pipeline whose store is running."""
    pipeline.store = pipeline.cluster.start_store()
    return pipeline


@pytest.fixture
def when_queued(monkeypatch):
    """`when_queued(text)` is a flag that is set once a later worker has queued that payload."""

    def watch(text):
        flag, put = Flags(), JobQueue.put

        def observed(queue, job, **options):
            is_awaited = job.payloads == [text]
            put(queue, job, **options)
            if is_awaited:
                flag.set()

        monkeypatch.setattr(JobQueue, "put", observed)
        return flag

    return watch


@pytest.fixture
def no_stalls(monkeypatch):
    """Keeps a replica healthy however long the test blocks its function."""
    for module in "_replica", "_requests":
        monkeypatch.setattr(f"multiworld.serving.{module}.STALL_TIME", 10 * HANG_TIMEOUT)
