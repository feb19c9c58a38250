"""Measures what fault-tolerant training costs per step, and to heal a newcomer.

python benchmarks/python/training.py [steps] [healing]

--torchft also measures an installed torchft-nightly. It listens on every interface, so isolate it:
unshare -rn sh -c 'ip link set lo up && python benchmarks/python/training.py --torchft'
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld.training import Replicas

FORK = multiprocessing.get_context("fork")

Work = Callable[[nn.Module, int], None]  # Runs forward and backward on that many samples.
Steps = Iterator[int]  # Yields the number of samples that this replica committed in each attempt.


@contextlib.contextmanager
def processes() -> Iterator[Callable[..., BaseProcess]]:
    started: list[BaseProcess] = []

    def start(function: Callable[..., object], *arguments: object) -> BaseProcess:
        started.append(FORK.Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    try:
        yield start
    finally:
        for process in reversed(started):
            process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def host_store(port: int) -> dist.TCPStore:
    listener = socket.create_server(("127.0.0.1", port)).detach()
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )


class Trainers:
    """The training loops to compare: `plain`, `ours` and `torchft`. Each has its own model."""

    def __init__(self, size: int, batch: int, width: int, work: Work) -> None:
        self.size, self.batch, self.width, self.work = size, batch, width, work
        self.store, self.lighthouse = free_port(), free_port()

    def serve(self, torchft: bool) -> None:
        servers: list[object] = [host_store(self.store)]
        if torchft:
            from torchft.coordination import LighthouseServer

            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It logs several lines for each step.
            tuning = {"join_timeout_ms": 100, "heartbeat_timeout_ms": 1000, "quorum_tick_ms": 20}
            servers.append(LighthouseServer(f"127.0.0.1:{self.lighthouse}", 2, **tuning))
        time.sleep(3600)

    def make_model(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(4)))
        return model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def plain(self, group: Any) -> Steps:
        model, optimizer = self.make_model()
        ddp = DistributedDataParallel(model, process_group=group)
        while True:
            optimizer.zero_grad()
            self.work(ddp, self.batch // self.size)
            optimizer.step()
            yield self.batch // self.size

    def ours(self, name: str = "ours", fewer: int = 0) -> Steps:
        model, optimizer = self.make_model()
        world = mw.join_world(name, f"127.0.0.1:{self.store}", initial_size=self.size)
        replicas = Replicas(world, {"model": model, "optimizer": optimizer})
        ddp = replicas.ddp(model)
        for _ in replicas.steps():
            mine = replicas.share(self.batch - fewer)
            optimizer.zero_grad()
            self.work(ddp, mine.stop - mine.start)
            if committed := replicas.commit():
                optimizer.step()
            yield committed * (mine.stop - mine.start)

    def torchft(self) -> Steps:
        import torchft

        model, optimizer = self.make_model()
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer}
        store = host_store(free_port())
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(),
            lambda state: [part.load_state_dict(state[key]) for key, part in parts.items()],
            lambda: {key: part.state_dict() for key, part in parts.items()},
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{self.lighthouse}",
            hostname="127.0.0.1",
            checkpoint_transport=self._torchft_transport(),
        )
        ddp = torchft.DistributedDataParallel(manager, model)
        while True:
            manager.start_quorum()
            optimizer.zero_grad()
            self.work(ddp, self.batch // self.size)
            if committed := manager.should_commit():
                optimizer.step()
            yield (committed and manager.is_participating()) * self.batch // self.size

    @staticmethod
    def _torchft_transport() -> Any:
        """The default transport advertises the host's name, which the namespace cannot reach."""
        from torchft.checkpointing import HTTPTransport

        transport = HTTPTransport(timeout=timedelta(seconds=60), num_chunks=0)
        address = transport.address().replace(socket.gethostname(), "127.0.0.1")
        transport.address = lambda: address
        return transport


