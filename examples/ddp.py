"""An ordinary DDP script. It selects multiworld by the backend's name, without importing it.

torchrun --nproc-per-node=2 examples/ddp.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="multiworld")
    dist.init_process_group(parser.parse_args().backend)

    torch.manual_seed(0)
    teacher = torch.randn(32, 10)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(101):
        inputs = torch.randn(64, 32)
        loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
