"""Deaths, aborts, errors and mismatches, and their effect on other worlds of the process."""

import gc
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from gpu_checks import same, total
from torch.multiprocessing.reductions import StorageWeakRef

import multiworld as mw
from multiworld._extension import C

from gpu.engine.helpers import (
    BRIEF,
    LONG,
    batch,
    data,
    failure_of,
    gpu,
    is_torn_down,
    ones,
    reduce_async,
    transfer,
    warm,
    works,
)
from gpu.support import nccl_threads
from harness import Flags, blame, broken_by, die, free_address, freeze, results, until

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(("fault", "cause"), [(die, "exited"), (freeze, "silent")])
def test_a_kill_or_freeze_in_mid_collective_is_never_a_success(gpus, fault, cause):
    running = Flags(2)

    def main(world, device):
        warm(world)
        if world.rank == 2:
            running.wait()
            fault()
        work = reduce_async(world, tensor := data(world.rank, 9))
        result = work.get_future_result()
        until(lambda: gpu["kernels"] == 1)
        running.set(world.rank)
        until(is_torn_down)
        assert tensor.view(torch.uint8).eq(0x5A).all(), "the event has fired over garbage"
        assert work.is_completed()
        assert result.wait() != 0
        waits = (work.wait, work.get_future().wait, world.synchronize, reduce_async(world).wait)
        return {failure_of(work), *(blame(broken_by(wait)) for wait in waits)}

    members = gpus.start_world(main, 3, heartbeat_timeout=2)
    assert results(members[:2]) == [{(cause, (2,))}] * 2


@pytest.mark.parametrize("collective", [True, False])
def test_a_kernel_that_ends_cleanly_over_a_peers_garbage_is_no_success(gpus, collective):
    fed = Flags()

    def main(world, device):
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
            work.wait()
            assert tensor[0] > 1e9
            with pytest.raises(TimeoutError):
                work.wait(BRIEF)
            assert not work.is_completed()
            fed.set()
        else:
            fed.wait()
            world.abort()
        return failure_of(work)

    assert gpus.run_world(main, 2) == [("aborted", (1,))] * 2


@pytest.mark.parametrize("fault", ["abort", "network_error"])
def test_a_teardown_waits_for_other_worlds_without_blocking_them(gpus, fault):
    address = free_address()
    checked = Flags()

    def main(rank, device):
        doomed, waiting, busy = (mw.create_world(n, rank, 2, address) for n in "abc")
        works(doomed)
        warm(waiting)
        works(busy)
        if rank == 1:
            until(lambda: doomed.error)
            reduce_async(busy).wait(LONG)
            reduce_async(mw.create_world("d", rank, 2, address)).wait(LONG)
            checked.wait()
            return transfer(waiting, data(1, 5)).wait(LONG)

        receive = transfer(waiting, tensor := ones(5))
        stuck = reduce_async(doomed)
        until(lambda: gpu["kernels"] == 2)
        if fault == "abort":
            doomed.abort()
        else:
            gpu["network_error"] = 1
        assert failure_of(stuck) == ("aborted" if fault == "abort" else "nccl", (0,))
        assert fault == "abort" or "perhaps for another world" in str(doomed.error)
        doomed.destroy()
        until(lambda: gpu["kernels"] == 1)
        reduce_async(busy).wait(LONG)
        reduce_async(mw.create_world("d", rank, 2, address)).wait(LONG)
        assert (gpu["aborts_begun"], gpu["communicators"], gpu["blocked_calls"]) == (1, 5, 0)
        checked.set()
        receive.wait(LONG)
        same(tensor, data(1, 5))
        return until(lambda: gpu["communicators"] == 4)

    gpus.run_ranks(main, 2)


def test_an_abort_needs_no_thread_that_cuda_has_blocked(gpus):
    def main(world, device):
        warm(world)
        if world.rank == 1:
            return until(lambda: world.error).cause
        work = reduce_async(world)
        until(lambda: gpu["kernels"] == 1)
        gpu["context_locked"] = 1
        until(lambda: gpu["blocked_calls"])
        world.abort()
        return failure_of(work)[0]

    assert gpus.run_world(main, 2) == ["aborted"] * 2


