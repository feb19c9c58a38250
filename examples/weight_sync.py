"""An FSDP2 trainer publishes its weights, and workers generate text with the latest.

    multiworld store --listen 127.0.0.1:29600 &
    python examples/weight_sync.py worker &
    python examples/weight_sync.py worker &
    torchrun --nproc-per-node 2 --max-restarts 9 examples/weight_sync.py trainer

Kill, freeze or add workers, and kill the trainer's ranks, at any moment. A restarted trainer goes
back to its last checkpoint, and the workers keep what they have until it has caught up.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from multiworld.weights import Publisher, Subscriber

TEXT = torch.tensor(list(b"weights flow from the trainer to every worker. " * 2))
CONTEXT = 8
WINDOWS = TEXT.unfold(0, CONTEXT + 1, 1)


class LanguageModel(nn.Module):
    """Predicts the next character from the last few."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(128, width), nn.Linear(width, 128)
        self.mix = nn.Linear(CONTEXT * width, width)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.mix(self.embedding(tokens).flatten(-2)).tanh())
        return logits.clone()  # FSDP2 warns of an output that is a view.

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(windows[:, :-1]), windows[:, -1])

    @torch.no_grad()
    def generate(self, length: int = 38) -> str:
        tokens = TEXT[:CONTEXT]
        for _ in range(length):
            tokens = torch.cat([tokens, self(tokens[-CONTEXT:]).argmax(-1, keepdim=True)])
        return bytes(tokens.tolist()).decode()


def work(store: str, last: int) -> None:
    model, version = LanguageModel(), 0
    with Subscriber("example", store) as subscriber:
        while version < last:
            version, state_dict = subscriber.latest(after=version)
            model.load_state_dict(state_dict)
            loss, text = model.loss(WINDOWS).item(), model.generate()
            print(f"version {version}, loss {loss:.5f}: {text!r}", flush=True)


def train(store: str, last: int, checkpoints: Path, pause: float) -> None:
    dist.init_process_group("multiworld")
    rank, size, model = dist.get_rank(), dist.get_world_size(), LanguageModel()
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    saved = max((int(each.parent.name) for each in checkpoints.glob("*/.metadata")), default=0)
    if saved:
        dcp.load({"model": model}, checkpoint_id=checkpoints / str(saved))

    with Publisher("example", store) as publisher:
        publisher.publish(model.state_dict(), saved)
        for step in range(saved + 1, last + 1):
            optimizer.zero_grad()
            model.loss(WINDOWS[rank::size]).backward()
            optimizer.step()
            publisher.publish(model.state_dict(), step)
            if step % 10 == 0:
                dcp.save({"model": model}, checkpoint_id=checkpoints / str(step))
            time.sleep(pause)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["trainer", "worker"])
    parser.add_argument("--store", default="127.0.0.1:29600")
    parser.add_argument("--steps", type=int, default=100, help="everyone ends at this version")
    parser.add_argument("--checkpoints", type=Path, default=Path("weight-sync-checkpoints"))
    parser.add_argument("--pause", type=float, default=0.3, help="seconds to rest after a step")
    arguments = parser.parse_args()
    if arguments.role == "worker":
        work(arguments.store, arguments.steps)
    else:
        train(arguments.store, arguments.steps, arguments.checkpoints, arguments.pause)


if __name__ == "__main__":
    main()
