"""Groups and meshes that are bound to a device, and worlds that overlap."""

import copy

import gpu_checks
import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import multiworld as mw

from gpu.support import contexts
from harness import free_address


def with_device_id(gpus, function, size):
    """Runs `function(rank, device)` in a default group that is bound to the device."""
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=size, device_id=device)
        assert mw.world_of().device == device
        function(rank, device)
        dist.barrier()
        dist.destroy_process_group()
        assert contexts() == {device.index}

    gpus.run_ranks(main, size)


def sum_of_global_ranks(group, device):
    dist.all_reduce(tensor := torch.tensor([dist.get_rank()], device=device), group=group)
    return tensor.item()


def test_device_id_with_groups_a_mesh_and_fsdp(gpus):
    def main(rank, device):
        pair = dist.new_group([0, 2])
        if rank in (0, 2):
            assert mw.world_of(pair).device == device
            gpu_checks.futures(mw.world_of(pair), device)
        gpu_checks.fsdp(mw.world_of(), device)
        columns, rows = init_device_mesh("cuda", (2, 2)).get_all_groups()
        assert sum_of_global_ranks(columns, device) == [2, 4][rank % 2]
        assert sum_of_global_ranks(rows, device) == [1, 5][rank // 2]

    with_device_id(gpus, main, 4)


def test_split_group_with_device_id(gpus):
    def main(rank, device):
        half = dist.split_group(split_ranks=[[0, 3], [1, 2]])
        assert mw.world_of(half).device == device
        assert sum_of_global_ranks(half, device) == 3
        three = dist.split_group(split_ranks=[[1, 2, 3]])
        if rank == 0:
            assert not isinstance(three, dist.ProcessGroup)
            return
        assert sum_of_global_ranks(three, device) == 6
        dist.broadcast(tensor := data(rank, 9, device), src=3, group=three)
        same(tensor, data(3, 9))

    with_device_id(gpus, main, 4)


def train_with_fsdp_over_tensor_parallel(world, mesh, device):
    model, _, _ = gpu_checks.training_problem(world, device)
    inputs = torch.randn(8, 8).to(device, torch.float64)
    reference = gpu_checks.trained(copy.deepcopy(model), inputs)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    gpu_checks.trained(model, inputs.chunk(2)[mesh.get_local_rank("dp")])
    assert model[0].weight.to_local().shape == (4, 8)
    gathered = [parameter.full_tensor() for parameter in model.parameters()]
    torch.testing.assert_close(gathered, list(reference.parameters()))


def test_fsdp_over_tensor_parallel_with_device_id(gpus):
    def main(rank, device):
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        train_with_fsdp_over_tensor_parallel(mw.world_of(), mesh, device)
        assert sum_of_global_ranks(mesh._flatten().get_group(), device) == 6

    with_device_id(gpus, main, 4)


def test_a_worlds_mesh_makes_its_device_the_current_one(gpus):
    address = free_address()

    def main(rank, device):
        world = mw.create_world("test", rank, 4, address, device=device)
        mesh = world.mesh("cuda", (2, 2), ("dp", "tp"))
        rows = distribute_tensor(data(0, 8), mesh, [Shard(0), Shard(0)], src_data_rank=None)
        assert rows.to_local().device == device
        same(rows.full_tensor(), data(0, 8))
        with world.as_default():
            train_with_fsdp_over_tensor_parallel(world, mesh, device)
        world.synchronize()
        assert contexts() == {device.index}

    gpus.run_ranks(main, 4, set_device=False)


@pytest.mark.parametrize("chosen_by", ["set_device", "device=", "the first tensor"])
def test_overlapping_worlds_make_no_context_on_another_device(gpus, chosen_by):
    """With enough GPUs, process 1 has cuda:2, as rank 0 of one world and rank 1 of another."""
    address = free_address()
    layouts = {"a": [1, 2], "b": [0, 1], "c": [2, 0, 1]}

    def main(process, device):
        options = {"device": device} if chosen_by == "device=" else {}
        worlds = [
            mw.create_world(name, members.index(process), len(members), address, **options)
            for name, members in layouts.items()
            if process in members
        ]
        for world in worlds:
            group, members = world.group, layouts[world.name]
            dist.barrier(group)
            dist.all_gather_object(found := [None] * world.size, process, group)
            assert found == members
            dist.all_reduce(tensor := data(world.rank, 9, device), group=group)
            same(tensor, total(world, 9))
            gpu_checks.transfers(world, device)
            # In torch 2.11 any CUDA future creates a context on the current device, whatever the
            # backend.
            if chosen_by == "set_device" or torch.__version__ >= "2.14":
                gpu_checks.futures(world, device)
            dist.broadcast_object_list(box := [process], group=group, group_src=1, device=device)
            assert box == [members[1]]
            dist.barrier(group, device_ids=[device.index])
            world.synchronize()
            assert world.device == device
        for world in worlds:
            dist.barrier(world.group)
            world.destroy()
        assert contexts() == {device.index}

    gpus.run_ranks(main, 3, set_device=chosen_by == "set_device")
