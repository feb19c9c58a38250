"""A replica whose framework has other settings or data leaves, with an error that names them."""

import pytest
import torch
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.integrations._job import Job

from harness import Flags, results, until
from training.runs import raises_if


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"seed": 7}, "the seed is 7 here, but 0 there"),
        ({"accumulation": 2}, "the number of accumulated batches is 2 here, but 1 there"),
        ({"batch_size": 3}, "the loader's batch size is 3 here, but 2 there"),
    ],
    ids=["seed", "accumulation", "batch size"],
)
def test_a_setting_that_differs_is_named(cluster, mistake, message):
    def main(world):
        is_wrong = world.rank == 1
        options = {"batch_size": 2} | (mistake if is_wrong else {})
        loader = DataLoader(torch.arange(12), batch_size=options.pop("batch_size"))
        job = Job(world)
        job.join({})
        with raises_if(is_wrong, message):
            job.start(loader, **options)
            job.finish()
            return world.size

    assert cluster.run_world(main, 2) == [1, None]


def started(world, samples):
    job = Job(world)
    job.join({})
    job.start(DataLoader(samples, batch_size=2))
    return job


@pytest.mark.parametrize("count", [12, 9], ids=["equal parts", "parts of other lengths"])
def test_all_refuse_training_data_that_are_split_by_rank(cluster, count):
    def main(world):
        with pytest.raises(ValueError, match="other training data than the others"):
            started(world, torch.arange(count)[world.rank :: 2])
        world.destroy()

    cluster.run_world(main, 2)


def test_a_newcomer_with_other_training_data_leaves_alone(cluster):
    store, has_started = cluster.start_store(), Flags()

    def founder():
        job = started(world := mw.join_world("job", store, initial_size=1), torch.arange(12))
        has_started.set()
        until(lambda: world.waiting)
        for step in range(3):
            job.run(step, lambda _: None)
        job.finish()
        return job.replicas.step, world.size

    def newcomer():
        job = started(mw.join_world("job", store, initial_size=1), torch.arange(12) + 12)
        with pytest.raises(ValueError, match="other training data than the others"):
            job.run(job.replicas.step, lambda _: None)
        job.abandon()

    first = cluster.start(founder)
    has_started.wait()
    assert results([first, cluster.start(newcomer)]) == [(3, 1), None]


def test_one_replica_with_other_evaluation_data_leaves_alone(cluster):
    def main(world):
        is_wrong, job = world.rank == 0, started(world, torch.arange(12))
        with raises_if(is_wrong, "other evaluation data than the others"):
            job.require_same_data(DataLoader(torch.arange(9) + is_wrong))
        return job.abandon() if is_wrong else job.gather("count", 1)

    assert cluster.run_world(main, 3) == [None, [1, 1], [1, 1]]
