"""Data-parallel training in which each replica is a pipeline of two stages.

multiworld run --replicas 3 --procs-per-replica 2 examples/pipeline_parallel_replicas.py

Kill any process. Its replica drops out, the others repeat the step with its micro-batches, and each
stage of its replacement copies the same stage of a live replica.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import multiworld as mw
from multiworld.training import Replicas

MICROBATCHES, MICROBATCH_SIZE, WIDTH = 16, 4, 32


def make_layers(stage: int) -> nn.Module:
    torch.manual_seed(stage)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def global_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets, with one row for each micro-batch."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(MICROBATCHES, MICROBATCH_SIZE, WIDTH, generator=generator)
    return inputs, inputs.flip(-1).sin()


def train(steps: int, device: torch.device) -> nn.Module:
    dist.init_process_group("multiworld")  # The stages of this replica.
    index, stages = dist.get_rank(), dist.get_world_size()
    layers = make_layers(index).to(device)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.5, momentum=0.9)

    world = mw.join_world(f"stage{index}")  # This stage of every replica.
    replicas = Replicas(world, {"layers": layers, "optimizer": optimizer})
    # The mesh tells `replicas` that the stages commit together and drop out together.
    mesh = replicas.mesh(device.type, (world.size, stages), ("replicate", "stage"))
    ddp = replicas.ddp(layers)

    @functools.cache
    def schedule_for(microbatches: int) -> Schedule1F1B:
        # Given the shapes, torch does not infer them by a pass that only this replica would run.
        shape = MICROBATCH_SIZE, WIDTH
        inputs = torch.empty(shape, device=device, requires_grad=index > 0)
        outputs = torch.empty(shape, device=device, requires_grad=True)
        group = mesh.get_group("stage")
        stage = PipelineStage(ddp, index, stages, device, inputs, outputs, group=group)

        def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            return nn.functional.mse_loss(output, target) / microbatches

        # Torch would divide after DDP's average, and the replicas' divisors may differ.
        return Schedule1F1B(stage, microbatches, loss, scale_grads=False)

    for step in replicas.steps(steps):
        mine = replicas.share(MICROBATCHES)
        inputs, targets = (each[mine].flatten(0, 1).to(device) for each in global_batch(step))
        schedule = schedule_for(mine.stop - mine.start)
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(*([inputs] if index == 0 else []), target=targets, losses=losses)
        if replicas.commit():
            optimizer.step()
            if losses and replicas.rank == 0 and step % 100 == 0:
                print(f"step {step}  replicas {replicas.size}  loss {sum(losses):.4f}", flush=True)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    train(arguments.steps, device)


if __name__ == "__main__":
    main()
