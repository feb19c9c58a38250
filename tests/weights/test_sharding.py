"""Trainers of several ranks, of which none has the whole model."""

import os

import pytest
import torch
import torch._dynamo  # Importing it here saves time in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import multiworld as mw

from harness import Flags, die, free_port, results, until
from weights.support import WAIT, Traffic, assert_same, on_call


class Model(nn.Module):
    """No size divides evenly, and one tensor has fewer rows than there are ranks."""

    def __init__(self, version=1):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(1001, 257)
        self.up, self.down = nn.Linear(257, 515), nn.Linear(515, 257)
        self.gate, self.head = nn.Linear(257, 1), nn.Linear(257, 1001, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("steps", torch.tensor(version))
        advance(self, version - 1, count=False)


@torch.no_grad()
def advance(model, steps=1, count=True):
    """Doubles one tensor, which is exact."""
    model.down.weight.mul_(2**steps)
    model.steps += steps * count


def fsdp(model):
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))


def hsdp(model):
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))


def tensor_parallel(model, mesh=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, mesh or init_device_mesh("cpu", (2,)), plan)


def fsdp_over_tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    tensor_parallel(model, mesh["tensor"])
    fully_shard(model, mesh=mesh["data"])


def start_job(cluster, size, function, backend="multiworld"):
    port = free_port()

    def main(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.init_process_group(backend, rank=rank, world_size=size)
        result = function(rank)
        dist.destroy_process_group()
        return result

    return cluster.start_ranks(main, size)


def expected(version):
    return Model(version).state_dict()


@pytest.mark.parametrize(
    ("shard", "size", "backend"),
    [
        (fsdp, 3, "multiworld"),
        (hsdp, 4, "multiworld"),
        (tensor_parallel, 2, "gloo"),
        (fsdp_over_tensor_parallel, 4, "multiworld"),
    ],
)
def test_each_rank_sends_its_own_shards(stream, cluster, shard, size, backend):
    got = Flags(3)

    def train(rank):
        shard(model := Model())
        traffic, state = Traffic(), model.state_dict()
        DTensor.full_tensor = DTensor.redistribute = None
        dist.distributed_c10d._object_to_tensor = None  # Object collectives would pickle.
        world = mw.world_of() if backend == "multiworld" else None
        before = world and world.stats()["bytes_received"]
        with stream.publisher(
            group=dist.group.WORLD if size == 4 else None, deltas=True
        ) as publisher:
            for version in 1, 2:
                publisher.publish(model.state_dict(), version)
                got.wait(version)
                advance(model)
            kept = sum(each.nbytes for each in publisher._origin.newest.pieces.values())
        del state["head.weight"]
        local = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in state.values())
        assert kept <= local
        assert world is None or world.stats()["bytes_received"] - before < 50_000
        return kept, traffic.total()

    def serve():
        with stream.subscriber() as subscriber:
            for version in 1, 2:
                _, state = subscriber.latest(after=version - 1, timeout=WAIT)
                assert_same(state, expected(version))
                assert state["head.weight"] is state["embedding.weight"]
                got.set(version)
            del state["head.weight"]
            return sum(each.nbytes for each in state.values()), state["down.weight"].nbytes

    (model_bytes, changed), *ranks = results(
        [cluster.start(serve), *start_job(cluster, size, train, backend)]
    )
    kept, sent = map(sum, zip(*ranks, strict=True))
    assert kept == model_bytes
    assert sent < 1.1 * (model_bytes + changed)


def test_stages_with_different_keys_make_one_state_dict(stream, cluster):
    def train(world):
        with stream.publisher(group=world.group) as publisher:
            own = {
                f"stage{world.rank}": torch.full((3,), world.rank),
                "shared": torch.tensor(world.rank),
            }
            publisher.publish(own, 1)
            got.wait()

    def serve():
        with stream.subscriber() as subscriber:
            state = subscriber.latest(timeout=WAIT)[1]
            got.set()
            return {key: each.tolist() for key, each in state.items()}

    got = Flags()
    state, *_ = results([cluster.start(serve), *cluster.start_world(train, 2)])
    assert state == {"stage0": [0, 0, 0], "shared": 0, "stage1": [1, 1, 1]}


