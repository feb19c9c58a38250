"""`step_timeout` and `busy()`.

Only the replica that hangs has a short timeout. The others would wait for an hour, so a test ends
only if the hang costs that one timeout and no other.
"""

import contextlib
import ctypes
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training import Checkpoints, Replicas, _watchdog

from clients.settings import forked
from harness import Flags, die, free_address, results, run_script, until
from training.runs import assert_fault_free, in_backward, join, snapshot, solo_world, train
from training.unattended import (
    LONG,
    ddp,
    hsdp,
    logged,
    outlast_step_timeout,
    shorten_step_timeout,
)


def hold_the_gil():
    ctypes.PyDLL(None).pause()


@pytest.mark.parametrize(
    ("victim", "point", "step"),
    [
        (0, "start", 0),
        (2, "in backward", 1),
        (1, "backward", 2),
        (0, "commit", 1),
        (2, "commit", 3),
    ],
)
def test_a_replica_that_hangs_anywhere_is_evicted(cluster, victim, point, step):
    finished = Flags(3)

    def main(world):
        rank, (replicas, model) = world.rank, ddp(world, step_timeout=LONG)

        def at(*here):
            if (rank, *here) == (victim, point, step):
                shorten_step_timeout(world)
                finished.barrier(rank)

        in_backward(model.module, lambda: at("in backward", replicas.step))
        if rank == victim and step < 3:
            with pytest.raises(mw.EvictedError):
                train(replicas, model, 4, at)
            return snapshot(replicas.state)
        attempts = train(replicas, model, 4, at)
        finished.set(rank)
        assert rank == victim or replicas.size == 2
        assert [committed for *_, committed in attempts].count(False) <= 1
        return snapshot(replicas.state)

    snapshots = cluster.run_world(main, 3, join_timeout=LONG)
    assert_fault_free(snapshots[:victim] + snapshots[victim + 1 :], 4)


def test_a_replica_that_holds_the_gil_is_dropped_no_sooner_than_its_timeout(cluster, store):
    def main(rank):
        world = join(store, 2, label=f"worker {rank}", join_timeout=LONG)
        replicas, errors = Replicas(world, step_timeout=0.5 if rank else LONG), []
        world.on_broken(errors.append)
        for _ in replicas.steps(1):
            if rank:
                hold_the_gil()
            began = time.monotonic()
            if not replicas.commit():
                assert time.monotonic() - began >= 0.5
        (error,) = until(lambda: errors)
        assert (error.cause, error.labels) == ("timeout", ("worker 1",))
        assert "kept the others waiting for 0.5 s" in str(error)
        return replicas.size

    assert cluster.start_ranks(main, 2)[0].result() == 1


def test_a_regroup_after_a_death_does_not_wait_longer_for_a_replica_that_hangs(cluster, store):
    hangs = Flags()

    def main(rank):
        replicas, model = ddp(world := join(store, 3, join_timeout=LONG), step_timeout=LONG)

        def at(*here):
            if (rank, *here) == (1, "start", 1):
                hangs.set()
                until(lambda: world.error)
                shorten_step_timeout(world)
                hold_the_gil()
            if (rank, *here) == (2, "start", 1):
                hangs.wait()
                die()

        train(replicas, model, 3, at)
        return snapshot(replicas.state)

    assert_fault_free([cluster.start_ranks(main, 3)[0].result()], 3)


