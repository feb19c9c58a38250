"""Devices, libraries and arguments that must be refused before NCCL sees them."""

import copy
import os
import threading

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw
from multiworld._extension import C

from harness import Flags, blame, broken_by, free_address, until


def works(world):
    dist.all_reduce(tensor := data(world.rank, 9), group=world.group)
    world.synchronize()
    same(tensor, total(world, 9))


def test_bad_arguments_leave_the_world_healthy(gpus):
    def main(world, gpu):
        group, ones, peer = world.group, torch.ones(2), 1 - world.rank
        with pytest.raises(TypeError, match=r'NCCL has no ReduceOp.BXOR for int32.*"host"'):
            dist.all_reduce(ones.int(), dist.ReduceOp.BXOR, group)
        with pytest.raises(TypeError, match="AVG has no meaning for bool"):
            dist.all_reduce(ones.bool(), dist.ReduceOp.AVG, group)
        with pytest.raises(ValueError, match="needs 4 elements"):
            dist.all_gather_into_tensor(torch.ones(3), ones, group)
        with pytest.raises(ValueError, match="any source"):
            dist.recv(ones, group=group)
        with pytest.raises(ValueError, match="send to itself"):
            group.send([ones], world.rank, 0)
        with pytest.raises(ValueError, match="reserved"):
            group.send([ones], peer, -(2**31))
        with pytest.raises(ValueError, match="one device"):
            dist.all_gather([ones, torch.ones(2, device="meta")], ones, group)

        # Torch never ends a batch in which a call has raised.
        group._start_coalescing(torch.device("cpu"))
        group.send([ones], peer, 0)
        with pytest.raises(ValueError, match="must be a rank"):
            group.send([ones], 2, 0)
        assert gpu["groups"] == 0
        works(world)

    gpus.run_world(main, 2)


def test_graph_capture_is_refused(gpus):
    def main(world, gpu):
        work = dist.all_reduce(torch.ones(1), group=world.group, async_op=True)
        gpu["capturing"] = 1
        for action in (lambda: works(world), work.wait):
            with pytest.raises(ValueError, match="CUDA graph"):
                action()
        gpu["capturing"] = 0
        works(world)

    gpus.run_world(main, 2)


def test_polling_spoils_neither_a_capture_nor_the_world(gpus):
    def main(world, gpu):
        works(world)
        gpu["hold_kernels"] = 1
        work = dist.all_reduce(torch.ones(1), group=world.group, async_op=True)
        until(lambda: gpu["kernels"] == 1)
        gpu["capturing"] = 1
        assert not any(work.is_completed() for _ in range(100))
        gpu["capturing"] = gpu["hold_kernels"] = 0
        works(world)

    gpus.run_world(main, 2)


@pytest.mark.parametrize("route", ["auto", "host"])
def test_the_first_tensor_binds_the_device(gpus, route):
    def main(world, gpu):
        assert world.device is None
        works(world)
        own = gpu.device
        gpu.set_device(7)
        with pytest.raises(ValueError, match=f"bound to cuda:{own} and cannot use cuda:7"):
            works(world)
        gpu.set_device(own)
        works(world)

    gpus.run_world(main, 2, transport=route)


def test_a_member_keeps_its_device_under_another_rank(gpus):
    address = free_address()

    def main(rank, gpu):
        for name, place in (("a", rank), ("b", 2 - rank)):
            works(world := mw.create_world(name, place, 3, address))
            assert world.device.index == gpu.device

    gpus.run_ranks(main, 3)


def test_two_members_on_one_gpu(gpus):
    def main(world, gpu):
        gpu.set_device(min(gpu.device, 2))
        error = broken_by(works, world)
        assert blame(error) == ("nccl", (1, 2))
        assert "torch.cuda.set_device" in str(error)
        assert 'transport="host"' in str(error)
        assert gpu["communicators_made"] == 0

    gpus.run_world(main, 3)


@pytest.mark.parametrize("route", ["auto", "host"])
def test_members_may_share_a_gpu_through_the_host_or_as_other_hosts(gpus, route):
    def main(world, gpu):
        gpu.set_device(1)
        if route == "auto":
            os.environ["NCCL_HOSTID"] = f"host{world.rank}"
        elif world.rank == 2:
            C.imitate_gpu(False)  # This member has no GPU at all.
        works(world)

    gpus.run_world(main, 3, transport=route)


