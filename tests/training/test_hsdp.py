"""Replicas of several processes, with one world for each shard."""

import io
import os
import pickle
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import multiworld as mw
from multiworld.training import Replicas

from harness import Flags, die, free_address, freeze, results, until
from training.runs import (
    BATCH,
    CommitLog,
    Net,
    StopStep,
    apply,
    assert_fault_free,
    batch,
    checkpoint,
    die_in_transfer,
    fault_free,
    join,
    kill_or_freeze,
    loss_of,
    resume,
    snapshot,
    train,
    training_state,
)

NAMES = "replicate", "shard", "tp"


@pytest.fixture
def start_replica(cluster, store):
    """Runs `function(world, shard)` in the processes of a new replica, as one torchrun would."""

    def start(function, initial_size=None, shards=2, backend="multiworld", before=None):
        address = free_address()

        def main(shard):
            os.environ["MULTIWORLD_HEARTBEAT_TIMEOUT"] = "2"
            dist.init_process_group(backend, f"tcp://{address}", rank=shard, world_size=shards)
            if before:
                before(shard)
            return function(join(store, initial_size, f"shard{shard}"), shard)

        return cluster.start_ranks(main, shards)

    return start


def sharded(world, model=None, over=("shard",), shape=(2, 2), **options):
    model, replicas = model or Net(), Replicas(world)
    mesh = replicas.mesh("cpu", shape, NAMES[: len(shape)])
    if len(shape) == 3:
        plan = {"first": ColwiseParallel(), "second": RowwiseParallel()}
        plan["last"] = RowwiseParallel(input_layouts=Replicate())
        parallelize_module(model, mesh["tp"], plan)
    for module in *model.children(), model:
        fully_shard(module, mesh=mesh[over], **options)
    replicas.state.update(training_state(model))
    return replicas, replicas.hsdp(model), mesh


def flat(replicas):
    return [member for replica in replicas for member in replica]


@pytest.mark.parametrize(
    ("backend", "end", "over"),
    [
        ("multiworld", die, ("shard",)),
        ("multiworld", freeze, ("shard",)),
        ("multiworld", die, ("replicate", "shard")),
        ("gloo", die, ("shard",)),
    ],
)
def test_losing_one_rank_drops_its_whole_replica(start_replica, backend, end, over):
    done = Flags(4)

    def survivor(world, shard, index):
        replicas, model, mesh = sharded(world, over=over)
        attempts = train(replicas, model, 4)
        assert attempts == [(0, 3, True), (1, 3, False), *((n, 2, True) for n in (1, 2, 3))]
        assert mesh.shape == (2, 2)
        done.set(2 * index + shard)
        return snapshot(replicas.state)

    def victim(world, shard):
        replicas, model, _ = sharded(world, over=over)
        if shard == 1:
            train(replicas, model, 4, lambda *here: here == ("forward", 1) and end())
        with pytest.raises(RuntimeError):
            train(replicas, model, 4)
        if backend == "multiworld":  # The survivors must finish while this process is still alive.
            done.wait()
        return replicas.step

    sibling, _ = start_replica(victim, 3, backend=backend)
    survivors = [
        start_replica(lambda *place, i=i: survivor(*place, i), 3, backend=backend) for i in (0, 1)
    ]
    assert_fault_free(results(flat(survivors)), 4)
    assert sibling.result() == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_all_shards_agree_when_one_world_breaks_around_the_vote(start_replica, monkeypatch, when):
    voted = Flags(2)

    def main(world, shard, index):
        (replicas, model, _), all_reduce = sharded(world), dist.all_reduce

        def lose_the_result(tensor, op, group=None, *args, **kwargs):
            work = all_reduce(tensor, op, group, *args, **kwargs)
            if tensor.dtype == torch.int64 and group is world.group and replicas.step == 1:
                voted.barrier(index)
                if index == 0:
                    world.abort()
                    raise world.error
            return work

        def at(*here):
            if (when, index, shard, world.epoch, *here) == ("before", 0, 1, 0, "backward", 1):
                world.abort()

        if (when, shard) == ("after", 1):
            monkeypatch.setattr(dist, "all_reduce", lose_the_result)
        attempts = train(replicas, model, 3, at)
        assert [step for step, *_ in attempts].count(1) == (2 if when == "before" else 1)
        return snapshot(replicas.state)

    members = flat(start_replica(lambda *place, i=i: main(*place, i), 2) for i in range(2))
    assert_fault_free(results(members), 3)


