"""One pipeline of three stages, in which a spare takes the rank of a stage that dies.

multiworld run --replicas 3 --spares 1 examples/pipeline_parallel_spare.py /tmp/stages

Kill any process. The other stages keep their processes and ranks. No other process has the dead
stage's weights, so all stages go back to the latest checkpoint.
"""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import multiworld as mw

STAGES, MICROBATCHES, BATCH_SIZE, WIDTH = 3, 4, 64, 32


def make_layers(stage: int) -> nn.Module:
    torch.manual_seed(stage)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def global_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH_SIZE, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(-1).sin()


def last_saved(folder: Path) -> int:
    """The step of the latest checkpoint that every stage has written, or -1."""
    return max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=-1)


def train(folder: Path, steps: int, every: int, device: torch.device) -> nn.Module:
    # With `min_size`, a regroup waits until spares have filled every gap, so no stage moves.
    world = mw.join_world("pipeline", keep_ranks=True, min_size=STAGES, max_size=STAGES)
    layers = make_layers(world.rank).to(device)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.5, momentum=0.9)

    def state() -> dict[str, Any]:
        return {f"stage{world.rank}": list(get_state_dict(layers, optimizer))}

    def resume() -> int:
        start = torch.tensor(last_saved(folder))
        dist.all_reduce(start, dist.ReduceOp.MAX)
        optimizer.zero_grad()
        if start < 0:
            mw.checkpoint.save(state(), world, checkpoint_id=folder / "0")
            return 0
        mw.checkpoint.load(saved := state(), world, checkpoint_id=folder / str(int(start)))
        weights, moments = saved[f"stage{world.rank}"]
        set_state_dict(layers, optimizer, model_state_dict=weights, optim_state_dict=moments)
        return int(start)

    def run_from(start: int) -> None:
        # A schedule that has run cannot be kept: it exchanges shapes only in its first step.
        stage = PipelineStage(layers, world.rank, STAGES, device)
        schedule = Schedule1F1B(stage, MICROBATCHES, nn.functional.mse_loss)
        for step in range(start, steps):
            inputs, targets = (each.to(device) for each in global_batch(step))
            losses: list[torch.Tensor] = []
            optimizer.zero_grad()
            schedule.step(*([inputs] if stage.is_first else []), target=targets, losses=losses)
            optimizer.step()
            if (step + 1) % every == 0 or step + 1 == steps:
                world.synchronize()  # On GPUs, a failed transfer may show only here.
                mw.checkpoint.save(state(), world, checkpoint_id=folder / str(step + 1))
                if losses:
                    print(f"step {step + 1}  loss {sum(losses) / MICROBATCHES:.4f}", flush=True)

    with world.as_default():  # Torch's pipelining consults the default group.
        while last_saved(folder) < steps:
            with contextlib.suppress(mw.BrokenWorldError):
                if error := world.error:
                    print(error, flush=True)
                    world.regroup()
                run_from(resume())
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints; every stage must reach it")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--every", type=int, default=100, help="the steps between checkpoints")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    train(arguments.folder, arguments.steps, arguments.every, device)


if __name__ == "__main__":
    main()