def cost_per_step(arguments: argparse.Namespace) -> None:
    """Times two busy replicas. The training loops alternate, so that noise affects all equally."""

    def work(model: nn.Module, samples: int) -> None:
        model(torch.ones(samples, 512)).mean().backward()

    def replica(rank: int) -> None:
        store = dist.TCPStore("127.0.0.1", trainers.store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        loops = {
            "plain DDP on multiworld": trainers.plain(dist.new_group(backend="multiworld")),
            "the same again": trainers.plain(dist.new_group(backend="multiworld")),
            "Replicas": trainers.ours(),
            "Replicas, uneven shares": trainers.ours("uneven", 1),
            "plain DDP on Gloo": trainers.plain(None),
        } | ({"torchft": trainers.torchft()} if arguments.torchft else {})
        rounds: dict[str, list[float]] = {name: [] for name in loops}
        for _, (name, steps) in itertools.product(range(arguments.rounds + 1), loops.items()):
            next(steps)
            began = time.perf_counter()
            for _ in range(4):
                next(steps)
            rounds[name].append((time.perf_counter() - began) / 4)
        base = rounds["plain DDP on multiworld"][1:]
        for name, (_, *times) in rounds.items() if rank == 0 else ():
            ratio = statistics.median(a / b for a, b in zip(times, base, strict=True))
            print(
                f"  {name:<26}{statistics.median(times) * 1e3:6.2f} ms{ratio - 1:+8.1%}", flush=True
            )
        dist.barrier()
        os._exit(0)

    print("Median step of 2 replicas with 4 MiB of gradients, and median ratio to the first row:")
    trainers = Trainers(2, 2 * arguments.samples, 512, work)
    with processes() as start:
        start(trainers.serve, arguments.torchft)
        for process in [start(replica, rank) for rank in range(2)]:
            process.join()


def speed_of_healing(transport: str) -> None:
    def member(rank: int) -> None:
        world = mw.create_world("w", rank, 2, address, transport=transport)
        tensors = torch.ones(128, 1 << 20)
        # The elements in which the newcomer differs. The spot checks miss a single one.
        changes = {"bare": slice(None), "changed": slice(None), "equal": slice(0)}
        changes["nearly equal"] = slice(1, 2)
        seconds: dict[str, list[float]] = {name: [] for name in changes}
        for _, (name, times) in itertools.product(range(5), seconds.items()):
            tensors[:, changes[name]] = rank
            replicas = Replicas(world, {"tensors": list(tensors)})
            replicas.load_state_dict(replicas.state_dict() | {"step": 1 - rank})
            dist.barrier(world.group)
            began = time.perf_counter()
            if name == "bare":
                (dist.recv if rank else dist.send)(tensors, 1 - rank, world.group)
            else:
                list(replicas.steps(1))
            times.append(time.perf_counter() - began)
        speeds = {name: tensors.nbytes / statistics.median(t) / 1e9 for name, t in seconds.items()}
        bare = speeds.pop("bare")
        for name, speed in speeds.items() if rank else ():
            print(
                f"  {transport:<6}{name:<14}{speed:5.1f} GB/s, {speed / bare:.0%} of one bare send"
            )

    address = f"127.0.0.1:{free_port()}"
    with processes() as start:
        for process in [start(member, rank) for rank in range(2)]:
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "healing"])
    parser.add_argument("--torchft", action="store_true")
    parser.add_argument(
        "--samples", type=int, default=192, help="per replica: sets the step's time"
    )
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.torchft and [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("--torchft needs a network namespace that has only lo")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["MULTIWORLD_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("RUST_LOG", "off")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # Does its slow imports once, and not in every fork.

    if "steps" in arguments.parts:
        cost_per_step(arguments)
    if "healing" in arguments.parts:
        print("Healing 512 MiB in 128 tensors:", flush=True)
        for transport in "auto", "tcp":
            speed_of_healing(transport)


if __name__ == "__main__":
    main()