def test_a_timeout_needs_no_thread_that_cuda_has_blocked(gpus):
    def main(world, device):
        warm(world)
        if world.rank == 0:
            world._backend._set_default_timeout(10 * BRIEF)
            reduce_async(world)
            gpu["context_locked"] = 1
            until(lambda: gpu["blocked_calls"])
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2) == [("timeout", (1,))] * 2


@pytest.mark.parametrize("nonblocking", "01")
def test_an_abort_releases_a_launch_that_is_stuck_inside_nccl(gpus, monkeypatch, nonblocking):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", nonblocking)

    def main(world, device):
        warm(world)
        if world.rank == 1:
            return until(lambda: world.error).cause
        reduce_async(world)
        until(lambda: gpu["kernels"] == 1)
        gpu["hold_enqueue"] = 1
        threading.Timer(0.2, world.abort).start()
        cause, _ = failure_of(reduce_async(world))
        until(is_torn_down)
        return cause

    assert gpus.run_world(main, 2) == ["aborted"] * 2


@pytest.mark.parametrize("stage", ["id exchange", "init", "first broadcast"])
@pytest.mark.parametrize("ignored", [False, True], ids=["abort honoured", "abort ignored"])
def test_connecting_blocks_no_caller_and_can_be_aborted(gpus, stage, ignored):
    address = free_address()

    def main(rank, device):
        slow, other = (mw.create_world(name, rank, 2, address) for name in "ab")
        works(other)
        gpu["hold_init"] = stage == "init"
        if stage == "first broadcast":
            works(slow)
        groups = gpu["calls.ncclBroadcast"]
        if rank == 0:
            work = dist.broadcast(ones(1), 0, slow.group, async_op=True)
            until(lambda: stage != "first broadcast" or gpu["calls.ncclBroadcast"] > groups)
        elif stage == "init":
            dist.broadcast(ones(1), 0, slow.group, async_op=True)
        until(lambda: gpu["communicators_made"] == (1 if stage == "id exchange" else 2))
        works(other)
        dist.barrier(other.group)
        if rank == 0:
            assert not work.is_completed()
            gpu["ignore_abort"] = ignored
            slow.abort()
            assert blame(broken_by(work.wait)) == ("aborted", (0,))
            assert blame(broken_by(work.get_future().wait)) == ("aborted", (0,))
            gpu["ignore_abort"] = 0
        until(lambda: slow.error and gpu["communicators"] == 1)
        works(other)

    gpus.run_ranks(main, 2)


@pytest.mark.parametrize(
    ("knob", "words"),
    [
        ("network_error", "network error"),
        ("refuse_calls", "invalid argument"),
        ("cuda_failed", "illegal memory access"),
        ("fail_init", "NCCL_NVLS_ENABLE=0"),
    ],
)
def test_an_error_of_nccl_or_cuda_breaks_the_world_everywhere(gpus, knob, words):
    def main(world, device):
        if knob != "fail_init":
            warm(world)
        tensor = data(world.rank, 9)
        torch.cuda.synchronize()
        gpu[knob] = world.rank
        work = reduce_async(world, tensor)
        assert blame(error := until(lambda: world.error)) == ("nccl", (1,))
        assert words in str(error)
        gpu[knob] = 0
        assert failure_of(work) == ("nccl", (1,))
        until(is_torn_down)

    gpus.run_world(main, 2)


def test_the_watchdog_finds_an_error_on_an_idle_world(gpus):
    def main(world, device):
        warm(world)
        gpu["network_error"] = world.rank
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2) == [("nccl", (1,))] * 2


def test_a_deadline_names_the_late_rank_with_nobody_waiting(gpus):
    called = Flags()

    def main(world, device):
        warm(world)
        if world.rank == 2:
            reduce_async(world, ones(1))
            called.set()
        if world.rank == 0:
            called.wait()
            options = dist.AllreduceOptions()
            options.timeout = BRIEF
            world.group.allreduce([ones(1)], options)
        error = until(lambda: world.error)
        assert "all_reduce(float32[1], SUM) over NCCL timed out" in str(error)
        return blame(error)

    assert gpus.run_world(main, 3) == [("timeout", (1,))] * 3