def test_a_replica_may_be_a_world_and_need_no_default_group(cluster, store):
    def main(rank):
        replica = mw.create_world(f"replica{rank // 2}", rank % 2, 2, store)
        replicas = Replicas(join(store, 2, f"shard{replica.rank}"), replica=replica)
        model = fully_shard(Net(), mesh=replicas.mesh("cpu", (2, 2), NAMES[:2]))
        replicas.state.update(training_state(replicas.hsdp(model)))
        train(replicas, model, 3, lambda *here: (rank, *here) == (3, "backward", 1) and die())
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_ranks(main, 4)[:2]), 3)


def test_a_mesh_of_only_the_elastic_dimension_follows_a_regroup(cluster):
    def main(world):
        mesh = Replicas(world).mesh("cpu", (3,), ("dp",))
        dist.barrier(mesh.get_group())
        if world.rank == 0:
            return world.destroy()
        until(lambda: world.departed)
        world.regroup()
        flattened = pickle.loads(pickle.dumps(mesh._flatten("all")))
        return mesh.size(), mesh.get_local_rank(), flattened.size()

    assert cluster.run_world(main, 3) == [None, (2, 0, 2), (2, 1, 2)]


def test_a_replica_rejoins_and_its_donor_dies_in_the_transfer(start_replica, gate, monkeypatch):
    def incumbent(world, shard):
        replicas, model, _ = sharded(world)

        def at(*here):
            gate.admit(world)(*here)
            if (world.epoch, replicas.rank, shard) == (0, 0, 1):
                die_in_transfer(monkeypatch)

        assert all(committed for *_, committed in train(replicas, model, 6, at))
        return snapshot(replicas.state)

    def newcomer(world, shard):
        replicas, model, _ = sharded(world, Net(seed=4))
        assert train(replicas, model, 6) == [(step, 2, True) for step in (3, 4, 5)]
        return snapshot(replicas.state)

    incumbents = [start_replica(incumbent, 2) for _ in range(2)]
    rejoined = start_replica(newcomer, before=gate.wait)
    (survivor,) = (each for each in incumbents if each[1].status() == 0)
    assert_fault_free(results(survivor + rejoined), 6)


def test_shards_that_are_admitted_apart_and_in_different_orders(start_replica):
    """A regroup admits one shard of each of two new replicas. Their other shards join later."""
    has_begun, applied, half_admitted = Flags(2), Flags(2), Flags(2)

    def main(world, shard, is_incumbent=False):
        if not is_incumbent:
            half_admitted.set(shard)
        replicas, model, _ = sharded(world, Net(seed=not is_incumbent))
        ranks = []

        def at(point, step):
            if (point, step, world.epoch) == ("start", 0, 0):
                has_begun.set(shard)
                until(lambda: world.waiting)
                applied.barrier(shard)
                world.abort()
            ranks.append((replicas.rank, world.rank))

        assert train(replicas, model, 4, at)[-4:] == [(step, 3, True) for step in range(4)]
        return ranks[-1], snapshot(replicas.state)

    def arrive(late):
        return lambda shard: shard == late and (half_admitted.wait(), time.sleep(0.3))

    members = start_replica(lambda *place: main(*place, True), 1)
    has_begun.wait()  # Otherwise a shard that waits for its sibling may admit newcomers early.
    members += flat(start_replica(main, before=arrive(late)) for late in (1, 0))
    ranks, snapshots = zip(*results(members), strict=True)
    assert ranks == ((0, 0), (0, 0), (1, 1), (1, 2), (2, 2), (2, 1))
    assert_fault_free(snapshots, 4)


