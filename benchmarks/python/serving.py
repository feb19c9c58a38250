"""A pipeline of three stages, with two replicas of the middle one.

python benchmarks/python/serving.py cost [--workload NAME] [--rounds N]
python benchmarks/python/serving.py faults [--plot FILE]

`cost` compares its throughput with the same stages in one plain group, where requests have a fixed
shape and route, and nothing is kept or retried. `faults` follows it through a kill and a join.
"""

import argparse
import asyncio
import contextlib
import ctypes
import dataclasses
import functools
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


# With the number of requests in a round.
WORKLOADS = {
    "accelerator": (accelerator, 200),
    "transformer": (transformer, 32),
    "nothing": (nothing, 1000),
}


class Crew:
    """The workers of one run, and an account of the CPU time spent outside their stages."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.workers: list[BaseProcess] = []
        self._in_stages = FORK.RawArray(ctypes.c_double, 8)

    def start(self, work: Callable[[Stage], object], stage: Stage) -> None:
        place = len(self.workers)

        def metered(tensor: torch.Tensor) -> torch.Tensor:
            start = time.thread_time()
            tensor = stage(tensor)
            self._in_stages[place] += time.thread_time() - start
            return tensor

        self.workers.append(FORK.Process(target=work, args=(metered,)))
        self.workers[-1].start()

    def clocks(self) -> tuple[float, float]:
        """The time, and the CPU time that this process and its workers have spent on overheads."""
        # This is how clock_getcpuclockid names another process's clock.
        used = [time.clock_gettime(~(each.pid or 0) << 3 | 2) for each in self.workers]
        return time.perf_counter(), time.process_time() + sum(used) - sum(self._in_stages[:])


@contextlib.contextmanager
def hiring() -> Iterator[Crew]:
    with tempfile.TemporaryDirectory() as folder:
        crew = Crew(f"file://{folder}/store")
        try:
            yield crew
        finally:
            for worker in crew.workers:
                worker.kill()
                worker.join()


@dataclasses.dataclass
class Round:
    rate: float  # Requests per second.
    overhead: float  # CPU seconds per request.

    @staticmethod
    def between(start: tuple[float, float], end: tuple[float, float], count: int) -> "Round":
        return Round(count / (end[0] - start[0]), (end[1] - start[1]) / count)


def in_plain_group(stages: list[Stage], count: int) -> Round:
    """Rank 4 is the client, and ranks 1 and 2 take the requests in turn."""
    routes = [([4], [1, 2]), ([0], [3]), ([0], [3]), ([1, 2], [4])]

    def work(rank: int, stage: Stage) -> None:
        group = mw.create_world("plain", rank, 5, crew.store).group
        sources, destinations = map(itertools.cycle, routes[rank])

        def ask() -> tuple[torch.Tensor, Any]:
            tensor = torch.empty(SHAPE)
            return tensor, dist.irecv(tensor, next(sources), group)

        # As in the pipeline, the next request and the last result move while the stage runs.
        coming = ask()
        with contextlib.suppress(mw.BrokenWorldError):
            for destination in destinations:
                (tensor, receive), coming = coming, ask()
                receive.wait()
                dist.isend(stage(tensor), destination, group)

    def drive(group: dist.ProcessGroup, count: int) -> None:
        request, answer = torch.randn(SHAPE), torch.empty(SHAPE)
        for number in range(count + OUTSTANDING):
            if number >= OUTSTANDING:
                dist.recv(answer, 3, group)
            if number < count:
                dist.isend(request, 0, group)

    with hiring() as crew:
        for rank, stage in enumerate(STAGE_OF_WORKER):
            crew.start(functools.partial(work, rank), stages[stage])
        with mw.create_world("plain", 4, 5, crew.store) as world:
            drive(world.group, 4)
            start = crew.clocks()
            drive(world.group, count)
            return Round.between(start, crew.clocks(), count)


def in_pipeline(stages: list[Stage], count: int) -> Round:
    async def drive(client: Client, count: int) -> None:
        request, numbers = torch.randn(SHAPE), iter(range(count))

        async def call() -> None:
            for _ in numbers:
                await client.call(request)

        await asyncio.gather(*(call() for _ in range(OUTSTANDING)))

    async def measure() -> Round:
        async with Client("bench", crew.store) as client:
            await client.call(torch.randn(SHAPE))
            await asyncio.sleep(0.4)  # For the second replica's edges.
            await drive(client, 4)
            start = crew.clocks()
            await drive(client, count)
            return Round.between(start, crew.clocks(), count)

    with hiring() as crew:
        for stage in STAGE_OF_WORKER:
            work = functools.partial(serve, "bench", store=crew.store, stage=stage, stages=3)
            crew.start(work, stages[stage])
        return asyncio.run(measure())


def cost(workload: str, rounds: int) -> None:
    make, count = WORKLOADS[workload]
    stages = make()
    plain: list[Round] = []
    served: list[Round] = []
    for number in range(rounds):
        # They take turns to go first, so that a drift in the machine's speed hits them alike.
        turns = [(in_plain_group, plain), (in_pipeline, served)]
        for run, results in turns[:: -1 if number % 2 else 1]:
            results.append(run(stages, count))
    for title, results in [("plain group", plain), ("pipeline", served)]:
        rate = statistics.mean(each.rate for each in results)
        overhead = statistics.mean(each.overhead for each in results) * 1e3
        print(f"{workload}, {title}: {rate:.2f} requests/s, {overhead:.2f} ms of CPU beside stages")
    losses = [100 * (1 - ours.rate / base.rate) for base, ours in zip(plain, served, strict=True)]
    error = statistics.stdev(losses) / rounds**0.5
    print(f"{workload}: costs {statistics.mean(losses):.2f}% +- {error:.2f} (standard error)")


def faults(plot: str | None) -> None:
    stages, joining = accelerator(), FORK.Event()
    answered: list[tuple[float, int, list[int]]] = []  # When, which request, and by whom.
    events: dict[str, float] = {}
    numbers = itertools.count()

    def work(place: int, stage: int, function: Stage) -> None:
        def step(payload: Any) -> Any:
            number, path, tensor = payload
            return number, [*path, place], function(tensor)

        if place == len(STAGE_OF_WORKER):
            joining.wait()
        serve("bench", step, crew.store, stage=stage, stages=3)

    async def drive() -> None:
        async def call() -> None:
            while time.perf_counter() < start + 9:
                number, path, _ = await client.call((sent := next(numbers), [], request))
                assert number == sent
                answered.append((time.perf_counter() - start, number, path))

        async with Client("bench", crew.store) as client:
            await client.call((0, [], request := torch.randn(SHAPE)))
            await asyncio.sleep(0.4)
            start = time.perf_counter()
            calls = asyncio.gather(*(call() for _ in range(OUTSTANDING)))
            for title, action in [("kill", crew.workers[1].kill), ("join", joining.set)]:
                await asyncio.sleep(3)
                events[title] = time.perf_counter() - start
                action()
            await calls

    with hiring() as crew:
        for place, stage in enumerate([*STAGE_OF_WORKER, 1]):
            crew.start(functools.partial(work, place, stage), stages[stage])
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
