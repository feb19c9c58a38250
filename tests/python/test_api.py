"""The public API, and its errors for bad arguments."""

import math
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._core import registry

from harness import free_address


def test_a_worlds_attributes(cluster):
    def main(world):
        assert (world.name, world.size, world.epoch, world.device) == ("test", 2, 0, None)
        assert (world.error, world.group.rank(), world.group.size()) == (None, world.rank, 2)
        assert isinstance(world.group, dist.ProcessGroup)
        assert dist.get_backend(world.group) == "multiworld"
        assert mw.worlds() == [mw.get_world("test")] == [mw.world_of(world.group)] == [world]
        assert repr(world) == f"<World 'test': rank {world.rank} of 2, epoch 0, healthy>"
        with pytest.raises(KeyError, match=r"no world 'other'.*\['test'\]"):
            mw.get_world("other")
        with pytest.raises(ValueError, match="has not destroyed its world 'test'"):
            mw.create_world("test", 0, 1, dist.HashStore())

        dist.barrier(world.group)
        world.destroy()
        world.destroy()
        assert (mw.worlds(), world.error) == ([], None)
        with pytest.raises(mw.BrokenWorldError, match="this member has left"):
            dist.barrier(world.group)
        return world.members

    first, second = cluster.run_world(main, 2, timeout=timedelta(minutes=1))
    assert first == second
    assert len(set(first)) == 2


def test_errors_subclass_torchs_and_survive_pickling():
    assert issubclass(mw.EvictedError, mw.RegroupError)
    for kind in (mw.BrokenWorldError, mw.JoinError, mw.RegroupError):
        assert issubclass(kind, dist.DistBackendError)
    error = pickle.loads(pickle.dumps(mw.BrokenWorldError("text", "w", 3, (1, 2), "silent")))
    assert (type(error).__module__, str(error)) == ("multiworld", "text")
    assert (error.world, error.epoch, error.ranks, error.cause) == ("w", 3, (1, 2), "silent")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": ""}, ValueError, "1 to 255 bytes"),
        ({"name": "x" * 256}, ValueError, "1 to 255 bytes"),
        ({"name": 3}, TypeError, "name must be a string"),
        ({"name": "\ud800"}, ValueError, "surrogate"),
        ({"rank": 2}, ValueError, "rank must be 0 to 1, not 2"),
        ({"rank": -1}, ValueError, "rank must be 0 to 1"),
        ({"rank": "0"}, TypeError, "rank must be an integer"),
        ({"size": 0}, ValueError, "size must be 1 to 65536"),
        ({"size": 2**40}, ValueError, "size must be 1 to 65536"),
        ({"store": None}, TypeError, "store must be"),
        ({"store": "127.0.0.1"}, ValueError, "store must be"),
        ({"store": "http://127.0.0.1:80"}, ValueError, "store must be"),
        ({"store": "127.0.0.1:0"}, ValueError, "port must be 1 to 65535"),
        ({"store": "env://"}, ValueError, "MASTER_ADDR"),
        ({"store": "file:///no/such/folder/store"}, ValueError, "No such file"),
        ({"transport": "rdma"}, ValueError, "must be one of 'auto', 'tcp'"),
        ({"timeout": 0}, ValueError, "timeout must be at least"),
        ({"timeout": "3"}, TypeError, "seconds or a timedelta"),
        ({"join_timeout": math.nan}, ValueError, "join_timeout must be at least"),
        ({"heartbeat_timeout": 0.1}, ValueError, "at least 0.25"),
        ({"min_size": 3}, ValueError, "min_size must be 1 to 2"),
        ({"arbiter": "dice"}, ValueError, "'store', 'majority'"),
        ({"secret": 5}, TypeError, "secret must be str or bytes"),
        ({"device": "cuda:99"}, ValueError, "does not exist"),
        ({"device": "toaster"}, ValueError, "device must be"),
    ],
)
def test_bad_arguments_to_create_world(monkeypatch, change, error, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(error, match=message):
        mw.create_world(**{"name": "w", "rank": 0, "size": 2, "store": free_address()} | change)
    assert mw.worlds() == []


def test_destroyed_worlds_are_forgotten_at_a_cost_that_does_not_grow(cluster):
    def main():
        examined, sweep = [], registry._sweep
        registry._sweep = lambda keys: examined.append(len(keys)) or sweep(keys)

        def make(name):
            return mw.create_world(name, 0, 1, None, transport="fake")

        kept = [make(f"kept {number}") for number in range(1000)]
        for number in range(1000):
            make(f"short-lived {number % 500}").destroy()
            kept[number].destroy()
            kept[number] = make(f"kept {number}")  # Its name is free at once.
        assert len(registry._worlds) == len(registry._by_core) < 1100
        assert sum(examined) < 100 * len(examined)
        assert mw.worlds() == kept

    cluster.start(main).result()


def test_bad_arguments_to_operations_leave_the_world_healthy(cluster):
    def main(world):
        g, one, two = world.group, torch.ones(1), torch.ones(2)
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        for error, message, call in [
            (ValueError, "0 to 1, not 2", lambda: g.send([one], 2, 0)),
            (ValueError, "0 to 1, not -1", lambda: g.recv([one], -1, 0)),
            (ValueError, "0 to 1, not 5", lambda: g.broadcast(one, 5)),
            (ValueError, "expected one tensor", lambda: g.send([one, two], 1, 0)),
            (ValueError, "share memory", lambda: g.allreduce([one, one])),
            (ValueError, "list of 2 tensors", lambda: dist.all_gather([one], one, g)),
            (ValueError, "2 elements in its output", lambda: g._allgather_base(one, one)),
            (ValueError, "4 elements in its input", lambda: g._reduce_scatter_base(two, two)),
            (ValueError, "split 1 rows", lambda: dist.all_to_all_single(one, one, group=g)),
            (ValueError, r"as \[3, -1\]", lambda: g.alltoall_base(two, two, [3, -1], [1, 1])),
            (ValueError, "expanded tensor", lambda: dist.all_reduce(one.expand(3), group=g)),
            (ValueError, "no memory", lambda: dist.all_reduce(freed, group=g)),
            (TypeError, "one dtype", lambda: g._allgather_base(two.double(), one)),
            (TypeError, "no meaning", lambda: g.allreduce([one], dist.ReduceOp.BAND)),
        ]:
            if world.rank == 0:
                with pytest.raises(error, match=message):
                    call()
        dist.all_reduce(one, group=g)
        return one.item(), world.error

    assert cluster.run_world(main, 2) == [(2, None)] * 2
