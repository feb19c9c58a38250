"""A replica whose framework has other settings leaves, with an error that names the setting."""

import pytest
import torch
from torch.utils.data import DataLoader

from multiworld.integrations._job import Job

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
