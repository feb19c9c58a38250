"""A pipeline of three stages, with two replicas of the middle one.

python benchmarks/python/serving.py cost [--workload NAME] [--rounds N]
python benchmarks/python/serving.py faults [--plot FILE]

`cost` compares its throughput with the same stages in one plain group, where requests have a fixed
shape and route, and nothing is kept or retried. `faults` measures it during a kill and a join.
"""

import argparse
import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.serving import Client, serve

FORK = multiprocessing.get_context("fork")
STAGE_OF_WORKER = [0, 1, 1, 2]
SHAPE = (1, 128, 768)  # 128 tokens of distilgpt2: 384 KiB.
OUTSTANDING = 16

Stage = Callable[[torch.Tensor], torch.Tensor]


def wait_then_pass(seconds: float, tensor: torch.Tensor) -> torch.Tensor:
    time.sleep(seconds)
    return tensor


def accelerator() -> list[Stage]:
    """Stages that take 10, 20 and 10 ms and leave the CPU free, as a GPU does."""
    return [functools.partial(wait_then_pass, seconds) for seconds in (0.01, 0.02, 0.01)]


def transformer() -> list[Stage]:
    """One, four and one blocks of distilgpt2's size, on the CPU."""
    blocks = [torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(6)]
    return [torch.nn.Sequential(*part).eval() for part in (blocks[:1], blocks[1:5], blocks[5:])]


def nothing() -> list[Stage]:
    return [lambda tensor: tensor] * 3


# Each workload's stages, and the number of requests in a round.
WORKLOADS = {
    "accelerator": (accelerator, 200),
    "transformer": (transformer, 32),
    "nothing": (nothing, 1000),
}


