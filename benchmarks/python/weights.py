"""Publisher and Subscriber, beside a bare send of the same bytes.

python benchmarks/python/weights.py [--parts host links deltas] [--megabits 400] [--mebibytes 32]

`host` has one subscriber on this host, over shared memory and over TCP. `links` needs root, `ip`
and `tc`: each process gets a host of hosts.py, with a shaped link. A time runs from the call of
`publish` or `send` until the last receiver has returned, and is the median of its rounds.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from hosts import bytes_sent, shaped_hosts

import multiworld as mw
from multiworld.weights import Publisher, Subscriber

WARM_UP = 2  # Rounds in which connections open, and both sides first touch their memory.


class Run(NamedTuple):
    subscribers: int
    mebibytes: int
    rounds: int
    transport: str = "auto"
    deltas: bool = False
    hosts: Sequence[Any] = ()


class Result(NamedTuple):
    send: float  # Seconds of a bare send to one subscriber.
    whole: float  # Seconds from the call of `publish`.
    blocked: float  # Seconds inside `publish`.
    sent: float  # The bytes that left the publisher's interface, as a share of the model's.


def make_model(mebibytes: int) -> dict[str, torch.Tensor]:
    """Eight layers of bfloat16, each with a matrix and three vectors."""
    torch.manual_seed(0)
    rows = {"weight": mebibytes * 64, "bias": 1, "scale": 1, "shift": 1}
    return {
        f"{layer}.{name}": torch.randn(1024, dtype=torch.bfloat16).repeat(count, 1)
        for layer in range(8)
        for name, count in rows.items()
    }


def change_one_percent(model: dict[str, torch.Tensor]) -> None:
    for tensor in model.values():
        words = tensor.view(torch.int16).view(-1)
        words[torch.arange(0, len(words) - 99, 100) + torch.randint(100, (len(words) // 100,))] += 1


def checksum(model: dict[str, torch.Tensor]) -> int:
    return sum(int(each.view(torch.int64).sum()) for each in model.values())


def latest_time(world: mw.World) -> float:
    """When the last member called. All hosts are this machine, so they share its clock."""
    world.all_reduce(now := torch.tensor(time.monotonic(), dtype=torch.float64), dist.ReduceOp.MAX)
    return now.item()


def publish(world: mw.World, publisher: Publisher, run: Run) -> Result:
    model, results = make_model(run.mebibytes), []
    flat = torch.cat([each.view(-1) for each in model.values()])
    for version in range(WARM_UP + run.rounds):
        if run.deltas:  # Otherwise every piece is sent, changed or not.
            change_one_percent(model)
        for tensor in model.values():
            tensor[0, 0] = version
        dist.barrier(world.group)
        start = time.monotonic()
        if run.subscribers == 1 and not run.deltas:
            dist.send(flat, group=world.group, group_dst=1)
        send = latest_time(world) - start
        before, start = bytes_sent() if run.hosts else 0, time.monotonic()
        publisher.publish(model, version)
        blocked, whole = time.monotonic() - start, latest_time(world) - start
        sent = (bytes_sent() - before) / flat.nbytes if run.hosts else 0
        results.append(Result(send, whole, blocked, sent))
        dist.broadcast(torch.tensor(checksum(model) % 2**63), group=world.group, group_src=0)
    return Result(*map(statistics.median, zip(*results[WARM_UP:], strict=True)))


def subscribe(world: mw.World, subscriber: Subscriber, run: Run) -> None:
    size = sum(each.numel() for each in make_model(run.mebibytes).values())
    flat = torch.empty(size, dtype=torch.bfloat16)
    for version in range(WARM_UP + run.rounds):
        dist.barrier(world.group)
        if run.subscribers == 1 and not run.deltas:
            dist.recv(flat, group=world.group, group_src=0)
        latest_time(world)
        _, model = subscriber.latest(after=version - 1)
        latest_time(world)
        dist.broadcast(expected := torch.tensor(0), group=world.group, group_src=0)
        if checksum(model) % 2**63 != expected.item():
            raise RuntimeError(f"version {version} is wrong")


def member(rank: int, run: Run, store: str, pipe: Connection) -> None:
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = "eth0" if run.hosts else "lo"
    if run.hosts:
        run.hosts[rank].enter()
    with mw.create_world(
        "bare", rank, 1 + run.subscribers, store, transport=run.transport
    ) as world:
        if rank == 0:
            with Publisher("w", store, deltas=run.deltas, transport=run.transport) as publisher:
                pipe.send(publish(world, publisher, run))
        else:
            with Subscriber("w", store, transport=run.transport) as subscriber:
                subscribe(world, subscriber, run)


def measure(run: Run) -> Result:
    context = multiprocessing.get_context("fork")
    results, pipe = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        members = [
            context.Process(target=member, args=(rank, run, store, pipe), daemon=True)
            for rank in range(1 + run.subscribers)
        ]
        for each in members:
            each.start()
        for each in members:
            each.join()
            if each.exitcode:
                sys.exit("a member failed")
    result: Result = results.recv()
    return result


def report_speed(title: str, result: Result) -> None:
    send, whole, blocked, _ = (1e3 * each for each in result)
    print(
        f"{title}: send {send:.0f} ms, weights {whole:.0f} ms, of which {blocked:.0f} in publish."
        f" Speed {send / whole:.2f} of the send's, {send / (whole - blocked):.2f} after publish",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["host", "links", "deltas"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--megabits", type=int, nargs="+", default=[400], help="each link's rate")
    parser.add_argument("--mebibytes", type=int, default=32, help="the model's size on such links")
    parser.add_argument("--host-mebibytes", type=int, default=512, help="its size on one host")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "host" in arguments.parts:
        for transport, title in ("auto", "Shared memory"), ("tcp", "TCP on loopback"):
            report_speed(
                title, measure(Run(1, arguments.host_mebibytes, arguments.rounds, transport))
            )
    for megabits in arguments.megabits if {"links", "deltas"} & set(arguments.parts) else ():
        with shaped_hosts(5, megabits) as hosts:
            run = Run(1, arguments.mebibytes, arguments.rounds, hosts=hosts)
            if "links" in arguments.parts:
                report_speed(f"{megabits} Mbit/s", one := measure(run))
                four = measure(run._replace(subscribers=4))
                print(f"Four subscribers: {four.whole / one.whole:.2f} times as long as one")
                print(f"The publisher sent {four.sent:.3f} times the model")
            if "deltas" in arguments.parts:
                result = measure(run._replace(deltas=True))
                print(f"Deltas of 1%: {result.sent:.1%} of the bytes, {result.whole * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
