"""mw.checkpoint with failures and unusual storage. test_sharding.py checks the saved data."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp

import multiworld as mw


def test_a_save_that_fails_on_one_member_fails_on_all(tmp_path):
    class FullDisk(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            raise OSError("the disk is full")

    def member(world):
        writer = (FullDisk if world.rank == 1 else dcp.FileSystemWriter)(tmp_path)
        with pytest.raises((OSError, RuntimeError), match="the disk is full"):
            mw.checkpoint.save({"x": torch.ones(2)}, world, storage_writer=writer)
        with pytest.raises((ValueError, RuntimeError), match="checkpoint_id"):
            mw.checkpoint.save({}, world, checkpoint_id=tmp_path if world.rank else None)
        assert world.error is None

    mw.testing.run_ranks(member, 2)
    assert not (tmp_path / ".metadata").exists()


def test_a_load_that_fails_on_one_member_fails_on_all(tmp_path):
    class FailsToLoad(torch.nn.Linear):
        def load_state_dict(self, state):
            raise KeyError("not mine")

    def member(world):
        with pytest.raises(FileNotFoundError, match=r"nowhere/\.metadata"):
            mw.checkpoint.load({}, world, checkpoint_id=tmp_path / "nowhere")
        state = {"model": (FailsToLoad if world.rank == 1 else torch.nn.Linear)(2, 2)}
        mw.checkpoint.save(state, world, checkpoint_id=tmp_path)
        with pytest.raises((KeyError, RuntimeError), match="not mine"):
            mw.checkpoint.load(state, world, checkpoint_id=tmp_path)
        assert world.error is None

    mw.testing.run_ranks(member, 2)


def test_storage_with_the_older_signatures(tmp_path):
    class Writer(dcp.FileSystemWriter):
        def set_up_storage_writer(self, is_coordinator):
            super().set_up_storage_writer(is_coordinator)

    class Reader(dcp.FileSystemReader):
        def set_up_storage_reader(self, metadata, is_coordinator):
            super().set_up_storage_reader(metadata, is_coordinator)

    def member(world):
        own = {str(world.rank): torch.tensor(world.rank + 1)}
        mw.checkpoint.save(own, world, storage_writer=Writer(tmp_path))
        other = {str(1 - world.rank): (tensor := torch.tensor(0))}
        mw.checkpoint.load(other, world, storage_reader=Reader(tmp_path))
        return tensor.item()

    assert mw.testing.run_ranks(member, 2) == [2, 1]


def test_a_background_save_may_outlast_the_timeout_of_its_world(tmp_path):
    class SlowDisk(dcp.FileSystemWriter):
        def finish(self, metadata, results):
            time.sleep(3)
            super().finish(metadata, results)

    def member(world):
        state = {"x": torch.ones(2)}
        metadata = mw.checkpoint.async_save(state, world, storage_writer=SlowDisk(tmp_path))
        assert list(metadata.result().state_dict_metadata) == ["x"]
        dist.barrier(world.group)

    mw.testing.run_ranks(member, 2, timeout=2)