class WorkerGroup:
    """The workers of one run, and the CPU time that each has spent inside its stage."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.processes: list[BaseProcess] = []
        self._in_stages = FORK.RawArray(ctypes.c_double, 8)

    def start(self, work: Callable[[Stage], object], stage: Stage) -> None:
        index = len(self.processes)

        def metered(tensor: torch.Tensor) -> torch.Tensor:
            start = time.thread_time()
            tensor = stage(tensor)
            self._in_stages[index] += time.thread_time() - start
            return tensor

        self.processes.append(FORK.Process(target=work, args=(metered,)))
        self.processes[-1].start()

    def clocks(self) -> tuple[float, float]:
        """The wall time, and the CPU time of this process and its workers outside the stages."""
        # This is how clock_getcpuclockid names another process's clock.
        used = [time.clock_gettime(~(each.pid or 0) << 3 | 2) for each in self.processes]
        return time.perf_counter(), time.process_time() + sum(used) - sum(self._in_stages[:])


@contextlib.contextmanager
def worker_group() -> Iterator[WorkerGroup]:
    # Otherwise each worker's first full collection would copy all the objects that it has
    # inherited, which takes longer than many requests do.
    gc.collect()
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        workers = WorkerGroup(f"file://{folder}/store")
        try:
            yield workers
        finally:
            for worker in workers.processes:
                worker.kill()
                worker.join()


@dataclasses.dataclass
class Round:
    rate: float  # Requests per second.
    overhead: float  # CPU seconds per request.

    @staticmethod
    def between(start: tuple[float, float], end: tuple[float, float], count: int) -> "Round":
        return Round(count / (end[0] - start[0]), (end[1] - start[1]) / count)


def warm_up(count: int) -> int:
    return max(count // 10, 8)


def in_plain_group(stages: list[Stage], count: int) -> Round:
    """Rank 4 is the client, and ranks 1 and 2 take the requests in turn."""
    routes = [([4], [1, 2]), ([0], [3]), ([0], [3]), ([1, 2], [4])]

    def work(rank: int, stage: Stage) -> None:
        group = mw.create_world("plain", rank, 5, workers.store).group
        sources, destinations = map(itertools.cycle, routes[rank])

        def post_receive() -> tuple[torch.Tensor, Any]:
            tensor = torch.empty(SHAPE)
            return tensor, dist.irecv(tensor, next(sources), group)

        # As in the pipeline, the next request and the last result move while the stage runs.
        pending = post_receive()
        with contextlib.suppress(mw.BrokenWorldError):
            for destination in destinations:
                (tensor, receive), pending = pending, post_receive()
                receive.wait()
                dist.isend(stage(tensor), destination, group)

    def drive(group: dist.ProcessGroup, count: int) -> None:
        request, answer = torch.randn(SHAPE), torch.empty(SHAPE)
        for number in range(count + OUTSTANDING):
            if number >= OUTSTANDING:
                dist.recv(answer, 3, group)
            if number < count:
                dist.isend(request, 0, group)

    with worker_group() as workers:
        for rank, stage in enumerate(STAGE_OF_WORKER):
            workers.start(functools.partial(work, rank), stages[stage])
        with mw.create_world("plain", 4, 5, workers.store) as world:
            drive(world.group, warm_up(count))
            start = workers.clocks()
            drive(world.group, count)
            return Round.between(start, workers.clocks(), count)


def in_pipeline(stages: list[Stage], count: int) -> Round:
    async def drive(client: Client, count: int) -> None:
        request, numbers = torch.randn(SHAPE), iter(range(count))

        async def call() -> None:
            for _ in numbers:
                await client.call(request)

        await asyncio.gather(*(call() for _ in range(OUTSTANDING)))

    async def measure() -> Round:
        async with Client("bench", workers.store) as client:
            await client.call(torch.randn(SHAPE))
            await asyncio.sleep(0.4)  # Lets the second replica connect.
            await drive(client, warm_up(count))
            start = workers.clocks()
            await drive(client, count)
            return Round.between(start, workers.clocks(), count)

    with worker_group() as workers:
        for stage in STAGE_OF_WORKER:
            work = functools.partial(serve, "bench", store=workers.store, stage=stage, stages=3)
            workers.start(work, stages[stage])
        return asyncio.run(measure())


def cost(workload: str, rounds: int) -> None:
    make, count = WORKLOADS[workload]
    stages = make()
    plain: list[Round] = []
    served: list[Round] = []
    for number in range(rounds):
        # The order alternates, so that a drift in the machine's speed affects both alike.
        variants = [(in_plain_group, plain), (in_pipeline, served)]
        for measure, results in variants[:: -1 if number % 2 else 1]:
            results.append(measure(stages, count))
    for title, results in [("plain group", plain), ("pipeline", served)]:
        rate = statistics.mean(each.rate for each in results)
        overhead = statistics.mean(each.overhead for each in results) * 1e3
        print(f"{workload}, {title}: {rate:.2f} requests/s, {overhead:.2f} ms of CPU beside stages")
    losses = [100 * (1 - ours.rate / base.rate) for base, ours in zip(plain, served, strict=True)]
    error = statistics.stdev(losses) / rounds**0.5
    print(f"{workload}: costs {statistics.mean(losses):.2f}% +- {error:.2f} (standard error)")


def faults(plot: str | None) -> None:
    stages, joining = accelerator(), FORK.Event()
    answered: list[tuple[float, int, list[int]]] = []  # Time, request number, path of workers.
    events: dict[str, float] = {}
    numbers = itertools.count()

    def work(index: int, stage: int, function: Stage) -> None:
        def step(payload: Any) -> Any:
            number, path, tensor = payload
            return number, [*path, index], function(tensor)

        if index == len(STAGE_OF_WORKER):
            joining.wait()
        serve("bench", step, workers.store, stage=stage, stages=3)

    async def drive() -> None:
        async def call() -> None:
            while time.perf_counter() < start + 9:
                number, path, _ = await client.call((sent := next(numbers), [], request))
                assert number == sent
                answered.append((time.perf_counter() - start, number, path))

        async with Client("bench", workers.store) as client:
            await client.call((0, [], request := torch.randn(SHAPE)))
            await asyncio.sleep(0.4)
            start = time.perf_counter()
            calls = asyncio.gather(*(call() for _ in range(OUTSTANDING)))
            for title, action in [("kill", workers.processes[1].kill), ("join", joining.set)]:
                await asyncio.sleep(3)
                events[title] = time.perf_counter() - start
                action()
            await calls

    with worker_group() as workers:
        for index, stage in enumerate([*STAGE_OF_WORKER, 1]):
            workers.start(functools.partial(work, index, stage), stages[stage])
        asyncio.run(drive())

    times = [moment for moment, _, _ in answered]
    sent, distinct = next(numbers), len({number for _, number, _ in answered})
    print(f"{sent} calls, {sent - distinct} lost, {len(answered) - distinct} answered twice")
    for title, moment in events.items():
        gap = max(b - a for a, b in itertools.pairwise(times) if moment < b < moment + 1)
        print(f"longest pause in the second after the {title}: {gap * 1e3:.0f} ms")
    first = min(moment for moment, _, path in answered if len(STAGE_OF_WORKER) in path)
    print(f"first answer through the new replica: {first - events['join']:.2f} s after its serve()")
    if plot:
        draw(times, events, plot)


def draw(times: list[float], events: dict[str, float], file: str) -> None:
    from matplotlib.figure import Figure

    span = 10  # Each point is the rate over this many answers.
    rates = [span / (b - a) for a, b in zip(times, times[span:], strict=False)]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(times[span:], rates)
    captions = {"kill": " a middle replica is killed", "join": " a new one starts"}
    for title, moment in events.items():
        axes.axvline(moment, color="gray", linestyle=":")
        axes.text(moment, 8, captions[title])
    axes.set(xlabel="seconds", ylabel="answers per second", xlim=(0, 9), ylim=(0, 125))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "faults"])
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    logging.disable()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if arguments.what == "faults":
        faults(arguments.plot)
    else:
        for workload in arguments.workload or WORKLOADS:
            cost(workload, arguments.rounds)


if __name__ == "__main__":
    main()
