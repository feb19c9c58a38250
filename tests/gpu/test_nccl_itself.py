"""Checks the engine's assumptions about NCCL by calling NCCL directly.

Assertions cover behaviour that the engine relies on. Findings record behaviour that it handles
either way.
"""

import ctypes
import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist

from multiworld._extension import C

from gpu.support import eventually, in_background
from harness import Flags, die, free_address, until

SUCCESS, IN_PROGRESS = 0, 7
FLOAT32, SUM, SHRINK_ABORT = 7, 0, 1
UNSET = -(2**31)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_uint) for name in ("magic", "version")),
        *((name, ctypes.c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
        ("netName", ctypes.c_char_p),
    )


class SharedId:
    """Carries one unique id from rank 0 to the others."""

    def __init__(self):
        self.id = multiprocessing.RawValue(UniqueId)
        self.ready = Flags()


class Comm:
    def __init__(self, shared_id, rank, size, blocking=False, connect=True):
        self.nccl = ctypes.CDLL(C.load_nccl()[0])
        self.stream = torch.cuda.Stream()
        self.tensor = torch.ones(1024, device="cuda")
        torch.cuda.synchronize()
        if rank == 0:
            assert self.nccl.ncclGetUniqueId(ctypes.byref(shared_id.id)) == SUCCESS
            shared_id.ready.set()
        shared_id.ready.wait()
        self.handle = ctypes.c_void_p()
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, blocking, UNSET, UNSET, UNSET)
        self._arguments = ctypes.byref(self.handle), size, shared_id.id, rank, ctypes.byref(config)
        if connect:
            self.init()
            self.all_reduce().synchronize()

    def init(self):
        self.wait_for(self.nccl.ncclCommInitRankConfig(*self._arguments))

    def state(self):
        state = ctypes.c_int()
        assert self.nccl.ncclCommGetAsyncError(self.handle, ctypes.byref(state)) == SUCCESS
        return state.value

    def wait_for(self, result):
        while result == IN_PROGRESS:
            result = self.state()
        if result != SUCCESS:
            raise RuntimeError(f"NCCL's error {result}")

    def _launch(self, function, buffers, last):
        pointers = [ctypes.c_void_p(self.tensor.data_ptr())] * buffers
        count, stream = ctypes.c_size_t(len(self.tensor)), ctypes.c_void_p(self.stream.cuda_stream)
        self.wait_for(function(*pointers, count, FLOAT32, last, self.handle, stream))
        return self.stream.record_event()

    def all_reduce(self):
        return self._launch(self.nccl.ncclAllReduce, 2, SUM)

    def transfer(self, rank):
        """From rank 1 to rank 0."""
        return self._launch(self.nccl.ncclSend if rank else self.nccl.ncclRecv, 1, 1 - rank)

    def abort(self):
        self.nccl.ncclCommAbort(self.handle)

    def revoke(self):
        self.wait_for(self.nccl.ncclCommRevoke(self.handle, 0))


def test_two_ranks_can_share_a_gpu_under_torchs_backend(gpus, gpu_count):
    """`make test-gpu` runs this first. It does not involve multiworld."""
    if gpu_count >= 4:
        pytest.skip("every rank has a GPU of its own")
    address, started = f"tcp://{free_address()}", Flags(2)

    def main(rank, _):
        tensor = torch.ones(1024, device="cuda:0")
        started.barrier(rank)
        dist.init_process_group("nccl", address, rank=rank, world_size=2)
        dist.all_reduce(tensor)
        total = tensor.cpu().unique().tolist()
        dist.destroy_process_group()
        return total

    members = gpus.start_ranks(main, 2, sockets=True, check=False, set_device=False)
    started.wait()  # Do not time the first CUDA start on a machine, which is slow.
    assert gpus.results(members, hang_timeout=20) == [[2.0]] * 2


