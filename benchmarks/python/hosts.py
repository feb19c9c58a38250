"""Collectives on several hosts with slow links, beside Gloo. Needs root, `ip` and `tc`.

python benchmarks/python/hosts.py [--layouts 4+4 2+2+2+2 3+1] [--megabits 400] [--mebibytes 8]

Each host is a network namespace with its own boot id. A veth pair joins it to a bridge, and
`tc tbf` limits both directions. Bytes are those that the busiest host's interface has sent.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import multiworld._core.drop_in  # noqa: F401  (Loaded once here, not in every forked rank.)
from multiworld._bench.backends import torch_call
from multiworld._bench.cases import Case

OPERATIONS = "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "barrier"
BACKENDS = "multiworld", "gloo"


@contextlib.contextmanager
def shaped_hosts(count: int, megabits: int) -> Iterator[list[Any]]:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    make_host = importlib.import_module("networks.hosts").Host
    # The bucket holds a millisecond of traffic, and at least one of the kernel's 64 KiB packets.
    shape = f"root tbf rate {megabits}mbit burst {max(72_000, 125 * megabits)} latency 50ms".split()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        *hosts, switch = (
            stack.enter_context(contextlib.closing(make_host(index, 0, 1500, Path(folder))))
            for index in range(count + 1)
        )
        switch.configure("link add bridge0 up type bridge")
        for host in hosts:
            port = f"port{host.index}"
            switch.configure(
                f"link add {port} type veth peer name eth0 netns {host.namespace_path}",
                f"link set {port} master bridge0 up",
            )
            host.configure(f"address add {host.ip()}/24 dev eth0", "link set eth0 up")
            for owner, device in (host, "eth0"), (switch, port):
                command = ["tc", "qdisc", "add", "dev", device, *shape]
                subprocess.run(command, preexec_fn=owner.enter, check=True)
        yield hosts


def bytes_sent() -> int:
    rows = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return next(int(counters.split()[8]) for name, counters in rows if name.strip() == "eth0")


def least_bytes(operation: str, size: int, layout: list[int]) -> float:
    """The least that any algorithm sends over the busiest host's link, in the busier direction."""
    if operation == "all_reduce":
        return 2 * size * (1 - 1 / len(layout))
    if operation in ("all_gather", "reduce_scatter"):
        return size * (1 - min(layout) / sum(layout))
    return size


def checked_call(operation: str, case: Case, group: dist.ProcessGroup) -> Callable[[], object]:
    """Makes the call once, which also opens its connections, and checks the result."""
    call: Callable[[], object]
    if operation == "barrier":
        call = functools.partial(dist.barrier, group)
    elif operation == "reduce":
        call = functools.partial(dist.reduce, case.input, 0, group=group)
    else:
        call = torch_call(group, case)
    case.fill()
    call()
    has_result = operation != "barrier" and (operation != "reduce" or case.rank == 0)
    if has_result and not case.is_correct():
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong result for {operation}")
    case.clear()
    return call


def measure(call: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The seconds from the first rank's call to the last one's return, and the bytes, per call."""
    dist.barrier()
    before = bytes_sent()
    dist.barrier()
    start = time.monotonic()
    for _ in range(repeats):
        call()
    end = time.monotonic()
    dist.barrier()
    figures = torch.tensor([-start, end, bytes_sent() - before], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return (figures[0] + figures[1]).item() / repeats, figures[2].item() / repeats


def run_rank(rank: int, host: Any, store: str, layout: list[int], arguments: Any) -> None:
    host.enter()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("multiworld", f"file://{store}", rank=rank, world_size=sum(layout))
    groups: list[Any] = [dist.new_group(backend=name) for name in BACKENDS]
    like = torch.empty(0, dtype=getattr(torch, arguments.dtype))
    for operation in arguments.operations:
        is_barrier = operation == "barrier"
        size = 4 if is_barrier else int(arguments.mebibytes * 2**20)
        case = Case(
            "all_reduce" if operation == "reduce" else operation, size, rank, sum(layout), like
        )
        calls = [checked_call(operation, case, group) for group in groups]
        rounds = [
            [measure(call, 20 if is_barrier else 1) for call in calls]
            for _ in range(arguments.rounds)
        ]
        (ours, our_bytes), (gloo, gloo_bytes) = (
            map(statistics.median, zip(*each, strict=True)) for each in zip(*rounds, strict=True)
        )
        row = f"{'+'.join(map(str, layout)):12}{operation:16}"
        row += f"{ours * 1e3:9.2f}{gloo * 1e3:9.2f}{gloo / ours:7.2f}"
        if not is_barrier:
            least = least_bytes(operation, case.size, layout)
            row += f"{our_bytes / least:13.3f}{gloo_bytes / least:7.2f}"
        if rank == 0:
            print(row, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def run_layout(layout: list[int], arguments: argparse.Namespace) -> None:
    context = multiprocessing.get_context("fork")
    with (
        shaped_hosts(len(layout), arguments.megabits) as hosts,
        tempfile.TemporaryDirectory() as tmp,
    ):
        places = [host for host, count in zip(hosts, layout, strict=True) for _ in range(count)]
        running = [
            context.Process(
                target=run_rank, args=(rank, host, f"{tmp}/store", layout, arguments), daemon=True
            )
            for rank, host in enumerate(places)
        ]
        for process in running:
            process.start()
        while running:
            wait([process.sentinel for process in running])
            ended = [process for process in running if not process.is_alive()]
            if any(process.exitcode for process in ended):
                sys.exit("a rank failed")
            running = [process for process in running if process not in ended]


def parse_layout(text: str) -> list[int]:
    layout = [int(count) for count in text.split("+")]
    if len(layout) < 2 or min(layout) < 1:
        raise argparse.ArgumentTypeError("give the ranks of two or more hosts, such as 3+1")
    return layout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [[4, 4], [2, 2, 2, 2], [3, 1]]
    parser.add_argument("--layouts", nargs="+", type=parse_layout, default=default)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--megabits", type=int, default=400, help="each link's rate, per second")
    parser.add_argument("--mebibytes", type=float, default=8, help="the size of the larger buffer")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    print(
        f"{'ranks':12}{'operation':16}{'ms':>9}{'Gloo':>9}{'ratio':>7}{'bytes/least':>13}{'Gloo':>7}",
        flush=True,
    )
    for layout in arguments.layouts:
        run_layout(layout, arguments)


if __name__ == "__main__":
    main()