def test_a_receive_times_out(gpus):
    def main(world, device):
        if world.rank == 0:
            broken_by(dist.recv, ones(1), 1, world.group)
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2, timeout=0.2) == [("timeout", (1,))] * 2


def _batch(world):
    tensors = [ones(4), ones(4)]
    if world.rank == 0:
        return world.group.allreduce_coalesced(tensors)
    first = reduce_async(world, tensors[0])
    reduce_async(world, tensors[1])
    return first


MISMATCHES = {
    "in a batch of 2": _batch,
    "float32[5]": lambda w: reduce_async(w, ones(4 + w.rank)),
    "int32[4]": lambda w: reduce_async(w, ones(4, dtype=torch.int32 if w.rank else None)),
    "root=1": lambda w: dist.broadcast(ones(4), w.rank, w.group, True),
    "uneven blocks": lambda w: dist.all_gather(
        [ones(1), ones(1 + w.rank)], ones(1 + w.rank), w.group, True
    ),
    "with a factor": lambda w: dist.all_reduce(
        ones(4), dist._make_nccl_premul_sum(2.0) if w.rank else dist.ReduceOp.SUM, w.group, True
    ),
    "send(float32[5]": lambda w: transfer(w, ones(4 + w.rank)),
    "tag=1": lambda w: transfer(w, ones(4), w.rank),
    "rank 1 sends rank 0 1 more elements": lambda w: dist.all_to_all(
        [ones(1), ones(1)], [ones(1 + w.rank), ones(1)], w.group, True
    ),
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_calls_that_differ_break_the_world(gpus, words):
    def main(world, device):
        warm(world)
        assert failure_of(MISMATCHES[words](world)) == ("mismatch", (0, 1))
        assert words in str(world.error)

    gpus.run_world(main, 2)


MADE_OF_TRANSFERS = {
    "all_to_all": lambda w, own, each: dist.all_to_all(each, [own, own], w.group, True),
    "gather": lambda w, own, each: dist.gather(own, None if w.rank else each, 0, w.group, True),
    "scatter": lambda w, own, each: dist.scatter(own, each if w.rank else None, 1, w.group, True),
}


@pytest.mark.parametrize("name", MADE_OF_TRANSFERS)
@pytest.mark.parametrize("early", [0, 1], ids=["receive first", "send first"])
@pytest.mark.parametrize("batched", [False, True], ids=["single", "batched"])
def test_a_transfer_that_crosses_a_collective_does_not_swap_data_with_it(
    gpus, name, early, batched
):
    def main(world, device):
        blocks, message = list(ones(2, 4)), data(world.rank, 4)
        operation = dist.isend if world.rank else dist.irecv, message, 1 - world.rank
        calls = [
            lambda: MADE_OF_TRANSFERS[name](world, ones(4), blocks),
            lambda: batch(world, operation) if batched else transfer(world, message),
        ]
        first, _ = [call() for call in (calls[::-1] if world.rank == early else calls)]
        if not batched:  # A single transfer has its own communicator.
            world.synchronize()
            return same(message, data(1, 4))
        if world.rank == 0:
            assert failure_of(first) == ("mismatch", (0, 1))
        assert "after a gather, scatter or all_to_all" in str(until(lambda: world.error))
        return None

    gpus.run_world(main, 2)


@pytest.mark.parametrize(
    ("wrong", "ranks", "words"),
    [
        ({(4, 2): -1}, (2, 4), "rank 4 sends rank 2 1 fewer elements"),
        ({(1, 3): 1, (3, 2): -1}, (0, 1, 2, 3, 4), "several blocks differ"),
    ],
)
def test_split_sizes_that_differ_far_from_the_root(gpus, wrong, ranks, words):
    def main(world, device):
        sent = [2 + wrong.get((world.rank, peer), 0) for peer in range(5)]
        work = dist.all_to_all_single(ones(10), ones(sum(sent)), None, sent, world.group, True)
        assert failure_of(work) == ("mismatch", ranks)
        assert words in str(world.error)

    gpus.run_world(main, 5)


def test_a_mismatch_between_two_others_fails_every_rank(gpus):
    def main(world, device):
        op = dist.ReduceOp.MAX if world.rank == 2 else dist.ReduceOp.SUM
        cause, ranks = failure_of(dist.all_reduce(ones(1), op, world.group, True))
        assert cause == "mismatch"
        assert 2 in ranks

    gpus.run_world(main, 4)


@pytest.mark.parametrize("formed", [True, False])
def test_an_operation_that_needs_a_departed_member_breaks_the_world(gpus, formed):
    def main(world, device):
        if formed:
            warm(world)
        if world.rank == 1:
            return world.destroy()
        until(lambda: world.departed)
        assert world.error is None
        assert failure_of(reduce_async(world)) == ("left", (1,))
        return None

    gpus.run_world(main, 2)


@pytest.mark.parametrize(
    ("hosts", "batched", "environment", "fails"),
    [
        ("aba", True, {}, True),
        ("aba", False, {}, False),
        ("aba", True, {"NCCL_PXN_DISABLE": "1"}, False),
        ("aab", True, {}, False),
        ("abc", True, {}, False),
    ],
)
def test_a_departure_fails_the_transfers_that_nccl_may_relay_through_the_leaver(
    gpus, hosts, batched, environment, fails
):
    address = free_address()

    def main(rank, device):
        os.environ.update(environment, NCCL_HOSTID=hosts[rank])
        works(world := mw.create_world("w", rank, 3, address))
        if rank == 2:
            return world.destroy()
        until(lambda: world.departed)
        tensor = data(rank, 5)
        operation = dist.isend if rank else dist.irecv, tensor, 1 - rank
        work = batch(world, operation) if batched else transfer(world, tensor)
        if fails:
            assert failure_of(work) == ("left", (2,))
            return None
        work.wait(LONG)
        return same(tensor, data(1, 5))

    gpus.run_ranks(main, 3)


def test_leaving_with_a_pending_receive_needs_no_peer(gpus):
    def main(world, device):
        warm(world)
        if world.rank == 1:
            until(lambda: world.departed)
            assert world.error is None
            return
        storage = StorageWeakRef((tensor := ones(5)).untyped_storage())
        work = dist.irecv(tensor, 1, world.group)
        world.destroy()
        assert failure_of(work) == ("left", (0,))
        del work, tensor
        gc.collect()  # The error's traceback holds the work.
        until(lambda: is_torn_down() and storage.expired())

    gpus.run_world(main, 2)


def test_synchronize_reports_a_collective_that_leaving_has_aborted(gpus):
    def main(world, device):
        warm(world)
        if world.rank == 1:
            until(lambda: world.departed)
            return
        work = dist.all_reduce(ones(5), group=world.group, async_op=True)
        world.destroy()
        assert failure_of(work) == ("left", (0,))  # So the operation is no longer pending.
        with pytest.raises(mw.BrokenWorldError) as raised:
            world.synchronize()
        assert (raised.value.cause, raised.value.ranks) == ("left", (0,))

    gpus.run_world(main, 2)


def test_the_end_of_the_interpreter_releases_a_pending_kernel(gpus):
    def main(world, device):
        warm(world)
        if world.rank == 1:
            return until(lambda: world.departed), world.error
        work = dist.irecv(ones(5), 1, world.group)
        until(lambda: gpu["kernels"] == 1)
        C.stop_nccl()
        until(is_torn_down)
        return work.is_completed()

    assert gpus.run_world(main, 2) == [False, ((0,), None)]


def test_ctrl_c_ends_a_wait_and_harms_nothing(gpus):
    interrupted = Flags()

    def main(world, device):
        if world.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work = reduce_async(world, tensor := data(0, 9))
            interrupt = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                interrupt.start() or work.wait()
            interrupted.set()
        else:
            interrupted.wait()
            work = reduce_async(world, tensor := data(1, 9))
        work.wait(LONG)
        same(tensor, total(world, 9))

    gpus.run_world(main, 2)


def test_aborts_at_any_moment_leave_nothing_behind(gpus):
    address = free_address()

    def main(rank, device):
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
        until(lambda: is_torn_down() and len(nccl_threads()) == 2)
        streams = gpu["streams"]
        with mw.create_world("last", rank, 2, address) as world:
            warm(world)
        until(lambda: is_torn_down() and gpu["streams"] == streams)
        dist.barrier(keeper.group)

    gpus.run_ranks(main, 2)
