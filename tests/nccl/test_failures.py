"""Deaths, aborts, errors and mismatches, and the worlds beside them."""

import datetime
import gc
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total
from torch.multiprocessing.reductions import StorageWeakRef

import multiworld as mw
from multiworld._extension import C

from harness import Flags, blame, broken_by, die, free_address, freeze, results, until

BRIEF = datetime.timedelta(milliseconds=200)
LONG = datetime.timedelta(seconds=50)


def warm(world):
    """Forms the communicator, and connects ranks 0 and 1 both ways."""
    dist.all_reduce(torch.ones(1), group=world.group)
    for source in (0, 1) if world.rank < 2 else ():
        (dist.send if world.rank == source else dist.recv)(
            torch.ones(1), 1 - world.rank, world.group
        )
    world.synchronize()
    dist.barrier(world.group)


def reduce_async(world, tensor=None):
    tensor = data(world.rank, 9) if tensor is None else tensor
    return dist.all_reduce(tensor, group=world.group, async_op=True)


def verdict(work):
    return blame(broken_by(work.wait, LONG))


def is_torn_down(gpu):
    return gpu["communicators"] == gpu["streams"] == gpu["events"] == 0


@pytest.mark.parametrize(("end", "cause"), [(die, "exited"), (freeze, "silent")])
def test_a_silent_end_in_mid_collective_is_never_a_success(gpus, end, cause):
    running = Flags(2)

    def main(world, gpu):
        warm(world)
        if world.rank == 2:
            running.wait()
            end()
        work = reduce_async(world, tensor := data(world.rank, 9))
        result = work.get_future_result()
        until(lambda: gpu["kernels"] == 1)
        running.set(world.rank)
        until(lambda: is_torn_down(gpu))
        assert tensor.view(torch.uint8).eq(0x5A).all(), "the event has fired over garbage"
        assert work.is_completed()
        assert result.wait() != 0
        waits = (work.wait, work.get_future().wait, world.synchronize, reduce_async(world).wait)
        return {verdict(work), *(blame(broken_by(wait)) for wait in waits)}

    members = gpus.start_world(main, 3, heartbeat_timeout=2)
    assert results(members[:2]) == [{(cause, (2,))}] * 2


@pytest.mark.parametrize("collective", [True, False])
def test_a_kernel_that_ends_cleanly_over_a_peers_garbage_is_no_success(gpus, collective):
    fed = Flags()

    def main(world, gpu):
        warm(world)
        gpu["feed_garbage"] = world.rank
        ended = gpu["kernels_ended"]
        tensor = data(world.rank, 9)
        if collective:
            work = reduce_async(world, tensor)
        else:
            work = (dist.isend if world.rank else dist.irecv)(tensor, 1 - world.rank, world.group)
        if world.rank == 0:
            until(lambda: gpu["kernels_ended"] > ended)
            assert tensor[0] > 1e9
            with pytest.raises(TimeoutError):
                work.wait(BRIEF)
            assert not work.is_completed()
            fed.set()
        else:
            fed.wait()
            world.abort()
        return verdict(work)

    assert gpus.run_world(main, 2) == [("aborted", (1,))] * 2


@pytest.mark.parametrize("trouble", ["abort", "network_error"])
def test_a_teardown_that_blocks_behind_another_world_holds_up_nobody(gpus, trouble):
    address = free_address()
    checked = Flags()

    def main(rank, gpu):
        doomed, waiting, busy = worlds = [mw.create_world(n, rank, 2, address) for n in "abc"]
        for world in worlds:
            warm(world)
        if rank == 1:
            until(lambda: doomed.error)
            reduce_async(busy).wait(LONG)
            reduce_async(mw.create_world("d", rank, 2, address)).wait(LONG)
            checked.wait()
            dist.send(data(1, 5), 0, waiting.group)
            return

        receive = dist.irecv(tensor := torch.empty(5), 1, waiting.group)
        stuck = reduce_async(doomed)
        until(lambda: gpu["kernels"] == 2)
        if trouble == "abort":
            doomed.abort()
        else:
            gpu["network_error"] = 1
        assert verdict(stuck) == ("aborted" if trouble == "abort" else "nccl", (0,))
        assert trouble == "abort" or "network error (said the imitation)" in str(doomed.error)
        doomed.destroy()
        reduce_async(busy).wait(LONG)
        reduce_async(mw.create_world("d", rank, 2, address)).wait(LONG)
        assert (gpu["aborts_begun"], gpu["communicators"]) == (1, 4), "the abort is still blocked"
        checked.set()
        receive.wait(LONG)
        same(tensor, data(1, 5))
        until(lambda: gpu["communicators"] == 3)

    gpus.run_ranks(main, 2)


