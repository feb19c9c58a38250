"""`drain_on`, and `stats()`."""

import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import multiworld as mw
from multiworld.training import Checkpoints, Replicas, _drain

from clients.settings import forked
from harness import Flags, die, results, until
from training.runs import assert_fault_free, join, snapshot, solo_world, train
from training.unattended import LONG, ddp, hsdp, logged


def preempt():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("leavers", "point"), [({0}, "forward"), ({1, 2}, "backward")])
def test_a_preempted_replica_costs_the_others_no_attempt(cluster, leavers, point):
    def main(world):
        rank, (replicas, model) = world.rank, ddp(world, drain_on=signal.SIGTERM, skip_after=1)
        with logged() as messages:
            attempts = train(
                replicas, model, 4, lambda *at: rank in leavers and at == (point, 1) and preempt()
            )
        assert replicas.stats()["drained"] == (rank in leavers)
        if rank in leavers:
            assert attempts == [(0, 3, True), (1, 3, True)]
            assert (mw.worlds(), list(replicas.steps(4))) == ([], [])
            preempt()  # A second signal must not cut the program's clean-up short.
            return None
        assert attempts == [(step, 3 - len(leavers) * (step > 1), True) for step in range(4)]
        assert [each for each in messages if "store" not in each] == []
        return snapshot(replicas.state)

    assert_fault_free([each for each in cluster.run_world(main, 3) if each], 4)


def test_a_signal_for_one_shard_drains_its_whole_replica(cluster, store):
    def main(rank):
        _, replicas, model = hsdp(
            store, rank, 2, drain_on=[signal.SIGUSR1, signal.SIGTERM], step_timeout=LONG
        )
        attempts = train(
            replicas, model, 3, lambda *at: (rank, *at) == (3, "start", 0) and preempt()
        )
        assert attempts == [(0, 2, True), (1, 1, True), (2, 1, True)][: 3 if rank < 2 else 1]
        assert replicas.stats()["drained"] == (rank >= 2)
        return snapshot(replicas.state)

    assert_fault_free(cluster.run_ranks(main, 4)[:2], 3)


def resume(folder, first_step, steps):
    replicas, model = ddp(solo_world(), seed=1, checkpoints=Checkpoints(folder))
    assert train(replicas, model, steps)[0] == (first_step, 1, True)
    return snapshot(replicas.state)


def test_replicas_that_are_preempted_one_after_another_stop_at_one_saved_step(
    cluster, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(_drain, "GRACE_PERIOD", LONG)
    committed = Flags(3)

    def main(rank):
        options = {"drain_on": signal.SIGTERM, "checkpoints": Checkpoints(tmp_path)}
        replicas, model = ddp(join(store, 3), **options)

        def at(*here):
            if (rank, *here) == (0, "forward", 2):
                preempt()
            if here == ("commit", 2):
                committed.set(rank)

        train(replicas, model, 100, at)
        assert (tmp_path / "step-00000003").exists()
        return replicas.step, replicas.stats()["drops"]

    members = cluster.start_ranks(main, 3)
    committed.wait()
    for member in members[1:]:
        time.sleep(0.05)
        member.signal(signal.SIGTERM)
    assert results(members) == [(3, 0)] * 3
    assert_fault_free([cluster.start(resume, tmp_path, 3, 5).result()], 5)


def test_the_last_replica_to_leave_saves(cluster, store, tmp_path):
    def main(rank):
        options = {"drain_on": signal.SIGTERM, "checkpoints": Checkpoints(tmp_path)}
        replicas, model = ddp(join(store, 2), **options)
        train(replicas, model, 100, lambda *at: at == ("start", 1 + 2 * rank) and preempt())
        return replicas.step

    assert cluster.run_ranks(main, 2) == [2, 4]
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000004"]
    assert_fault_free([cluster.start(resume, tmp_path, 4, 5).result()], 5)


def test_a_replica_that_is_left_with_too_few_others_saves_before_it_raises(cluster, tmp_path):
    def main(world):
        rank, options = world.rank, {"drain_on": signal.SIGTERM}
        replicas, model = ddp(world, checkpoints=Checkpoints(tmp_path), **options)
        if rank == 1:
            return train(replicas, model, 9, lambda *at: at == ("start", 1) and preempt())
        regroup = world.regroup
        world.regroup = lambda _: until(lambda: world.departed) and regroup(0.1)
        with pytest.raises(mw.RegroupError, match="too few members"):
            return train(replicas, model, 9)

    cluster.run_world(main, 2, min_size=2)
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000002"]


@forked
def test_the_handler_lasts_until_the_loop_ends_and_is_not_inherited():
    replicas = Replicas(solo_world(), drain_on=signal.SIGTERM)
    for total in 1, 2:
        for _ in replicas.steps(total):
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            (child := multiprocessing.get_context("fork").Process(target=signal.pause)).start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            replicas.commit()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    for _ in replicas.steps(3):
        preempt()
        replicas.commit()
    assert (replicas.step, replicas.stats()["drained"]) == (3, False)  # It has finished instead.
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="the main thread"):
        pool.submit(Replicas, mw.get_world("solo"), drain_on=signal.SIGTERM).result()


def test_stats_count_what_has_happened(cluster, gate):
    def main(rank):
        replicas, model = ddp(world := gate.join(2 if rank < 2 else None), seed=rank)
        nothing = {"steps": 0, "drops": 0, "skips": 0, "heals": 0, "seconds_lost": 0}
        assert replicas.stats() == nothing | {"slowest": None, "drained": False}

        def at(*here):
            if (rank, *here) == (1, "forward", 1):
                time.sleep(0.1)
                die()
            gate.admit(world)(*here) if rank == 0 else None

        train(replicas, model, 5, at)
        return replicas.stats()

    founder, _, newcomer = cluster.start_ranks(main, 3)
    first, second = results([founder, newcomer])
    assert [first[key] for key in ("steps", "drops", "skips", "heals")] == [5, 1, 0, 1]
    assert [second[key] for key in ("steps", "drops", "skips", "heals")] == [2, 0, 0, 1]
    assert first["seconds_lost"] > second["seconds_lost"] == 0


def test_stats_name_the_replica_that_works_longest(cluster, store):
    def main(rank):
        replicas, model = ddp(join(store, 3, label=f"worker {rank}"))
        clock, skew = time.perf_counter, [0]
        time.perf_counter = lambda: clock() + skew[0]  # No stall can then change the order.

        def at(point, _):
            if (rank, point) == (1, "forward"):
                skew[0] += LONG
            if (rank, point) == (2, "start"):
                with replicas.busy():
                    skew[0] += 2 * LONG

        wait = replicas._attempt.tolerating_failure

        def wait_long():
            with wait():
                skew[0] += 3 * LONG * (rank == 0)

        model.module.first.weight.register_hook(lambda _: wait_long())
        train(replicas, model, 3, at)
        return replicas.stats()["slowest"]

    assert cluster.run_ranks(main, 3) == ["worker 1"] * 3
