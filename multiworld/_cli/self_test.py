"""The doctor's self-test. After an all_reduce rank 1 kills itself, and rank 0 must notice."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import multiworld as mw


def _main(kind: str, store: str, rank: int) -> None:
    device = {"cpu": "cpu", "host": "cuda:0", "nccl": f"cuda:{rank}"}[kind]
    transport = "host" if kind == "host" else "auto"
    world = mw.create_world("doctor", rank, 2, store, transport=transport, join_timeout=60)
    tensor = torch.full((1 << 18,), rank + 1.0, device=device)
    dist.all_reduce(tensor, group=world.group)
    world.synchronize()
    if not tensor.eq(3).all():
        sys.exit("all_reduce gave a wrong sum")
    route = "NCCL" if kind == "nccl" else world.stats()["transports"][1 - rank]

    go_ahead = torch.zeros(1)
    if rank == 1:
        dist.recv(go_ahead, group=world.group, group_src=0)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.send(go_ahead, group=world.group, group_dst=1)
        dist.all_reduce(tensor, group=world.group)
        world.synchronize()
    except mw.BrokenWorldError as error:
        if (error.cause, error.ranks) != ("exited", (1,)):
            raise
        print(f"passed: {tensor.device.type} tensors summed over {route}, and a death was reported")
    else:
        sys.exit("an all_reduce succeeded without its peer")


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
