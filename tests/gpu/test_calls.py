"""Healthy worlds on real GPUs. This file runs first, before a hang can use up the time."""

import datetime
import functools
import os
import time
import traceback

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total
from torch.distributed.device_mesh import init_device_mesh

import multiworld as mw

from harness import blame, broken_by, free_address, until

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


def run_checks(checks, size, transport, folder, address, rank, device):
    """Leaves a report per check and rank, which is empty for a pass."""
    keeper = mw.create_world("keeper", rank, size, address)
    for check in checks:
        name, report = check.__name__, ""
        with mw.create_world(name, rank, size, address, transport=transport, timeout=20) as world:
            try:
                check(world, device)
                world.synchronize()
                assert world.device == device
            except Exception:
                report = f"rank {rank}: {traceback.format_exc()}"
                world.abort("a check failed")
            (folder / f"{name}.{rank}").write_text(report)
            dist.barrier(keeper.group)


@pytest.fixture(scope="module", params=[(2, "auto"), (4, "auto"), (2, "host")], ids=str)
def reports(request, run_apart, tmp_path_factory):
    """Starting CUDA is slow, so one set of processes runs all the checks, each in a new world.

    If they hang or crash, a second set goes on after the check that they were in.
    """
    size, transport = request.param
    folder, left = tmp_path_factory.mktemp("reports"), list(CHECKS)
    for _ in range(2):
        main = functools.partial(run_checks, left, size, transport, folder, free_address())
        try:
            run_apart(main, size)
            break
        except pytest.fail.Exception as failure:
            left = [c for c in left if len(list(folder.glob(f"{c.__name__}.*"))) < size]
            culprit, *left = left or CHECKS[-1:]
            (folder / f"{culprit.__name__}.processes").write_text(str(failure))
    return folder


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_against_a_reference(reports, name):
    found = [path.read_text() for path in sorted(reports.glob(f"{name}.*"))]
    assert found, "it did not run: the processes ended twice in earlier checks"
    assert not any(found), "\n".join(found)


def test_a_future_waits_for_no_later_operation(gpus):
    def main(world, device):
        message, summed = data(world.rank, 5, device), data(world.rank, 9, device)
        transfer = dist.isend if world.rank else dist.irecv
        transfer(message, 1 - world.rank, world.group).wait()
        earlier = dist.all_reduce(summed, group=world.group, async_op=True)
        if world.rank == 0:
            until(transfer(message, 1, world.group).get_future().done)
        earlier.get_future().wait()
        dist.barrier(world.group)  # It waits for the current stream.
        if world.rank == 1:
            transfer(message, 0, world.group)
        world.synchronize()
        same(summed, total(world, 9))

    gpus.run_world(main, 2)


def test_a_copied_output_can_be_awaited_on_another_stream_after_the_world_is_gone(gpus):
    def main(world, device):
        tensor, expected = data(world.rank, 12, device), total(world, 12)[::2]
        dist.all_reduce(tensor[::2].clone(), group=world.group)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work = dist.all_reduce(tensor[::2], group=world.group, async_op=True)
            torch.cuda._sleep(20 * CYCLES)
        assert work.get_future_result().wait() == 0
        world.destroy()
        time.sleep(0.3)  # The teardown may be over by then, or be waiting for the device.
        work.wait()
        same(tensor[::2], expected)

    gpus.run_world(main, 2)


def test_device_id_with_groups_a_mesh_and_fsdp(gpus):
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=4, device_id=device)
        assert mw.world_of().device == device
        pair = dist.new_group([0, 2])
        if rank in (0, 2):
            gpu_checks.futures(mw.world_of(pair), device)
        gpu_checks.fsdp(mw.world_of(), device)
        for group in init_device_mesh("cuda", (2, 2)).get_all_groups():
            gpu_checks.futures(mw.world_of(group), device)
        dist.barrier()
        dist.destroy_process_group()
        gpus = range(torch.cuda.device_count())
        assert [i for i in gpus if torch._C._cuda_hasPrimaryContext(i)] == [device.index]

    gpus.run_ranks(main, 4)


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
