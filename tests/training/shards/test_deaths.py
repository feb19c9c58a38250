"""Ranks die, and the others reshard from memory and end with a fault-free run's weights."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import multiworld as mw
from multiworld.training import Shards
from multiworld.training._shards import load, mirrors

from harness import Flags, die, until
from training.runs import join, snapshot
from training.shards import sharded
from training.shards.sharded import assert_fault_free, dies_at, fsdp, run, train
from training.unattended import survivors


@pytest.mark.parametrize(
    ("build", "point", "victim"),
    [
        (fsdp, "start", 0),  # It hosts the store too.
        (fsdp, "applied", 2),
        (sharded.zero, "forward", 1),
        (sharded.zero, "backward", 0),
    ],
)
def test_the_survivors_reshard(cluster, build, point, victim):
    members = cluster.start_world(lambda world: run(world, build, 4, (point, 2), [victim]), 3)
    committed, states = zip(*survivors(members), strict=True)
    assert committed == ([(0, 3), (1, 3), (2, 2), (3, 2)],) * 2
    assert_fault_free(states, 4)


@pytest.mark.parametrize("build", [sharded.fsdp_over_tp, sharded.hsdp])
def test_a_mesh_of_two_dimensions_changes_its_shape_twice(cluster, store, build):
    def main(rank):
        shards = Shards(mw.create_world("test", rank, 4, store, arbiter="store"), build)

        def at(*here):
            if (*here, shards.size) in [("forward", 1, 4), ("backward", 2, 3)]:
                shards._progress.mirrors.finish()
                if shards.rank == 1:
                    die()

        return train(shards, 4, at), snapshot(shards.state)

    committed, states = zip(*survivors(cluster.start_ranks(main, 4)), strict=True)
    assert committed == ([(0, 4), (1, 3), (2, 2), (3, 2)],) * 2
    assert_fault_free(states, 4)


def test_the_run_goes_back_to_its_last_snapshot_down_to_one_rank(cluster, store):
    def main(rank):
        shards = Shards(mw.create_world("test", rank, 2, store, arbiter="store"), fsdp, every=3)
        committed = train(shards, 6, dies_at("forward", 5, ranks=[0], shards=shards))
        return [step for step, _ in committed], shards.stats(), snapshot(shards.state)

    ((steps, stats, state),) = survivors(cluster.start_ranks(main, 2))
    assert steps == [0, 1, 2, 3, 4, 3, 4, 5]
    assert (stats["steps"], stats["drops"], stats["heals"]) == (8, 1, 1)
    assert stats["seconds_lost"] > 0
    assert_fault_free([state], 6)


@pytest.mark.parametrize(
    ("build", "size"), [(sharded.mixed_precision, 2), (sharded.fsdp_over_tp, 4)]
)
def test_with_a_spare_the_run_ends_with_the_same_bits(cluster, store, build, size):
    started = Flags()

    def main(index):
        if index == size:
            started.wait()
        world = join(store, size, max_size=size)
        started.set()
        if world.epoch == 0:  # The same run without a fault, while the spare comes.
            reference = run(mw.create_world("reference", world.rank, size, store), build, 3)[1]
            until(lambda: sharded.spares_of(store, world.name))
        committed, state = run(world, build, 3, ("backward", 1), [0] if world.epoch == 0 else [])
        assert committed[-2:] == [(1, size), (2, size)]
        return state, reference if index < size else state

    for state, reference in (finals := survivors(cluster.start_ranks(main, size + 1))):
        assert state == reference == finals[0][0]


@pytest.mark.parametrize("build", [fsdp, sharded.zero])
def test_a_newcomer_gets_shards_and_no_step_is_repeated(cluster, gate, build):
    def main(index):
        world = gate.join(2 if index < 2 else None)
        shards = Shards(world, build, every=100)
        return train(shards, 5, gate.admit(world)), snapshot(shards.state)

    committed, states = zip(*cluster.run_ranks(main, 3), strict=True)
    assert committed[0] == [(0, 2), (1, 2), (2, 2), (3, 3), (4, 3)]
    assert committed[2] == committed[0][3:]
    assert_fault_free(states, 5)


def die_in_call(module, name, number):
    """Kills this process just before that call, counted from 1."""
    function, count = getattr(module, name), itertools.count(1)
    setattr(module, name, lambda *args: die() if next(count) == number else function(*args))


@pytest.mark.parametrize(
    ("number", "expected"),
    [(2, [0, 1, 2]), (6, [0, 1, 1, 2]), (8, [0, 1, 2, 2])],
    ids=["the first", "a later one", "the last"],
)
def test_a_death_in_the_middle_of_a_snapshot(cluster, number, expected):
    """Each snapshot has two exchanges. The victim has sent its sizes, and not its shards."""

    def main(world):
        if world.rank == 1:
            die_in_call(mirrors, "exchange", number)
        shards = Shards(world, lambda mesh: sharded.fsdp(mesh, seed=0))

        def at(point, step):
            if point == "start":
                shards._progress.mirrors.finish()

        return [step for step, _ in train(shards, 3, at)], snapshot(shards.state)

    steps, states = zip(*survivors(cluster.start_world(main, 3)), strict=True)
    assert steps == (expected,) * 2
    assert_fault_free(states, 3)


@pytest.mark.parametrize("second", ["at once", "in the resharding", "in the next snapshot"])
def test_two_copies_outlast_two_neighbours(cluster, store, second):
    def main(rank):
        shards = Shards(
            mw.create_world("test", rank, 4, store, arbiter="store"), fsdp, copies=2, every=2
        )
        victims = [1, 2] if second == "at once" else [1]
        first = dies_at("start", 3, ranks=victims, shards=shards)

        def at(*here):
            if (rank, *here) == (2, "start", 3):
                shards._progress.mirrors.join()
                module, number = (load, 1) if second == "in the resharding" else (mirrors, 2)
                die_in_call(module, "exchange", number)
            first(*here)

        return train(shards, 4, at)[3:], snapshot(shards.state)

    committed, states = zip(*survivors(cluster.start_ranks(main, 4)), strict=True)
    assert [each[-2:] for each in committed] == [[(2, 2), (3, 2)]] * 2
    assert_fault_free(states, 4)


def test_a_death_while_a_newcomer_is_given_its_shards(cluster, gate):
    def main(index):
        world = gate.join(2 if index < 2 else None)
        if index == 0:
            die_in_call(load, "exchange", 1)
        shards = Shards(world, fsdp)
        return train(shards, 4, gate.admit(world))[-1], snapshot(shards.state)

    committed, states = zip(*survivors(cluster.start_ranks(main, 3)), strict=True)
    assert committed == ((3, 2),) * 2
    assert_fault_free(states, 4)


def test_a_whole_host_may_die(cluster, store, pretend_host):
    def main(rank):
        pretend_host(rank // 2)
        return run(
            mw.create_world("test", rank, 4, store, arbiter="store"),
            fsdp,
            3,
            ("forward", 1),
            [2, 3],
        )[1]

    assert_fault_free(survivors(cluster.start_ranks(main, 4)), 3)


def test_the_error_names_the_shards_that_are_gone(cluster, store):
    def main(rank):
        shards = Shards(
            mw.create_world("test", rank, 3, store, arbiter="store", label=f"worker {rank}"), fsdp
        )
        at = dies_at("start", 2, ranks=[1, 2], shards=shards)
        with pytest.raises(mw.RegroupError) as caught:
            train(shards, 3, at)
        return str(caught.value), mw.worlds()

    ((message, worlds),) = survivors(cluster.start_ranks(main, 3))
    assert "of the 3 shards that world 'test' had at step 2" in message
    assert "gone with all their mirrors: 1 (worker 1), and there is no checkpoint" in message
    assert worlds == []


def test_spares_do_not_start_a_run_again(cluster, store):
    started = Flags()

    def member():
        world = join(store, 2, max_size=2)
        started.set()
        until(lambda: sharded.spares_of(store, world.name))
        if world.rank == 0:
            until(lambda: world.error)
            world.regroup()
        die()

    def spare():
        started.wait()
        with pytest.raises(mw.RegroupError, match="all shards of world 'dp' are gone"):
            run(join(store, 2, max_size=2), fsdp, 1)

    for _ in range(2):
        cluster.start(member)
    cluster.start(spare).result()


def test_values_that_are_not_sharded_come_back_too(cluster, store):
    def build(mesh):
        rows = torch.zeros(5, 2, dtype=torch.int64)
        columns = distribute_tensor(rows.T, mesh, [Shard(1)])
        frozen = torch.nn.Parameter(torch.ones(2))
        return {"columns": columns, "own": torch.zeros(1), "log": [], "count": 0, "frozen": frozen}

    def main(rank):
        world = mw.create_world("test", rank, 3, store, arbiter="store")
        shards = Shards(world, build)
        for step in shards.steps(4):
            with shards.attempt():
                state = shards.state
                state["columns"] += step
                state["own"] += shards.rank
                state["log"].append({"step": step})
                if (step, world.epoch) == (1, 0):
                    state["frozen"].requires_grad_(False)
                if (step, world.epoch) in [(2, 0), (3, 1)]:
                    shards._progress.mirrors.finish()
                    if rank == 0:
                        world.abort() if step == 2 else die()
            state["count"] += 1  # Outside the block, and also after one that has failed.
        state = shards.state
        assert state["columns"].full_tensor().tolist() == [[6] * 5] * 2
        assert not state["frozen"].requires_grad
        return state["own"].item(), state["log"], state["count"]

    log = [{"step": step} for step in range(4)]
    assert survivors(cluster.start_ranks(main, 3)) == [(0, log, 4), (4, log, 4)]