def test_an_abort_needs_no_thread_that_cuda_has_blocked(gpus):
    def main(world, gpu):
        warm(world)
        if world.rank == 1:
            return until(lambda: world.error).cause
        work = reduce_async(world)
        until(lambda: gpu["kernels"] == 1)
        gpu["context_locked"] = 1
        until(lambda: gpu["blocked_calls"])
        world.abort()
        return verdict(work)[0]

    assert gpus.run_world(main, 2) == ["aborted"] * 2


@pytest.mark.parametrize("stage", ["introduction", "init", "first send"])
def test_connecting_blocks_no_caller_and_can_be_aborted(gpus, stage):
    address = free_address()

    def main(rank, gpu):
        slow, other = (mw.create_world(name, rank, 2, address) for name in "ab")
        warm(other)
        gpu["hold_init"] = stage == "init"
        if stage == "first send":
            reduce_async(slow).wait(LONG)
        if rank == 0:
            work = dist.isend(torch.ones(1), 1, slow.group)
            future = work.get_future()
        elif stage == "init":
            reduce_async(slow)
        until(lambda: gpu["communicators_made"] == (1 if stage == "introduction" else 2))
        reduce_async(other).wait(LONG)
        dist.barrier(other.group)
        if rank == 0:
            assert not work.is_completed()
            assert not future.done()
            slow.abort()
            assert blame(broken_by(work.wait)) == blame(broken_by(future.wait)) == ("aborted", (0,))
        until(lambda: slow.error and gpu["communicators"] == 1 and gpu["streams"] == 2)
        reduce_async(other).wait(LONG)

    gpus.run_ranks(main, 2)


@pytest.mark.parametrize(
    ("knob", "words"),
    [
        ("network_error", "network error"),
        ("refuse_calls", "invalid argument"),
        ("cuda_failed", "illegal memory access"),
        ("fail_init", "NCCL did not start on rank 1"),
    ],
)
def test_an_error_of_nccl_or_cuda_breaks_the_world_everywhere(gpus, knob, words):
    def main(world, gpu):
        if knob != "fail_init":
            warm(world)
        gpu[knob] = world.rank
        assert verdict(reduce_async(world)) == ("nccl", (1,))
        assert words in str(world.error)
        until(lambda: is_torn_down(gpu))

    gpus.run_world(main, 2)


def test_the_poller_finds_an_error_on_an_idle_world(gpus):
    def main(world, gpu):
        warm(world)
        gpu["network_error"] = world.rank
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2) == [("nccl", (1,))] * 2


def test_a_deadline_names_the_late_rank_with_nobody_waiting(gpus):
    def main(world, gpu):
        warm(world)
        if world.rank != 1:
            options = dist.AllreduceOptions()
            options.timeout = BRIEF
            world.group.allreduce([torch.ones(1)], options)
        error = until(lambda: world.error)
        assert "all_reduce(float32[1], SUM) over NCCL timed out" in str(error)
        return blame(error)

    assert gpus.run_world(main, 3) == [("timeout", (1,))] * 3


def test_a_receive_times_out(gpus):
    def main(world, gpu):
        if world.rank == 0:
            broken_by(dist.recv, torch.ones(1), 1, world.group)
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2, timeout=0.2) == [("timeout", (1,))] * 2


def _transfer(world, tensor, tag=0):
    return (dist.isend if world.rank else dist.irecv)(tensor, 1 - world.rank, world.group, tag)


def _gather(world):
    if world.rank == 0:
        return dist.all_gather_into_tensor(torch.ones(2), torch.ones(1), world.group, True)
    return dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1), world.group, True)


def _batch(world):
    tensors = [torch.ones(4), torch.ones(4)]
    if world.rank == 0:
        return world.group.allreduce_coalesced(tensors)
    first = reduce_async(world, tensors[0])
    reduce_async(world, tensors[1])
    return first


