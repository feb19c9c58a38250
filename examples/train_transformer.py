"""One replica of a small byte-level transformer. Kill, freeze or preempt any number of them.

multiworld run --replicas 3 --spares 1 examples/train_transformer.py --checkpoints /tmp/run

With --procs-per-replica above 1, each replica is sharded by FSDP2. With --device cuda, each process
uses the GPU of its local rank, or the one that --gpus lists in that place.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from devices import add_device_option, use_device
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import multiworld as mw
from multiworld.training import Checkpoints, Replicas, Sampler

CONTEXT, WIDTH, BATCH = 64, 64, 24


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.bytes(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def passages(path: Path | None) -> TensorDataset:
    """The default is Python's language reference, which comes with the interpreter."""
    text = path.read_bytes() if path else "".join(topics.values()).encode()
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(windows[:, :-1].long(), windows[:, 1:].long())


def choose_device(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cpu":
        return torch.device("cpu")
    rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    gpus = arguments.gpus or range(count)
    if rank >= len(gpus) or gpus[rank] not in range(count):
        parser.error(f"local rank {rank} has no GPU among {list(gpus)}: torch sees {count}")
    return torch.device("cuda", gpus[rank])


def wait_for_newcomer(world: mw.World, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not (world.waiting or world.error) and time.monotonic() < deadline:
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, help="a folder, for when all replicas die")
    parser.add_argument("--step-timeout", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--text", type=Path)
    add_device_option(parser)
    parser.add_argument("--gpus", type=int, nargs="+", help="their indices, by local rank")
    parser.add_argument("--float64", action="store_true", help="so that runs compare closely")
    parser.add_argument(
        "--wait",
        type=float,
        default=0,
        metavar="SECONDS",
        help="the longest pause after a step with a replica missing, so that a short run outlasts"
        " a restart",
    )
    arguments = parser.parse_args()

    use_device(device := choose_device(parser, arguments))
    torch.manual_seed(0)
    dist.init_process_group("multiworld")  # The processes of this replica.
    shard, is_sharded = dist.get_rank(), dist.get_world_size() > 1
    model = Transformer().to(device, torch.float64 if arguments.float64 else torch.float32)
    if is_sharded:
        mesh = mw.world_of().mesh(device.type)
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = passages(arguments.text)
    loader = DataLoader(dataset, batch_sampler=Sampler(dataset, BATCH, drop_last=True))
    steps = arguments.epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    # Join last, because the others wait from a newcomer's admission until its first step.
    world = mw.join_world(f"shard{shard}")
    full_size = int(os.environ["MULTIWORLD_INITIAL_SIZE"])
    replicas = Replicas(
        world,
        {"model": model, "optimizer": optimizer, "lr": scheduler},
        step_timeout=arguments.step_timeout + arguments.wait,
        checkpoints=arguments.checkpoints and Checkpoints(arguments.checkpoints),
        drain_on=signal.SIGTERM,
    )
    parallel = replicas.hsdp(model) if is_sharded else replicas.ddp(model)

    for text, following in replicas.batches(loader, arguments.epochs):
        optimizer.zero_grad()
        logits = parallel(text.to(device))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), following.to(device).flatten())
        loss.backward()
        if replicas.commit():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            origin = {"pid": os.getpid(), "replicas": replicas.size, "time": time.time()}
            progress = {"step": replicas.step, "of": steps, "samples": len(text)}
            print(json.dumps(origin | progress | {"loss": loss.item()}))
            if replicas.size < full_size and replicas.step < steps:
                wait_for_newcomer(world, arguments.wait)


if __name__ == "__main__":
    main()
