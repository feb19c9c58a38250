"""Devices, libraries and arguments that must be refused before NCCL sees them."""

import concurrent.futures
import io
import logging
import os
import threading

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import doctor
from multiworld._extension import C

from gpu.engine.helpers import batch, data, gpu, ones, reduce_async, works
from gpu.support import nccl_threads
from harness import Flags, blame, broken_by, free_address, until

pytestmark = pytest.mark.virtual


def test_bad_arguments_leave_the_world_healthy(gpus):
    def main(world, device):
        group, two, peer = world.group, ones(2), 1 - world.rank
        with pytest.raises(TypeError, match=r'NCCL has no ReduceOp.BXOR for int32.*"host"'):
            dist.all_reduce(two.int(), dist.ReduceOp.BXOR, group)
        with pytest.raises(TypeError, match="AVG has no meaning for bool"):
            dist.all_reduce(two.bool(), dist.ReduceOp.AVG, group)
        with pytest.raises(ValueError, match="needs 4 elements"):
            dist.all_gather_into_tensor(ones(3), two, group)
        with pytest.raises(ValueError, match="any source"):
            dist.recv(two, group=group)
        with pytest.raises(ValueError, match="send to itself"):
            group.send([two], world.rank, 0)
        with pytest.raises(ValueError, match="reserved"):
            group.send([two], peer, -(2**31))
        with pytest.raises(ValueError, match="one device"):
            dist.all_gather([two, torch.ones(2, device="meta")], two, group)

        # Torch never ends a batch in which a call has raised.
        group._start_coalescing(device)
        group.send([two], peer, 0)
        with pytest.raises(ValueError, match="must be a rank"):
            group.send([two], 2, 0)
        assert gpu["groups"] == 0
        works(world)

    gpus.run_world(main, 2)


@pytest.mark.parametrize("route", ["auto", "host"])
def test_the_first_tensor_binds_the_device(gpus, route):
    def main(world, device):
        assert world.device is None
        works(world)
        with pytest.raises(ValueError, match=f"bound to {device} and cannot use cuda:0"):
            reduce_async(world, torch.ones(1, device="cuda:0"))
        works(world)

    gpus.run_world(main, 2, transport=route, check=False)


def test_two_members_on_one_gpu(gpus):
    def main(world, device):
        torch.cuda.set_device(min(device.index, 2))
        error = broken_by(works, world)
        assert blame(error) == ("nccl", (1, 2))
        assert "torch.cuda.set_device" in str(error)
        assert str(error).endswith("[rank 1 is '{}', rank 2 is '{}']".format(*error.labels))
        assert 'transport="host"' in str(error)
        assert gpu["communicators_made"] == 0

    gpus.run_world(main, 3, check=False)


@pytest.mark.parametrize("route", ["auto", "host"])
def test_members_may_share_a_gpu_through_the_host_or_as_other_hosts(gpus, route):
    def main(world, device):
        torch.cuda.set_device(1)
        if route == "auto":
            os.environ["NCCL_HOSTID"] = f"host{world.rank}"
        elif world.rank == 2:
            # This rank uses a CPU tensor.
            return dist.all_reduce(data(2, 9).cpu(), group=world.group)
        return works(world)

    gpus.run_world(main, 3, transport=route, check=False)


def test_versions_that_differ(gpus):
    def main(world, device):
        gpu["version"] = 22809 + 98 * world.rank
        error = broken_by(works, world)
        assert blame(error) == ("nccl", (0, 1))
        assert "rank 0 has NCCL 2.28.9 but rank 1 has 2.29.7. Install the same" in str(error)

    gpus.run_world(main, 2)


@pytest.mark.parametrize(
    ("library", "words"),
    [("old", r"2\.27\.3 .* too old"), ("/no/such.so", "cannot load"), ("libm.so.6", "lacks nccl")],
)
def test_an_unusable_library_is_refused(gpus, library, words):
    def main(world, device):
        if world.rank == 1:
            if library == "old":
                gpu["version"] = 22703
            else:
                os.environ["MULTIWORLD_NCCL_LIBRARY"] = library
        with pytest.raises(RuntimeError, match=f"{words}.*nvidia-nccl-cu12"):
            works(world)
        return blame(world.error)

    assert gpus.run_world(main, 2) == [("nccl", (1,))] * 2


def test_an_eager_connection_forms_the_communicator_before_it_returns(gpus):
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=3, device_id=device)
        assert (gpu["communicators"], gpu["kernels_ended"], mw.world_of().device) == (1, 0, device)
        works(mw.world_of())

    gpus.run_ranks(main, 3)


def test_an_eager_connection_gives_up_on_an_nccl_that_hangs(gpus):
    address, started = free_address(), Flags(2)

    def main(rank, device):
        gpu["hold_init"] = 1
        started.barrier(rank)
        world = mw.create_world("w", rank, 2, address, join_timeout=8)
        error = broken_by(world._backend.eager_connect_single_device, device)
        assert error.cause == "timeout"
        assert "every member came" in str(error)
        assert "NCCL_NVLS_ENABLE=0" in str(error)

    gpus.run_ranks(main, 2)


def test_a_long_wait_for_a_peer_is_explained(gpus):
    address, warned = free_address(), Flags()
    expected = ["which needs every member", "needs rank 1 to receive", "all its peers have made"]

    def main(rank, device):
        eager, single, batched = (mw.create_world(name, rank, 2, address) for name in "abc")
        if rank == 1:
            return warned.wait()
        logging.getLogger("multiworld").addHandler(logging.StreamHandler(log := io.StringIO()))
        dist.isend(ones(1), 1, single.group)
        batch(batched, (dist.isend, ones(1), 1))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            connecting = pool.submit(eager._backend.eager_connect_single_device, device)
            try:
                until(lambda: all(words in log.getvalue() for words in expected), 40)
            finally:
                eager.abort()
            broken_by(connecting.result)
        return warned.set()

    gpus.run_ranks(main, 2)


def test_the_doctor_warns_of_multicast_slots(gpu_count, monkeypatch):
    assert any("NCCL_NVLS_ENABLE is not 0" in text for text in doctor._warnings()) == (
        gpu_count > 2
    )
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "0")
    assert not any("NVLS" in text for text in doctor._warnings())


def test_a_member_that_never_connects_may_leave(gpus):
    connecting = Flags()

    def main(world, device):
        if world.rank == 1:
            connecting.wait()
            return world.destroy()
        world._backend.bind(device.index)
        world._backend.connect(False)
        connecting.set()
        until(lambda: world.departed and "mw-nccl-launch" not in nccl_threads())
        assert world.error is None
        return None

    gpus.run_world(main, 2)


def test_a_forked_child_leaves_its_parents_communicator_alone(gpus):
    def main(world, device):
        works(world)
        tensor = ones(1)
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(RuntimeError, match="forked"):
                    reduce_async(world, tensor)
                C.stop_nccl()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        works(world)

    gpus.run_world(main, 2)


def test_an_eager_connection_holds_up_no_other_thread(gpus):
    def main(world, device):
        gpu["hold_init"] = 1
        threading.Timer(0.2, gpu.__setitem__, ("hold_init", 0)).start()
        world._backend.eager_connect_single_device(device)
        works(world)

    gpus.run_world(main, 2)
