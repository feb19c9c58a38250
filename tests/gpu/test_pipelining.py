"""torch.distributed.pipelining against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import multiworld as mw

from harness import free_address

STAGES, MICROBATCHES = 3, 4


@pytest.mark.parametrize("setting", ["default", "device_id", "create_world"])
def test_gpipe_and_1f1b(gpus, setting):
    address = free_address()

    def main(rank, device):
        if setting == "create_world":
            world = mw.create_world("test", rank, STAGES, address)
            with world.as_default():
                return run_schedules(world, device)
        bound = device if setting == "device_id" else None
        dist.init_process_group(
            "multiworld", f"tcp://{address}", None, STAGES, rank, device_id=bound
        )
        return run_schedules(mw.world_of(), device)

    gpus.run_ranks(main, STAGES)


def run_schedules(world, device):
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh()) for _ in range(STAGES)]
    reference = torch.nn.Sequential(*layers).to(device, torch.float64)
    inputs, target = torch.randn(2, 8, 6).to(device, torch.float64)
    initial, loss = copy.deepcopy(reference[world.rank]), torch.nn.MSELoss()
    loss(expected := reference(inputs), target).backward()

    for kind in (ScheduleGPipe, Schedule1F1B):
        own = copy.deepcopy(initial)
        stage = PipelineStage(own, world.rank, STAGES, device, group=world.group)
        schedule = kind(stage, MICROBATCHES, loss)
        for _ in range(2):  # The first step also infers shapes and connects.
            own.zero_grad()
            output = schedule.step(*[inputs][: world.rank == 0], target=target)
            world.synchronize()
            torch.testing.assert_close(own[0].weight.grad, reference[world.rank][0].weight.grad)
            if world.rank == STAGES - 1:
                torch.testing.assert_close(output, expected)
    dist.barrier(world.group)