def test_versions_that_differ(gpus):
    def main(world, gpu):
        gpu["version"] = 22809 + 98 * world.rank
        error = broken_by(works, world)
        assert blame(error) == ("nccl", (0, 1))
        assert "rank 0 has NCCL 2.28.9 but rank 1 has 2.29.7. Install the same" in str(error)

    gpus.run_world(main, 2)


@pytest.mark.parametrize(
    ("library", "words"),
    [("old", r"2\.27\.3 .* too old"), ("/no/such.so", "cannot load"), ("libm.so.6", "lacks nccl")],
)
def test_a_library_that_will_not_do(gpus, library, words):
    def main(world, gpu):
        if world.rank == 1:
            if library == "old":
                gpu["version"] = 22703
            else:
                os.environ["MULTIWORLD_NCCL_LIBRARY"] = library
        with pytest.raises(RuntimeError, match=f"{words}.*nvidia-nccl-cu12"):
            works(world)
        return blame(world.error)

    assert gpus.run_world(main, 2) == [("nccl", (1,))] * 2


def test_an_eager_connection_and_the_groups_after_it(gpus):
    address = free_address()

    def main(rank, gpu):
        dist.init_process_group("multiworld", f"tcp://{address}", rank=rank, world_size=3)
        # What device_id= does, which torch accepts only where it has a real accelerator.
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        assert backend.supports_splitting
        with pytest.raises(ValueError, match="cuda:8 does not exist"):
            backend.eager_connect_single_device(torch.device("cuda", 8))
        backend.eager_connect_single_device(device := torch.device("cuda", gpu.device))
        assert (gpu["communicators"], gpu["groups"], mw.world_of().device) == (1, 0, device)
        backend.perform_nocolor_split(device)
        pair = dist.new_group([0, 2])
        if rank != 1:
            works(mw.world_of(pair))
        works(mw.world_of())

    gpus.run_ranks(main, 3)


def test_a_split_of_a_group_with_a_device(gpus):
    """With device_id=, this is how a DeviceMesh of several dimensions makes its groups."""
    address = free_address()

    def main(rank, gpu):
        dist.init_process_group("multiworld", f"tcp://{address}", rank=rank, world_size=4)
        whole, device = dist.group.WORLD, torch.device("cuda", gpu.device)
        (backend := whole._get_backend(device)).eager_connect_single_device(device)
        for ranks in ([rank & 2, rank | 1], [rank & 1, rank | 2]):
            # What dist.split_group does, which from 2.13 on needs a real accelerator.
            options = copy.deepcopy(backend.options)
            part = whole.split_group(ranks, opts=options, group_name=str(ranks))
            works(mw.world_of(part))
        dist.barrier(mw.create_world("end", rank, 4, address).group)
        assert gpu["communicators_made"] == 3

    gpus.run_ranks(main, 4)


def test_a_member_that_never_connects_may_leave(gpus):
    left = Flags()

    def main(world, gpu):
        if world.rank == 1:
            until(lambda: world.stats()["transports"])
            world.destroy()
            return left.set()
        world._backend.bind(gpu.device)
        world._backend.connect(False)
        left.wait()
        until(lambda: world.departed and gpu.threads() == ["mw-nccl-poller"])
        assert world.error is None
        return None

    gpus.run_world(main, 2)


def test_a_forked_child_leaves_its_parents_communicator_alone(gpus):
    def main(world, gpu):
        works(world)
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(RuntimeError, match="forked"):
                    works(world)
                C.stop_nccl()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        works(world)

    gpus.run_world(main, 2)


def test_an_eager_connection_holds_up_no_other_thread(gpus):
    def main(world, gpu):
        gpu["hold_init"] = 1
        threading.Timer(0.2, gpu.__setitem__, ("hold_init", 0)).start()
        world._backend.eager_connect_single_device(torch.device("cuda", gpu.device))
        works(world)

    gpus.run_world(main, 2)
