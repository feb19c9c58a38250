"""A probe tells split data from equal data, whatever random changes the samples undergo."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from multiworld.integrations._data_probe import probe

from training.runs import in_subprocess


class Samples(Dataset):
    def __init__(self, change, first=0):
        self._change, self._first = change, first

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self._change(self._first + 2 * index)


class Stream(IterableDataset):
    def __init__(self, change, first=0):
        self._samples = Samples(change, first)

    def __iter__(self):
        return map(self._samples.__getitem__, range(3))


class Graph:
    def __init__(self, number):
        self.nodes = {"features": [torch.tensor(number)]}


def augmented(number):
    return number + torch.rand(()), random.random(), np.random.rand()


def probe_as(rank, dataset, workers=0):
    def seed(_=None):
        for each in torch.manual_seed, random.seed, np.random.seed:
            each(rank)

    seed()
    expected = augmented(0)
    seed()
    result = probe(DataLoader(dataset, 2, num_workers=workers, worker_init_fn=seed, collate_fn=len))
    assert augmented(0) == expected  # The program's random numbers are not disturbed.
    return result


@pytest.mark.parametrize("kind", [Samples, Stream])
@pytest.mark.parametrize(("change", "workers"), [(augmented, 0), (augmented, 1), (Graph, 0)])
def test_split_data_differ_and_equal_data_do_not(kind, change, workers):
    def main():
        first = probe_as(0, kind(change), workers)
        assert first.agrees_with(probe_as(1, kind(change), workers))
        assert not first.agrees_with(probe_as(1, kind(change, first=1), workers))

    in_subprocess(main)


def test_samples_that_cannot_be_compared_count_as_equal():
    def main():
        plain = probe_as(0, Samples(int))
        for change in lambda _: os.urandom(8), lambda _: object(), lambda _: 1 / 0:
            assert plain.agrees_with(probe_as(1, Samples(change)))

    in_subprocess(main)


def test_a_dataset_that_workers_read_is_not_opened_in_the_main_process():
    def main():
        opened = []
        assert probe_as(0, Samples(opened.append), workers=1).digests
        assert not opened

    in_subprocess(main)
