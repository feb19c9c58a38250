"""Operations that a live member never matches."""

import datetime

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import COUNT, LONG, VIRTUAL, in_background, reduce_async, warm
from harness import Flags, blame, broken_by, free_address, until

BRIEF = datetime.timedelta(seconds=1)


def batched(transfer, world, tensor):
    [work] = dist.batch_isend_irecv([dist.P2POp(transfer, tensor, 1, world.group)])
    return work


CALLS = {
    "all_reduce": reduce_async,
    "broadcast": lambda world, tensor: dist.broadcast(tensor, 1, world.group, async_op=True),
    "recv": lambda world, tensor: dist.irecv(tensor, 1, world.group),
    "send": lambda world, tensor: dist.isend(tensor, 1, world.group),
    "batched recv": lambda world, tensor: batched(dist.irecv, world, tensor),
}


@pytest.mark.parametrize("connected", [True, False], ids=["connected", "connecting"])
@pytest.mark.parametrize("call", CALLS)
def test_a_timeout_names_the_late_rank_and_releases_the_stream(gpus, call, connected):
    def main(world, device):
        tensor = data(world.rank, COUNT, device)
        if connected:
            warm(world, device)
        if world.rank == 0:
            world.group._get_backend(device)._set_default_timeout(BRIEF)

            def issue_and_wait():
                CALLS[call](world, tensor).wait()
                world.synchronize()

            assert blame(broken_by(issue_and_wait)) == ("timeout", (1,))
            torch.cuda.current_stream().synchronize()
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2) == [("timeout", (1,))] * 2


def test_a_wait_that_times_out_leaves_the_operation_pending(gpus):
    gave_up = Flags()

    def main(world, device):
        warm(world, device)
        tensor = data(world.rank, COUNT, device)
        if world.rank == 1:
            gave_up.wait()
        work = reduce_async(world, tensor)
        if world.rank == 0:
            for wait in (work.wait, world.synchronize):
                with pytest.raises(TimeoutError):
                    wait(BRIEF / 10)
            assert not work.is_completed()
            gave_up.set()
        work.wait(LONG)
        same(tensor, total(world, COUNT))

    gpus.run_world(main, 2)


@pytest.mark.parametrize("wait", [torch.cuda.empty_cache, torch.cuda.synchronize])
def test_a_timeout_fires_while_another_thread_waits_in_cuda(gpus, finding, wait):
    def main(world, device):
        warm(world, device)
        if world.rank == 1:
            return blame(until(lambda: world.error, 20)), None
        tensor = data(0, COUNT, device)
        torch.empty(64 << 20, dtype=torch.uint8, device=device)  # For empty_cache() to free.
        world.group._get_backend(device)._set_default_timeout(BRIEF)
        (work := reduce_async(world, tensor)).wait()
        was_blocked = in_background(device, lambda: (wait(), world.error is not None)[1])
        until(lambda: world.error, 20)
        return blame(broken_by(work.wait, LONG)), was_blocked.result(20)

    (own, was_blocked), (other, _) = gpus.run_world(main, 2)
    assert own == other == ("timeout", (1,))
    assert was_blocked or not VIRTUAL
    finding(f"the call {'waited' if was_blocked else 'did not wait'} for the stuck kernel")


def test_device_id_gives_up_on_a_member_that_never_connects(gpus):
    address = f"tcp://{free_address()}"
    started, ended = Flags(3), Flags(2)

    def main(rank, device):
        def init(**extra):
            options = mw.Options(join_timeout=8)
            dist.init_process_group(
                "multiworld", address, None, 3, rank, None, "", options, **extra
            )

        started.barrier(rank)
        if rank == 2:
            init()
            return ended.wait()
        error = broken_by(init, device_id=device)
        ended.set(rank)
        assert "rank 2" in str(error)
        return blame(error)

    assert gpus.run_ranks(main, 3, hang_timeout=30) == [("timeout", (2,))] * 2 + [None]