MISMATCHES = {
    "in a batch of 2": _batch,
    "float32[5]": lambda w: reduce_async(w, torch.ones(4 + w.rank)),
    "int32[4]": lambda w: reduce_async(w, torch.ones(4, dtype=torch.int32 if w.rank else None)),
    "root=1": lambda w: dist.broadcast(torch.ones(4), w.rank, w.group, True),
    "flat tensor": _gather,
    "send(float32[5]": lambda w: _transfer(w, torch.ones(4 + w.rank)),
    "tag=1": lambda w: _transfer(w, torch.ones(4), w.rank),
    "to send 2 elements": lambda w: dist.all_to_all(
        [torch.ones(1), torch.ones(1)], [torch.ones(1 + w.rank), torch.ones(1)], w.group, True
    ),
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_calls_that_differ_break_the_world(gpus, words):
    def main(world, gpu):
        warm(world)
        assert verdict(MISMATCHES[words](world)) == ("mismatch", (0, 1))
        assert words in str(world.error)

    gpus.run_world(main, 2)


MADE_OF_TRANSFERS = {
    "all_to_all": lambda w, own, each: dist.all_to_all(each, [own, own], w.group, True),
    "gather": lambda w, own, each: dist.gather(own, None if w.rank else each, 0, w.group, True),
    "scatter": lambda w, own, each: dist.scatter(own, each if w.rank else None, 1, w.group, True),
}


@pytest.mark.parametrize("name", MADE_OF_TRANSFERS)
@pytest.mark.parametrize("early", [0, 1], ids=["receive first", "send first"])
def test_a_transfer_that_crosses_a_collective_does_not_swap_data_with_it(gpus, name, early):
    def main(world, gpu):
        warm(world)
        calls = [
            lambda: MADE_OF_TRANSFERS[name](world, torch.ones(4), list(torch.ones(2, 4))),
            lambda: _transfer(world, torch.zeros(4)),
        ]
        first, _ = [call() for call in (calls[::-1] if world.rank == early else calls)]
        if world.rank == 0:
            assert verdict(first) == ("mismatch", (0, 1))
        assert f"{name}(float32" in str(until(lambda: world.error))

    gpus.run_world(main, 2)


def test_a_mismatch_between_two_others_fails_every_rank(gpus):
    def main(world, gpu):
        op = dist.ReduceOp.MAX if world.rank == 2 else dist.ReduceOp.SUM
        cause, ranks = verdict(dist.all_reduce(torch.ones(1), op, world.group, True))
        assert cause == "mismatch"
        assert 2 in ranks

    gpus.run_world(main, 4)


@pytest.mark.parametrize("formed", [True, False])
def test_an_operation_that_needs_a_departed_member_breaks_the_world(gpus, formed):
    def main(world, gpu):
        if formed:
            warm(world)
        if world.rank == 1:
            return world.destroy()
        until(lambda: world.departed)
        assert world.error is None
        assert verdict(reduce_async(world)) == ("left", (1,))
        return None

    gpus.run_world(main, 2)


def test_leaving_with_a_pending_receive_needs_no_peer(gpus):
    def main(world, gpu):
        warm(world)
        if world.rank == 1:
            until(lambda: world.departed)
            assert world.error is None
            return
        storage = StorageWeakRef((tensor := torch.ones(5)).untyped_storage())
        work = dist.irecv(tensor, 1, world.group)
        world.destroy()
        assert verdict(work) == ("left", (0,))
        del work, tensor
        gc.collect()  # The error's traceback holds the work.
        until(lambda: is_torn_down(gpu) and storage.expired())

    gpus.run_world(main, 2)


def test_the_end_of_the_interpreter_releases_a_pending_kernel(gpus):
    def main(world, gpu):
        warm(world)
        if world.rank == 1:
            return until(lambda: world.departed), world.error
        work = dist.irecv(torch.ones(5), 1, world.group)
        until(lambda: gpu["kernels"] == 1)
        C.stop_nccl()
        until(lambda: is_torn_down(gpu))
        return work.is_completed()

    assert gpus.run_world(main, 2) == [False, ((0,), None)]


def test_ctrl_c_ends_a_wait_and_harms_nothing(gpus):
    interrupted = Flags()

    def main(world, gpu):
        if world.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work = reduce_async(world, tensor := data(0, 9))
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                work.wait()
            interrupted.set()
        else:
            interrupted.wait()
            work = reduce_async(world, tensor := data(1, 9))
        work.wait(LONG)
        same(tensor, total(world, 9))

    gpus.run_world(main, 2)


def test_aborts_at_any_moment_leave_nothing_behind(gpus):
    address = free_address()

    def main(rank, gpu):
        keeper = mw.create_world("keeper", rank, 2, address)
        for cycle in range(30):
            with mw.create_world(f"w{cycle}", rank, 2, address) as world:
                if rank == cycle % 2:
                    threading.Timer(cycle / 1000, world.abort).start()
                issued = []
                while world.error is None and len(issued) < 200:
                    issued.append((reduce_async(world, tensor := data(rank, 9)), tensor))
                    if len(issued) % 4 == 0:
                        issued[-1][0].get_future_result().wait()
                until(lambda: world.error)
                for work, tensor in issued:
                    if work.get_future_result().wait() == 0:
                        same(tensor, total(keeper, 9))
        until(lambda: is_torn_down(gpu) and gpu.threads() == ["mw-nccl-poller"])
        dist.barrier(keeper.group)

    gpus.run_ranks(main, 2)
