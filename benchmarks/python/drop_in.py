"""A 4-byte round trip between two local processes: asyncio against blocking calls.

python benchmarks/python/drop_in.py [--uvloop]
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Awaitable, Callable

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.manager import WorldManager

ROUNDS = 9
TRIPS = 500

Step = Callable[[], Awaitable[object]]


def blocking(call: Callable[[], object]) -> Step:
    async def step() -> None:
        call()

    return step


async def seconds_per_trip(first: Step, second: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(TRIPS):
        await first()
        await second()
    return (time.perf_counter() - start) / TRIPS


async def measure(rank: int, ports: list[int]) -> None:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{ports[0]}", rank=rank, world_size=2)
    manager = WorldManager()
    await manager.initialize_world("pair", rank, 2, port=ports[1])
    communicator, world = manager.communicator, mw.get_world("pair")
    peer, tensor = 1 - rank, torch.zeros(1)
    channel, group = mw.Channel(world, peer), world.group

    async def wait_for(start: Callable[..., dist.Work | None]) -> None:
        work = start(tensor, peer, group)
        assert work is not None
        await mw.wait(work)

    variants: dict[str, tuple[Step, Step]] = {
        "Gloo, blocking": (
            blocking(lambda: dist.send(tensor, peer)),
            blocking(lambda: dist.recv(tensor, peer)),
        ),
        "multiworld, blocking": (
            blocking(lambda: dist.send(tensor, peer, group)),
            blocking(lambda: dist.recv(tensor, peer, group)),
        ),
        "WorldCommunicator": (
            lambda: communicator.send(tensor, peer, "pair"),
            lambda: communicator.recv(tensor, peer, "pair"),
        ),
        "mw.wait": (lambda: wait_for(dist.isend), lambda: wait_for(dist.irecv)),
        "Channel": (lambda: channel.send(tensor), channel.recv),
    }
    # Interleave the variants, so that noise affects all of them equally.
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, steps in variants.items():
            times[name].append(await seconds_per_trip(steps[rank], steps[peer]))

    if rank == 0:
        gloo = statistics.median(times["Gloo, blocking"])
        print(f"{'':<22}{'median, us':>12}{'range, us':>14}{'Gloo / this':>13}")
        for name, samples in times.items():
            median = statistics.median(samples)
            spread = f"{min(samples) * 1e6:.0f}-{max(samples) * 1e6:.0f}"
            print(f"{name:<22}{median * 1e6:>12.1f}{spread:>14}{gloo / median:>12.1f}x", flush=True)
    manager.cleanup()
    dist.destroy_process_group()


def run(rank: int, ports: list[int], with_uvloop: bool) -> None:
    torch.set_num_threads(1)
    if with_uvloop:
        import uvloop

        uvloop.run(measure(rank, ports))
    else:
        asyncio.run(measure(rank, ports))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uvloop", action="store_true")
    with_uvloop = parser.parse_args().uvloop
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [a.getsockname()[1], b.getsockname()[1]]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(run, [(rank, ports, with_uvloop) for rank in (0, 1)])


if __name__ == "__main__":
    main()
