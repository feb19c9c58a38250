"""A training job streams weights to an inference job, crashes midway, restarts and reconnects.

    torchrun --nproc-per-node 2 --master-port 29501 examples/weight_sync.py server &
    torchrun --nproc-per-node 2 --master-port 29502 examples/weight_sync.py trainer --crash-in 3
    torchrun --nproc-per-node 2 --master-port 29502 examples/weight_sync.py trainer

Each job has its own default group. All the server's ranks and the trainer's rank 0 also share a
world, in which the trainer comes last. It breaks with the trainer; the server's job does not.
"""

import argparse
import contextlib
import copy
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))


def answer(model: nn.Module) -> str:
    return f"{model(torch.ones(4)).item():.6f}"


def stream(
    model: nn.Module, version: int, world: mw.World, source: int, crash: bool = False
) -> int:
    """Copies the weights from rank `source` of the world, and returns their version."""
    header = torch.tensor(version)
    dist.broadcast(header, group=world.group, group_src=source)
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, group=world.group, group_src=source)
        if crash:
            os.kill(os.getpid(), signal.SIGKILL)
    return int(header)


def serve(address: str, versions: int) -> None:
    rank, trainer = dist.get_rank(), dist.get_world_size()
    model, version = make_model(), 0
    while version < versions:
        with mw.create_world("weights", rank, trainer + 1, address) as world:
            with contextlib.suppress(mw.BrokenWorldError):  # Then the next transfer fails too.
                stream(model, version, world, 0)  # A restarted trainer resumes from these.
            while version < versions:
                # Receive into a spare model, so that a partial transfer is never served.
                spare, received = copy.deepcopy(model), torch.tensor(-1)
                with contextlib.suppress(mw.BrokenWorldError):
                    received.fill_(stream(spare, version, world, trainer))
                # A transfer may succeed on only some ranks, so agree on whether to switch.
                dist.all_reduce(received, dist.ReduceOp.MIN)
                if received < 0:
                    break
                model, version = spare, int(received)
                print(f"server {rank}: version {version} answers {answer(model)}", flush=True)
            if version < versions:
                print(
                    f"server {rank}: version {version} still answers {answer(model)}"
                    f" after: {world.error}",
                    flush=True,
                )


def train(address: str, versions: int, servers: int, crash_in: int | None) -> None:
    model, start, world = make_model(), torch.tensor(0), None
    if dist.get_rank() == 0:
        world = mw.create_world("weights", servers, servers + 1, address)
        start.fill_(stream(model, 0, world, 0))
    dist.broadcast(start, src=0)
    ddp = DistributedDataParallel(model)  # Gives the other ranks the weights of rank 0.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for version in range(int(start) + 1, versions + 1):
        x = torch.randn(24, 4, generator=torch.Generator().manual_seed(version))
        x = x.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
        if world is not None:
            stream(model, version, world, servers, crash=version == crash_in)
            print(f"trainer: version {version} answers {answer(model)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["server", "trainer"])
    parser.add_argument("--address", default="127.0.0.1:29600", help="the address of server rank 0")
    parser.add_argument("--versions", type=int, default=5, help="both jobs end after this many")
    parser.add_argument("--servers", type=int, default=2, help="the size of the server's job")
    parser.add_argument("--crash-in", type=int, metavar="VERSION", help="die while sending it")
    arguments = parser.parse_args()

    dist.init_process_group("multiworld")
    if arguments.role == "server":
        serve(arguments.address, arguments.versions)
    else:
        train(arguments.address, arguments.versions, arguments.servers, arguments.crash_in)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
