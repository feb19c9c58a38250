"""What a step leaves anywhere in the program's objects is found, so no metric covers one share."""

import collections
import dataclasses
import math
import queue
import warnings

import numpy as np
import pytest
import torch

from training.runs import in_subprocess, solo_world

pytest.importorskip("lightning")

import lightning as L

from multiworld.integrations.lightning import ElasticStrategy
from multiworld.integrations.lightning._attributes import Attributes

from integrations.lightning_runs import SIZE, Module, elastic, loader, trainer_with

TOTAL = 0


class Meter:
    count = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Counting(Module):
    """It counts the samples of an evaluation in many ways."""

    of_class = collections.deque()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self._private, self.array, self.net.count = 0, np.zeros(1), 0
        self.meters = {"plain": (Meter(),), "slotted": Slotted()}
        self.register_buffer("buffer", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        global TOTAL
        count = len(batch["indices"])
        TOTAL += count
        self._private += count
        self.array += count
        self.buffer += count
        self.of_class.extend(range(count))
        for each in self._owners():
            each.count += count

    def counts(self):
        counts = TOTAL, self._private, self.array[0], self.buffer, len(self.of_class)
        return [int(each) for each in (*counts, *(owner.count for owner in self._owners()))]

    def _owners(self):
        meters = self.meters["plain"][0], self.meters["slotted"]
        return *meters, self.net, self.trainer.callbacks[0], self.trainer.datamodule


def test_every_way_of_counting_gives_the_total_of_all_batches(cluster):
    class Data(Meter, L.LightningDataModule):
        def train_dataloader(self):
            return loader(6)

        def val_dataloader(self):
            return loader(18)

    class Watcher(Meter, L.Callback):
        pass

    def main(_):
        trainer = trainer_with(elastic(store), max_epochs=1, callbacks=Watcher())
        trainer.fit(module := Counting(), Data())
        return module.counts()

    store = cluster.start_store()
    assert cluster.run_ranks(main, SIZE) == [[18] * 10] * SIZE


def test_a_nan_a_method_and_the_state_of_threads_are_no_change_and_a_closure_is():
    def main():
        count = 0

        class Quiet(Module):
            def validation_step(self):
                nonlocal count
                count += 1
                self.queue.put(1)
                self.net.forward = self.net.forward

        module = Quiet()
        module.trainer, module.queue = trainer_with("auto"), queue.Queue()
        module.nans = math.nan, torch.tensor(math.nan), np.full(2, math.nan)
        attributes = Attributes(module, "validation_step")
        module.validation_step()
        assert attributes.changed() == ["count"]
        attributes.restore()
        assert (count, module.queue.qsize()) == (0, 1)

    in_subprocess(main)


def test_a_total_of_what_training_step_counts_in_an_attribute_is_refused():
    class Counts(Module):
        _count = 0

        def training_step(self, batch, batch_idx):
            self._count += len(batch["indices"])
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log("seen", float(len(self.seen)), sync_dist=True)

    class Reports(Counts):
        def on_train_epoch_end(self):
            self.log("count", float(self._count), reduce_fx="sum", sync_dist=True)

    def main():
        world = solo_world()
        with warnings.catch_warnings(record=True) as caught:
            trainer_with(ElasticStrategy(world), max_epochs=1).fit(Counts(), loader(4))
        assert any("training_step changes self._count." in str(each.message) for each in caught)
        with pytest.raises(ValueError, match=r"on_train_epoch_end: it reads self\._count"):
            trainer_with(ElasticStrategy(world), max_epochs=1).fit(Reports(), loader(4))

    in_subprocess(main)