@pytest.mark.hardware
@pytest.mark.parametrize("call", ["send", "all_reduce", "init"])
def test_an_abort_releases_a_thread_that_is_connecting(gpus, finding, call):
    """The engine aborts a blocking communicator inside an open group, which delays the freeing."""
    shared_id, finished = SharedId(), Flags()

    def main(rank, device):
        comm = Comm(shared_id, rank, 2, blocking=True, connect=False)
        if call != "init":
            comm.init()
        if rank == 0:
            return finished.wait()

        def connect():
            comm.nccl.ncclGroupStart()
            comm.transfer(1) if call == "send" else getattr(comm, call)()
            return comm.nccl.ncclGroupEnd()

        blocked = in_background(device, connect)
        until(lambda: comm.handle.value)
        if eventually(blocked.done, 2):
            finished.set()
            return f"the call returned {blocked.result()} without waiting for the peer"
        assert comm.nccl.ncclGroupStart() == SUCCESS
        assert comm.nccl.ncclCommAbort(comm.handle) == SUCCESS
        assert eventually(blocked.done, 10), "the thread is still inside NCCL"
        result = comm.nccl.ncclGroupEnd()
        finished.set()
        return f"the call returned {blocked.result()}, and the abort's group {result}"

    finding(gpus.run_ranks(main, 2, hang_timeout=30)[1])


@pytest.mark.hardware
@pytest.mark.parametrize("how", ["abort_in_an_open_group", "abort", "revoke"])
def test_stopping_one_communicator_while_another_receives(gpus, finding, how):
    """The engine keeps the abort's group open, so only then must other launches go on."""
    shared_ids = [SharedId() for _ in range(3)]
    checked, finished = Flags(), Flags()

    def stop(comm):
        if how != "abort_in_an_open_group":
            return getattr(comm, how)()
        comm.nccl.ncclGroupStart()
        comm.abort()
        checked.wait()
        return comm.nccl.ncclGroupEnd()

    def main(rank, device):
        doomed, waiting, busy = (Comm(shared_id, rank, 2) for shared_id in shared_ids)
        waiting.transfer(rank).synchronize()
        if rank == 1:
            summed = busy.all_reduce()
            eventually(checked.is_set, 15)  # A blocked teardown may hold up every call to CUDA.
            waiting.transfer(rank).synchronize()
            summed.synchronize()
            finished.wait()
            return doomed.abort()

        received, stuck = waiting.transfer(rank), doomed.all_reduce()
        stopper = in_background(device, lambda: stop(doomed))
        returned = eventually(stopper.done, 3)
        until(stuck.query)
        until(busy.all_reduce().query)
        went_on = not received.query()
        checked.set()
        received.synchronize()
        stopper.result()
        finished.set()
        return returned, went_on, doomed.tensor.unique().tolist()[:4]

    returned, went_on, output = gpus.run_ranks(main, 2)[0]
    finding(f"beside the receive: it had returned: {returned}; other launches went on: {went_on}")
    finding(f"the end event fired, over {output}; the sum would have been [4.0]")
    assert went_on or how != "abort_in_an_open_group"


@pytest.mark.hardware
def test_shrinking_after_a_remote_error(gpus, finding):
    shared_id, launched = SharedId(), Flags()

    def main(rank, device):
        comm = Comm(shared_id, rank, 2)
        if rank == 1:
            launched.wait()
            die()
        stuck = comm.all_reduce()
        launched.set()
        error = until(comm.state, 30)
        assert comm.state() == error, "the error sticks"
        child, dead = ctypes.c_void_p(), (ctypes.c_int * 1)(1)
        shrink = comm.nccl.ncclCommShrink
        result = shrink(comm.handle, dead, 1, ctypes.byref(child), None, SHRINK_ABORT)
        eventually(in_background(device, comm.abort).done, 20)
        assert stuck.query()
        return error, result

    [(error, result)] = gpus.results(gpus.start_ranks(main, 2, sockets=True)[:1])
    finding(f"after error {error}, ncclCommShrink returned {result} (0 and 7 are acceptance)")


@pytest.mark.hardware
def test_the_cost_of_nonblocking_mode(gpus, finding):
    shared_ids, finished = [SharedId(), SharedId()], Flags(2)

    def main(rank, device):
        costs = []
        for shared_id, blocking in zip(shared_ids, (True, False), strict=True):
            comm = Comm(shared_id, rank, 2, blocking)
            start = time.perf_counter()
            for _ in range(100):
                last = comm.all_reduce()
            costs.append((time.perf_counter() - start) * 1e4)
            last.synchronize()
            assert comm.tensor.cpu().eq(2.0**101).all()
        finished.barrier(rank)  # A kernel can end before NCCL's proxy has sent its last data.
        return costs

    blocking, nonblocking = gpus.run_ranks(main, 2)[0]
    finding(f"a launch took {blocking:.0f} us in blocking mode and {nonblocking:.0f} us without")