@pytest.mark.slow
@pytest.mark.parametrize("over", [("shard",), ("replicate", "shard")])
def test_fsdp2_over_tensor_parallel_shrinks_and_grows(start_replica, over):
    shrunk = Flags()

    def main(world, shard, role):
        replicas, model, mesh = sharded(world, Net(role == "newcomer"), over, (2, 2, 2))

        def at(*here):
            if (role, shard, *here) == ("victim", 3, "forward", 1):
                die()
            if (role, *here) == ("survivor", "start", 2):
                shrunk.set()
                until(lambda: world.waiting)

        assert train(replicas, model, 4, at)[-1] == (3, 2, True)
        assert model.first.weight.device_mesh.shape == (1, 2, 2)[-1 - len(over) :]
        assert mesh.shape == (2, 2, 2)
        return snapshot(replicas.state)

    def start(role, initial_size, **options):
        return start_replica(lambda *place: main(*place, role), initial_size, 4, **options)

    start("victim", 2)
    members = start("survivor", 2) + start("newcomer", None, before=lambda _: shrunk.wait())
    assert_fault_free(results(members), 4)


def test_micro_batches_accumulate_without_a_mesh_of_ours(start_replica):
    def main(world, shard):
        model = Net()
        fully_shard(model.second), fully_shard(model)
        replicas = Replicas(world, training_state(model))
        replicas.hsdp(model)
        for step in replicas.steps(3):
            replicas.state["optimizer"].zero_grad()
            for index, micro in enumerate(batch(step).split([5, 1, 5])):
                model.set_requires_gradient_sync(index == 2)
                loss = loss_of(model(micro[replicas.share(len(micro))]))
                (loss * len(micro) / BATCH).backward()
                if (step, world.epoch, shard) == (1, 0, 1):
                    world.abort()
            if replicas.commit():
                apply(replicas.state)
        return snapshot(replicas.state)

    assert_fault_free(results(flat(start_replica(main, 2) for _ in range(2))), 3)


def test_replicas_of_one_shard_in_mixed_precision(cluster):
    def main(world):
        policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.float16)
        replicas, model, _ = sharded(world, shape=(3, 1), mp_policy=policy)
        train(replicas, model, 3, lambda *here: (world.rank, *here) == (2, "forward", 1) and die())
        return snapshot(replicas.state)

    first, second = results(cluster.start_world(main, 3)[:2])
    assert first == second == pytest.approx(fault_free(3), abs=2e-3)


def test_a_replica_of_another_size_or_shape_is_refused_whole(start_replica, gate):
    def incumbent(world, shard):
        replicas, model, _ = sharded(world)
        attempts = train(replicas, model, 4, gate.admit(world, 2 - shard))
        assert attempts == [(step, 1, True) for step in range(4)]
        return snapshot(replicas.state)

    def refused(errors, **options):
        def main(world, shard):
            with pytest.raises(ValueError, match=errors):
                train(*sharded(world, **options)[:2], 4)

        return main

    incumbents = start_replica(incumbent, 1)
    narrow = start_replica(
        refused("shard 0 of 1, and the others are shard 0 of 2", shape=(2, 1)),
        shards=1,
        before=gate.wait,
    )
    wide = start_replica(
        refused(r"does not match.*first.weight", model=Net(width=9)), before=gate.wait
    )
    results(narrow + wide)
    assert_fault_free(results(incumbents), 4)