@pytest.mark.parametrize(("point", "step"), [("forward", 1), ("commit", 2)])
def test_one_shard_that_hangs_drops_its_replica(cluster, store, point, step):
    def main(rank):
        world, replicas, model = hsdp(store, rank, 2, step_timeout=LONG)

        def at(*here):
            if (rank // 2, *here) == (1, point, step):
                shorten_step_timeout(world)
                if rank == 3:
                    hold_the_gil()

        train(replicas, model, 3, at)
        assert replicas.size == 1
        return snapshot(replicas.state)

    assert_fault_free(results(cluster.start_ranks(main, 4)[:2]), 3)


def test_a_shard_that_hangs_just_before_its_replica_saves_drops_that_replica(
    cluster, store, tmp_path
):
    """Saving does not count towards the timeout, but waiting for the other shard to begin does."""

    def main(rank):
        options = {"step_timeout": LONG, "checkpoints": Checkpoints(tmp_path, every=2)}
        world, replicas, model = hsdp(store, rank, 2, **options)

        def after_update(*_):
            if (replicas.rank, replicas.size, replicas.step) == (0, 2, 2):
                shorten_step_timeout(world)
                is_dropped.set(rank)
                if rank % 2:
                    hold_the_gil()

        replicas.state["optimizer"].register_step_post_hook(after_update)
        train(replicas, model, 3)
        assert replicas.size == 1
        return snapshot(replicas.state)

    is_dropped = Flags(4)
    members = cluster.start_ranks(main, 4)
    until(lambda: is_dropped.is_set(1) or is_dropped.is_set(3))
    assert_fault_free(results(members[2:] if is_dropped.is_set(1) else members[:2]), 3)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_shard_that_nobody_has_waited_for_yet_goes_with_the_one_that_hangs(
    cluster, store, monkeypatch, is_late
):
    """If rank 1 is late to report the hang, rank 0 is in a regroup that waits for rank 2."""
    is_regrouping, regroup = Flags(), mw.World.regroup
    monkeypatch.setattr(mw.World, "regroup", lambda *each: (is_regrouping.set(), regroup(*each)))

    def main(rank):
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        world = join(store, 2, f"shard{shard}", join_timeout=LONG)
        replicas = Replicas(world, replica=inner, step_timeout=LONG)
        for _ in replicas.steps(2):
            if rank == 3:
                shorten_step_timeout(world)
                hold_the_gil()
            with contextlib.suppress(mw.BrokenWorldError):
                dist.barrier(world.group)
            if not replicas.commit() and is_late and rank == 1:
                is_regrouping.wait()
        return replicas.size

    assert results(cluster.start_ranks(main, 4)[:2]) == [1, 1]


def test_shards_with_a_timeout_go_on_after_the_main_thread_has_ended():
    """Thread pools refuse work from then on."""
    process = run_script("""
import threading, torch.distributed as dist, multiworld as mw
from multiworld.training import Replicas

def train(replicas):
    threading.main_thread().join()
    print(*(replicas.commit() for _ in replicas.steps(2)))

inner = mw.create_world("replica", 0, 2, None, transport="fake")
world = mw.create_world("shard", 0, 1, dist.HashStore())
threading.Thread(target=train, args=(Replicas(world, replica=inner, step_timeout=3600),)).start()
""")
    assert (process.returncode, process.stdout) == (0, "True True\n"), process.stderr


def test_busy_work_does_not_count_but_what_follows_it_does(cluster):
    finished = Flags()

    def main(world):
        rank, replicas = world.rank, Replicas(world, step_timeout=LONG)
        sizes = []
        for step in replicas.steps(3):
            sizes.append(replicas.size)
            if (rank, step) == (1, 0):
                with replicas.busy():
                    with replicas.busy():
                        pass
                    outlast_step_timeout(world)
            if (rank, step) == (1, 2):
                shorten_step_timeout(world)
                return finished.wait()
            replicas.commit()
        finished.set()
        return sizes, replicas.size

    assert cluster.run_world(main, 2)[0] == ([2, 2, 2], 1)


def test_start_up_healing_and_the_time_between_loops_do_not_count(cluster, gate):
    def main(initial_size):
        world = gate.join(initial_size)

        class Slow:
            def state_dict(self):
                if initial_size and world.size > 1:
                    outlast_step_timeout(world)
                return {}

            def load_state_dict(self, _):
                outlast_step_timeout(world)

        replicas = Replicas(world, {"slow": Slow()}, step_timeout=LONG)
        for total in 4, 5:
            if not initial_size:
                outlast_step_timeout(world)
            for step in replicas.steps(total):
                gate.admit(world)("start", step) if initial_size else None
                assert replicas.commit()
        return replicas.size, world.epoch

    assert results([cluster.start(main, size) for size in (1, None)]) == [(2, 1)] * 2


def test_without_a_timeout_the_others_warn_of_whom_they_wait_for(cluster, monkeypatch):
    monkeypatch.setattr(_watchdog, "WARNING_DELAY", 0.2)
    address, warned = free_address(), Flags(2)
    expected = "world 'dp' has waited ", " s for rank 2 [rank 2 is 'worker 2']"

    def main(rank):
        world = mw.create_world("dp", rank, 3, address, label=f"worker {rank}")
        replicas = Replicas(world)
        with logged() as messages:
            for _ in replicas.steps(1):
                if rank == 2:
                    warned.wait()
                work = dist.all_reduce(torch.ones(1), group=world.group, async_op=True)
                if rank < 2:
                    until(lambda: any(all(part in m for part in expected) for m in messages))
                    warned.set(rank)
                work.wait()
                assert replicas.commit()
        return world.epoch

    assert cluster.run_ranks(main, 3) == [0] * 3


@forked
def test_bad_options_are_refused_by_name():
    world = solo_world()
    for name, value, kind in [
        ("step_timeout", 0, ValueError),
        ("step_timeout", "1", TypeError),
        ("skip_after", 0, ValueError),
        ("skip_after", True, TypeError),
        ("checkpoints", "folder", TypeError),
        ("drain_on", "SIGTERM", TypeError),
        ("drain_on", 9, ValueError),
        ("drain_on", [15, 1000], ValueError),
    ]:
        with pytest.raises(kind, match=name):
            Replicas(world, **{name: value})
