"""Checkpoints of CUDA DTensors, saved by three ranks and loaded by two."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import multiworld as mw

from gpu.support import CYCLES
from harness import free_address

WEIGHTS = torch.arange(35.0).reshape(7, 5)


def state_on(world, factor):
    mesh = world.mesh("cuda")
    placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
    state = {
        name: distribute_tensor(WEIGHTS, mesh, [placement], src_data_rank=None)
        for name, placement in placements.items()
    }
    state["plain"] = WEIGHTS.cuda()
    torch.cuda._sleep(CYCLES)  # The values are still being computed when a save begins.
    return {name: tensor * factor for name, tensor in state.items()}


def join(library, rank, size, address, device):
    """Returns the world and a lookup for the library's functions. Torch's need a default group."""
    if library == "multiworld":
        world = mw.create_world("test", rank, size, address)
        return world, lambda name: functools.partial(getattr(mw.checkpoint, name), world=world)
    dist.init_process_group("multiworld", f"tcp://{address}", None, size, rank, device_id=device)
    return mw.world_of(), lambda name: getattr(dcp, name)


@pytest.mark.parametrize(("saver", "loader"), [("multiworld", "torch"), ("torch", "multiworld")])
def test_save_async_save_and_load_at_another_size(gpus, tmp_path, saver, loader):
    addresses = free_address(), free_address()

    def save(rank, device):
        world, function = join(saver, rank, 3, addresses[0], device)
        function("save")(state_on(world, 2), checkpoint_id=tmp_path / "2")
        # Torch's own async_save copies ahead on its thread, which makes a context on cuda:0.
        options = {"per_thread_copy_ahead": 0} if saver == "torch" else {}
        writer = dcp.FileSystemWriter(tmp_path / "3", **options)
        saving = function("async_save")(state := state_on(world, 3), storage_writer=writer)
        for tensor in state.values():  # Later updates must not reach the checkpoint.
            tensor.add_(1)
        assert torch.equal(state["rows"].full_tensor().cpu(), WEIGHTS * 3 + 1)
        saving.result()
        dist.barrier(world.group)

    def load(rank, device):
        world, function = join(loader, rank, 2, addresses[1], device)
        for factor in (2, 3):
            function("load")(state := state_on(world, 0), checkpoint_id=tmp_path / str(factor))
            for name, tensor in state.items():
                full = tensor if name == "plain" else tensor.full_tensor()
                assert full.device == device
                assert torch.equal(full.cpu(), WEIGHTS * factor), name
        dist.barrier(world.group)

    gpus.run_ranks(save, 3)
    gpus.run_ranks(load, 2)


def test_a_checkpoint_uses_the_worlds_device_and_not_the_current_one(gpus, tmp_path):
    """Torch's writer waits only for the current device's stream before it writes its copies."""
    address = free_address()

    def main(rank, device):
        world = mw.create_world("test", rank, 2, address, device=device)
        for name in ("save", "async_save"):
            weights = WEIGHTS.to(device)
            with torch.cuda.device(device):
                torch.cuda._sleep(CYCLES)
            state = {str(rank): weights * 2}
            saving = getattr(mw.checkpoint, name)(state, world, checkpoint_id=tmp_path / name)
            if name == "async_save":
                saving.result()
            mw.checkpoint.load({str(1 - rank): weights}, world, checkpoint_id=tmp_path / name)
            assert torch.equal(weights.cpu(), WEIGHTS * 2)

    gpus.run_ranks(main, 2, set_device=False)
