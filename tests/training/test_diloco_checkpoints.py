"""Saving and resuming a DiLoCo run."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from torch import nn

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

from clients.settings import forked
from training.diloco import PLAIN, STREAMING, Method, Reference, weights
from training.runs import Net, solo_world, train
from training.unattended import logged

STORED = Path(__file__).parent / "stored" / "diloco-format-1"


def run_alone(folder, method, steps, stop=None, every=100):
    """Trains one replica, which is drained in step `stop`. Returns its first step and weights."""
    checkpoints = Checkpoints(folder, every=every, keep=None)
    world, options = solo_world(), {"checkpoints": checkpoints, "drain_on": signal.SIGTERM}
    replicas, model = method.start(world, **options)

    def at(*here):
        replicas._upkeep.end_loop()  # A save that is under way would put off the next.
        if here == ("start", stop):
            signal.raise_signal(signal.SIGTERM)

    return [step for step, *_ in train(replicas, model, steps, at)][:1], weights(model)


@pytest.mark.parametrize(
    ("method", "saved"), [(PLAIN, [4, 8, 12]), (STREAMING, [5, 7, 9, 12])], ids=repr
)
def test_checkpoints_follow_rounds_and_hold_the_outer_state(cluster, tmp_path, method, saved):
    cluster.start(run_alone, tmp_path, method, 12, 6, 3).result()
    first, final = cluster.start(run_alone, tmp_path, method, 12, None, 3).result()
    assert first == [saved[1]]
    assert sorted(int(each.name[5:]) for each in tmp_path.glob("step-*")) == saved
    Reference(method, 1, 12).check([final])
    assert cluster.start(run_alone, tmp_path, method, 12).result() == ([], final)


def test_a_resumed_run_passes_over_the_loops_that_have_ended(cluster, tmp_path):
    def main(stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        replicas, model = STREAMING.start(solo_world(), **options)

        def at(*here):
            if here == ("start", stop):
                signal.raise_signal(signal.SIGTERM)

        for total in 3, 10:
            train(replicas, model, total, at)
        return replicas.step, weights(model)

    assert cluster.start(main, 6).result()[0] == 7
    Reference(STREAMING, 1, 10, loop_ends=(3,)).check([cluster.start(main, None).result()[1]])


def test_the_last_round_replaces_a_checkpoint_of_its_step(cluster, tmp_path):
    method = Method(fragments=2)

    def main(world):
        replicas, model = method.start(world, checkpoints=Checkpoints(tmp_path, every=4, keep=1))
        with logged() as warnings:
            train(replicas, model, None, is_over=lambda step: step == 4)
            train(replicas, model, 4)
        assert not [each for each in warnings if "was there before" in each]
        return weights(model)

    finals = cluster.run_world(main, 2)
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000004"]
    assert cluster.start(run_alone, tmp_path, method, 4).result() == ([], finals[0])


def test_an_fsdp2_replica_is_drained_and_resumes(cluster, store, tmp_path):
    def main(rank, store, stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        _, replicas, model = STREAMING.start_sharded(store, rank, 1, **options)

        def at(*here):
            if (rank, *here) == (1, "start", stop):
                signal.raise_signal(signal.SIGTERM)

        return train(replicas, model, 10, at)[0][0], weights(model)

    cluster.run_ranks(lambda rank: main(rank, store, 5), 2)
    other = cluster.start_store()
    firsts, finals = zip(*cluster.run_ranks(lambda rank: main(rank, other, None), 2), strict=True)
    assert firsts == (7, 7)
    Reference(STREAMING, 1, 10, shards=2).check(finals)


def test_a_round_that_was_under_way_in_a_checkpoint_is_made_up(cluster, tmp_path):
    def main(world, stop):
        options = {"checkpoints": Checkpoints(tmp_path), "drain_on": signal.SIGTERM}
        replicas = Replicas(world, **options)
        model = replicas.diloco(Net(), every=6, fragments=3, delay=5)
        for step in replicas.steps(20):
            assert replicas.commit()
            if step == 0:
                nn.init.zeros_(model.first.weight)
            if step == stop:
                signal.raise_signal(signal.SIGTERM)
        return (
            replicas.step,
            replicas._progress._outer.rounds,
            model.first.weight.abs().max().item(),
        )

    assert cluster.run_world(lambda world: main(world, 1)[:2], 2) == [(11, 1)] * 2
    assert (
        cluster.run_world(lambda world: main(world, None), 3)
        == [(20, 6, pytest.approx(0, abs=1e-12))] * 3
    )


def test_the_stored_checkpoint_still_resumes(cluster, tmp_path):
    """`run_alone(folder, STREAMING, 12, 6)` wrote it on torch 2.13. Never regenerate it."""
    shutil.copytree(STORED, folder := tmp_path / "run")
    first, final = cluster.start(run_alone, folder, STREAMING, 12).result()
    assert first == [7]
    Reference(STREAMING, 1, 12).check([final])


@forked
def test_a_checkpoint_of_other_fragments_or_a_later_format_is_refused(tmp_path):
    shutil.copytree(STORED, folder := tmp_path / "run")
    with pytest.raises(ValueError, match="fragments is 1 here, but 2 there"):
        run_alone(folder, PLAIN, 12)
    mw.get_world("solo").destroy()
    manifest = next(folder.glob("*/multiworld-0.json"))
    text = json.dumps(json.loads(manifest.read_text()))
    manifest.write_text(text.replace('["format", 1]', '["format", 2]'))
    with pytest.raises(ValueError, match="DiLoCo's state has format 2"):
        run_alone(folder, STREAMING, 12)