def test_one_ranks_mistake_raises_on_all_and_the_next_call_works(stream, cluster):
    def train(rank):
        mesh, alone = init_device_mesh("cpu", (2,)), [dist.new_group([each]) for each in (0, 1)]
        sharded = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
        partial = DTensor.from_local(torch.ones(1), mesh, [Partial()])
        uneven = DTensor.from_local(
            torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,)
        )
        interleaved = DTensor.from_local(
            torch.ones(4), mesh, [_StridedShard(0, split_factor=2)], shape=(8,), stride=(1,)
        )
        with stream.publisher(group=dist.group.WORLD) as publisher:
            for state, version, pattern in [
                ({"x": sharded}, rank, r"one version, not \[0, 1\]"),
                (
                    {"x": object() if rank else 1},
                    1,
                    "'x' is a object" if rank else "object.*rank 1 is '",
                ),
                (
                    {"x": torch.ones(1 + rank)},
                    1,
                    r"float32\[1\] on the CPU at rank 0, but .* rank 1 \[rank 0 is '.*rank 1 is '",
                ),
                ({"x": sharded} if rank else {}, 1, "shards of 'x' .* do not make up the tensor"),
                ({"x": interleaved}, 1, "shards of 'x' are interleaved"),
                ({"x": partial}, 1, "partial sum"),
                ({"x": uneven}, 1, "its placements give"),
            ]:
                with pytest.raises((TypeError, ValueError), match=pattern):
                    publisher.publish(state, version)
            with (
                stream.publisher(group=alone[rank]) as part,
                pytest.raises(ValueError, match="every rank"),
            ):
                part.publish({"x": sharded}, 1)
            publisher.publish({"x": sharded}, 1)
            with stream.subscriber() as subscriber:
                state = subscriber.latest(timeout=WAIT)[1]
            dist.barrier()
        return state["x"].tolist()

    assert results(start_job(cluster, 2, train)) == [[0, 1, 2, 3, 4]] * 2


def test_a_rank_dies_inside_publish_and_the_survivors_go_on_with_new_shards(stream, cluster):
    def state_of(world, version):
        whole = torch.arange(300_000.0) + version
        return {"x": distribute_tensor(whole, world.mesh("cpu"), [Shard(0)], src_data_rank=None)}

    def train(world):
        with stream.publisher(group=world.group, deltas=True) as publisher:
            publisher.publish(state_of(world, 1), 1)
            until(lambda: worker.version == 1)
            dist.barrier(world.group)
            if world.rank == 0:
                on_call(type(publisher), "_copy_pieces", 1, die)
            with pytest.raises(mw.BrokenWorldError):
                publisher.publish(state_of(world, 2), 2)
            world.regroup()
            assert worker.version == 1
            dist.barrier(world.group)
            publisher.publish(state_of(world, 3), 3)

    worker = stream.worker(weights=lambda version: {"x": torch.arange(300_000.0) + version})
    results(cluster.start_world(train, 3)[1:])
    worker.reaches(3)


def test_a_subscriber_passes_on_a_shard_that_is_one_column_wide(stream, cluster):
    def weights(version):
        tensor = torch.arange(2**16 * 3.0).view(-1, 3)
        tensor[1] = version
        return {"narrow": tensor}

    got, worker = Flags(3), stream.worker(weights=weights)

    def train(rank):
        mesh = init_device_mesh("cpu", (2,))
        with stream.publisher(deltas=True) as publisher:
            for version in 1, 2:
                shards = distribute_tensor(weights(version)["narrow"], mesh, [Shard(1)])
                publisher.publish({"narrow": shards}, version)
                got.wait(version)

    trainers = start_job(cluster, 2, train)
    for version in 1, 2:
        worker.reaches(version)
        got.set(version)
    results(trainers)
    stream.worker(weights=weights).reaches(2)
