"""Every operation against a reference, and the calls that are refused."""

import datetime
import functools
import os
import traceback

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import CYCLES, assert_no_misuse
from harness import blame, broken_by, free_address


def stream_order(world, device):
    """Uses inputs still being computed on a side stream, and memory that is reused at once."""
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
    """Writes one report per check and rank. An empty report means a pass."""
    keeper = mw.create_world("keeper", rank, size, address)
    for check in checks:
        name, report = check.__name__, ""
        with mw.create_world(name, rank, size, address, transport=transport, timeout=20) as world:
            try:
                check(world, device)
                world.synchronize()
                assert world.device == device
                assert_no_misuse()
            except Exception:
                report = f"rank {rank}: {traceback.format_exc()}"
                world.abort("a check failed")
            (folder / f"{name}.{rank}").write_text(report)
            dist.barrier(keeper.group)


@pytest.fixture(scope="module", params=["2-auto", "4-auto", "1-auto", "2-host"])
def reports(request, run_apart, tmp_path_factory):
    """Starting CUDA is slow, so one set of processes runs all the checks, each in a new world.

    If they hang or crash, a second set resumes after the check that was running.
    """
    size, transport = int(request.param[0]), request.param[2:]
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


def test_scaled_reductions_in_a_world_of_one(gpus):
    """With one rank, ncclAvg and PreMulSum of NCCL before 2.29.7 can skip the last elements."""

    def main(world, device):
        source = data(0, 4097, device) + 1
        for op, factor in (dist.ReduceOp.AVG, 1), (dist._make_nccl_premul_sum(0.5), 0.5):
            output = torch.full_like(source, -1)
            dist.reduce_scatter_tensor(output, source, op, world.group)
            same(output, source * factor)
            dist.all_reduce(tensor := source.clone(), op, world.group)
            same(tensor, source * factor)
        same(source, data(0, 4097) + 1)

    gpus.run_world(main, 1)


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
            elsewhere = tensor.to(0 if device.index else 1)
            with pytest.raises(ValueError, match="is bound to"):
                dist.all_reduce(elsewhere, group=alone.group)
        assert alone.error is None

        world = mw.create_world("shared", rank, 2, address)
        error = broken_by(dist.all_reduce, torch.ones(1, device="cuda:0"), group=world.group)
        assert "same GPU" in str(error)
        return blame(error)

    assert gpus.run_ranks(main, 2, check=False) == [("nccl", (0, 1))] * 2