@pytest.mark.parametrize("backend", ["multiworld", "gloo"])
def test_the_mesh_follows_the_membership(start_replica, backend):
    def main(world, shard, is_victim):
        replicas = Replicas(world)
        mesh = replicas.mesh("cpu", (2, -1), ("shard", "replicate"), replicate_dim=1)
        across, both, key = mesh["replicate"], mesh._flatten("dp"), hash(mesh)
        assert isinstance(mesh, DeviceMesh)
        assert mesh.get_group("replicate") is across.get_group() is world.group
        assert mesh["shard"].size() == mesh.get_group(0).size() == 2
        assert mesh["dp"] == both != across == mesh["replicate"]
        with pytest.raises(KeyError, match="tp"):
            mesh["tp"]
        seen = []
        for step in replicas.steps(2):
            if is_victim and step == 1:
                die()
            size, rank = replicas.size, replicas.rank
            assert (mesh.shape, mesh.size(), across.size()) == ((2, size), 2 * size, size)
            assert (mesh.get_coordinate(), across.get_local_rank()) == ((shard, rank), rank)
            assert (both.size(), both.get_local_rank()) == (2 * size, 2 * rank + shard)
            assert repr(mesh) == f"ElasticMesh((shard=2, replicate={size} (elastic)), 'cpu')"
            loss = torch.tensor(float(both.get_local_rank()))
            try:
                dist.all_reduce(mean := loss.clone(), dist.ReduceOp.AVG, mesh.get_group("dp"))
                total = functional.all_reduce(loss, "sum", both).item()
            except mw.BrokenWorldError:
                continue
            if replicas.commit():
                seen.append((mean.item(), total))
        for view in mesh, across, both, mesh["shard"]:
            torch.save(view, file := io.BytesIO())
            assert torch.load(io.BytesIO(file.getvalue())) == view
        assert hash(mesh) == key
        stored = pickle.dumps(mesh)
        world.destroy()
        with pytest.raises(ValueError, match=r"call replicas.mesh\(\) before loading"):
            pickle.loads(stored)
        return seen

    _, *survivors = (
        start_replica(lambda *place, i=i: main(*place, i == 0), 3, backend=backend)
        for i in range(3)
    )
    assert results(flat(survivors)) == [[(2.5, 15), (1.5, 6)]] * 4


@pytest.mark.parametrize("over", [("shard",), ("replicate", "shard")])
def test_a_checkpoint_of_one_replica_resumes_on_three(start_replica, tmp_path, over):
    def first_run(world, shard):
        replicas, model, _ = sharded(world, over=over)
        train(replicas, model, 2)
        assert model.last.weight.placements[-1] == Shard(0)
        torch.save(model.state_dict(), file := io.BytesIO())
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        if replicas.rank == 1:
            dcp.save(checkpoint(replicas), checkpoint_id=tmp_path)

    def second_run(world, shard):
        replicas, model, _ = sharded(world, Net(seed=1), over, (3, 1))
        resume(replicas, tmp_path)
        assert train(replicas, model, 4) == [(2, 3, True), (3, 3, True)]
        return snapshot(replicas.state)

    results(flat(start_replica(first_run, 2) for _ in range(2)))
    assert_fault_free(results(flat(start_replica(second_run, 3, 1) for _ in range(3))), 4)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_kills_freezes_and_joins_of_single_ranks_at_random_moments(start_replica, tmp_path, seed):
    log, rng, stop = CommitLog(tmp_path), random.Random(seed), StopStep()

    def main(world, shard):
        replicas, model, _ = sharded(world, Net(seed=world.epoch))
        train(replicas, model, None, log.record_commit, stop.is_reached)
        return snapshot(replicas.state)

    replicas = [start_replica(main, 2) for _ in range(2)]
    for _ in range(4):
        log.wait_for_commit_by(flat(replicas))
        victim = replicas.pop(rng.randrange(2))
        replicas.append(start_replica(main))
        kill_or_freeze(rng.choice(victim), rng)
    log.wait_for_commit_by(flat(replicas))
    steps = stop.set(log, flat(replicas))
    assert_fault_free(results(flat(replicas)), steps)
