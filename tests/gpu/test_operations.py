"""Healthy worlds on real GPUs."""

import datetime
import os
import traceback

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from harness import blame, broken_by, free_address

CYCLES = 100_000_000  # Some tens of milliseconds, in which the host runs ahead.


def stream_order(world, device):
    """Inputs that are still being made, on a side stream, and memory that is reused at once."""
    count = 1 << 20
    source = data(world.rank, count, device)
    output = torch.empty(count * world.size, device=device)
    dist.all_reduce(source.clone(), group=world.group)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        work = dist.all_gather_into_tensor(output, source.clone(), world.group, async_op=True)
        torch.full_like(source, -1)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        same(output.clone(), torch.cat([data(rank, count) for rank in range(world.size)]))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        future = dist.all_reduce(source.clone(), group=world.group, async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] + 1).wait(), total(world, count) + 1)


CHECKS = [*gpu_checks.ALL, stream_order]


@pytest.fixture(scope="module", params=[(2, "auto"), (4, "auto"), (2, "host")], ids=str)
def problems(request, run_apart):
    """Starting CUDA is slow, so one set of processes runs all the checks, each in a new world."""
    size, transport = request.param
    address = free_address()

    def main(rank, device):
        found = {}
        keeper = mw.create_world("keeper", rank, size, address)
        for check in CHECKS:
            name = check.__name__
            with mw.create_world(
                name, rank, size, address, transport=transport, timeout=20
            ) as world:
                try:
                    check(world, device)
                    world.synchronize()
                    assert world.device == device
                except Exception:
                    found[name] = f"rank {rank}: {traceback.format_exc()}"
                    world.abort("a check failed")
                dist.barrier(keeper.group)
        return found

    return run_apart(main, size, patience=100)


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_against_a_reference(problems, name):
    reports = [found[name] for found in problems if name in found]
    assert not reports, "\n".join(reports)


def test_device_id_with_groups_a_mesh_and_fsdp(gpus):
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=3, device_id=device)
        assert mw.world_of().device == device
        pair = dist.new_group([0, 2])
        if rank != 1:
            gpu_checks.futures(mw.world_of(pair), device)
        gpu_checks.fsdp(mw.world_of(), device)
        dist.barrier()
        dist.destroy_process_group()
        gpus = range(torch.cuda.device_count())
        assert [i for i in gpus if torch._C._cuda_hasPrimaryContext(i)] == [device.index]

    gpus.run_ranks(main, 3)


def test_refusals(gpus):
    address = free_address()

    def main(rank, device):
        os.environ.pop("NCCL_HOSTID", None)
        with pytest.raises(ValueError, match="does not exist"):
            mw.create_world("none", rank, 2, address, device=torch.cuda.device_count())

        alone = mw.create_world("alone", 0, 1, dist.HashStore(), device=device)
        tensor = torch.ones(4, device=device)
        dist.all_reduce(tensor, group=alone.group, async_op=True).wait(datetime.timedelta(0, 30))
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor.add_(1)
            with pytest.raises(ValueError, match="CUDA graph"):
                dist.all_reduce(tensor, group=alone.group)
        if torch.cuda.device_count() > 1:
            with pytest.raises(ValueError, match="is bound to"):
                dist.all_reduce(tensor.to(1 - device.index), group=alone.group)
        assert alone.error is None

        world = mw.create_world("shared", rank, 2, address)
        error = broken_by(dist.all_reduce, torch.ones(1, device="cuda:0"), group=world.group)
        assert "same GPU" in str(error)
        return blame(error)

    assert gpus.run_ranks(main, 2) == [("nccl", (0, 1))] * 2
