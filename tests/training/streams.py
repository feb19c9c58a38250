"""Streams of numbered samples, and a loop that trains on them."""

import collections
import copy
import functools
import itertools
import os

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from clients.settings import random
from training.runs import apply, assert_fault_free, loss_of

SAMPLES = random(0, 400, 6).double()


class Numbers(IterableDataset):
    """Yields (number, features), split among a loader's workers. `reads` logs each sample."""

    def __init__(self, numbers, reads=None):
        self.numbers, self.reads = list(numbers), reads

    def __iter__(self):
        return map(self.load, self.own_numbers())

    def own_numbers(self):
        worker = get_worker_info()
        return self.numbers[worker.id :: worker.num_workers] if worker else self.numbers

    def load(self, number):
        if self.reads:
            self.reads.write(os.getpid(), number)
        return number, SAMPLES[number]


class Resumable(Numbers):
    """Its state has a tensor. If `lost` is set, loading the state skips that many samples."""

    done, start, lost = 0, 0, 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self.rest()

    def rest(self):
        for number in self.own_numbers()[self.done :]:
            self.done += 1
            yield self.load(number)

    def state_dict(self):
        return {"done": torch.tensor([self.done])}

    def load_state_dict(self, state):
        self.start = int(state["done"]) + self.lost


class Sharded(Resumable):
    """Has the `num_shards` and `shard` of a Hugging Face stream."""

    def __init__(self, lengths, reads=None):
        numbers = itertools.count()
        self.shards = [list(itertools.islice(numbers, length)) for length in lengths]
        super().__init__(range(sum(lengths)), reads)
        self.num_shards = len(lengths)

    def shard(self, num_shards, index):
        part = copy.copy(self)
        part.numbers = [number for each in self.shards[index::num_shards] for number in each]
        return part

    def batches(self, size):
        """The global batches of an epoch, if each shard is a partition."""
        turns = [each for row in itertools.zip_longest(*self.shards) for each in row]
        batches = [[n for n in each if n is not None] for each in cut(turns, size)]
        return list(filter(None, batches))


def cut(numbers, size):
    return [list(numbers[start : start + size]) for start in range(0, len(numbers), size)]


@functools.cache
def loader_class(stateful):
    if not stateful:
        return DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader


def train_on(replicas, model, loader, epochs, log, at=lambda step: None, **options):
    """Trains, and logs the step and the numbers of each committed share."""
    for numbers, x in replicas.batches(loader, epochs, **options):
        at(step := replicas.step)
        replicas.state["optimizer"].zero_grad()
        loss_of(model(x)).backward()
        if replicas.commit():
            apply(replicas.state)
            log.write(step, *numbers.tolist())


def committed(log):
    """Returns the sorted numbers of each step."""
    steps = collections.defaultdict(list)
    for step, *numbers in log.read():
        steps[step] += numbers
    return [sorted(steps[step]) for step in range(max(steps, default=-1) + 1)]


def assert_trained_on(batches, log, snapshots):
    assert committed(log) == [sorted(each) for each in batches]
    assert_fault_free(snapshots, len(batches), batches=lambda step: SAMPLES[batches[step]])
