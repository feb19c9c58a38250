"""A small language model in Lightning, and helpers that train it with stock DDP or with faults."""

import os

import lightning as L
import pytest
import torch
import torch._dynamo  # DDP imports it, which is faster here than in every forked rank.
import torchmetrics
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.integrations.lightning import ElasticStrategy

from harness import Flags, die, free_port, results_unless_killed, until

SIZE, WORDS = 3, 7
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "precision": "64-true",
}


def sentences(count, seed=0):
    """Their lengths differ, so a mean over tokens is not a mean over samples."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (index, torch.randint(1, WORDS, (2 + index * 5 % 7,), generator=generator))
        for index in range(count)
    ]


def collate(samples):
    indices, tokens = zip(*samples, strict=True)
    return {"indices": torch.tensor(indices), "tokens": nn.utils.rnn.pad_sequence(tokens, True)}


def loader(dataset, **options):
    """With 45 samples, each of three devices has seven batches of two and one of one."""
    dataset = sentences(dataset) if isinstance(dataset, int) else dataset
    return DataLoader(dataset, batch_size=2, collate_fn=collate, **options)


class Module(L.LightningModule):
    """`at(point, module)` is called in the middle of its steps."""

    def __init__(self, at=lambda point, module: None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Embedding(WORDS, 5), nn.Linear(5, 5), nn.Linear(5, WORDS))
        self.at, self.seen, self.evaluated = at, [], []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WORDS)
        self.scores = torchmetrics.MetricCollection(
            torchmetrics.Precision("multiclass", num_classes=WORDS, average="macro"),
            torchmetrics.Recall("multiclass", num_classes=WORDS, average="macro"),
            torchmetrics.CalibrationError("multiclass", num_classes=WORDS),
        )
        self.correlation = torchmetrics.PearsonCorrCoef()

    def forward(self, batch):
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        logits, targets = self.net(inputs)[targets > 0], targets[targets > 0]
        return nn.functional.cross_entropy(logits, targets), logits, targets

    def training_step(self, batch, batch_idx):
        loss, logits, targets = self(batch)
        self.accuracy(logits, targets)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.seen.extend((self.current_epoch, each) for each in batch["indices"].tolist())
        self.at("training", self)
        return loss * (1 + batch_idx / 10)

    def validation_step(self, batch, batch_idx):
        loss, logits, targets = self(batch)
        self.scores.update(logits, targets)
        self.correlation.update(logits[:, 1], targets.to(logits.dtype))
        self.log("val_loss", loss, batch_size=len(targets), sync_dist=True)
        self.log("tokens", float(len(targets)), reduce_fx="sum", sync_dist=True)
        self.log_dict(self.scores)
        self.log("correlation", self.correlation)
        self.evaluated.extend(batch["indices"].tolist())
        self.at("evaluation", self)

    test_step = validation_step

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=0.3, momentum=0.8)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}]


class Counter(Callback):
    """Its hooks change its state, so it shows if a newcomer counts one of them twice."""

    def __init__(self):
        self.counts = dict.fromkeys(("epochs", "starts", "ends", "steps"), 0)

    def on_train_epoch_start(self, *_):
        self.counts["epochs"] += 1

    def on_train_batch_start(self, *_):
        self.counts["starts"] += 1

    def on_train_batch_end(self, *_):
        self.counts["ends"] += 1

    def on_before_optimizer_step(self, *_):
        self.counts["steps"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state_dict):
        self.counts = state_dict


def outcome(trainer):
    """The numbers in which all runs of one program must agree."""
    parameters = torch.cat([each.flatten() for each in trainer.lightning_module.parameters()])
    numbers = dict(enumerate(parameters.tolist()))
    numbers |= {name: value.item() for name, value in trainer.callback_metrics.items()}
    for callback in trainer.callbacks:
        numbers |= getattr(callback, "counts", {})
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return numbers | {"step": trainer.global_step, "epoch": trainer.current_epoch, "rate": rate}


def close_to(numbers, tolerance=1e-6):
    """Lightning and torchmetrics keep their sums in 32 bits."""
    return pytest.approx(numbers, rel=tolerance, abs=tolerance)


def trainer_with(strategy, **options):
    return L.Trainer(strategy=strategy, **QUIET | options)


def run_stock(cluster, program):
    """Returns `program(strategy, devices=SIZE)` of rank 0 of Lightning's DDP on Gloo."""
    port = free_port()

    def main(rank):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        return program(DDPStrategy(cluster_environment=LightningEnvironment()), devices=SIZE)

    return cluster.run_ranks(main, SIZE)[0]


def elastic(store, **options):
    world = mw.join_world("training", store, initial_size=SIZE)
    return ElasticStrategy(world, **options)


def world_of_run():
    return next(each for each in mw.worlds() if each.name == "training")


class Faults:
    """An `at` for `Module`. Each fault is (point, step, rank, action), and happens once."""

    def __init__(self, *faults):
        self._faults, self._flags = faults, Flags(len(faults))

    def __call__(self, point, module):
        for index, (*when, action) in enumerate(self._faults):
            is_due = when == [point, module.global_step, module.global_rank]
            if is_due and not self._flags.is_set(index):
                self._flags.set(index)
                action()

    def __deepcopy__(self, _):
        return self

    def wait_for(self, index):
        self._flags.wait(index)


def await_newcomer():
    until(lambda: world_of_run().waiting)


def kill(point, step, rank):
    return point, step, rank, die


def survivors(members, killed):
    """Returns the results of the members that were not killed, and checks the others' number."""
    outcomes = results_unless_killed(members, hang_timeout=180)
    assert len(members) - len(outcomes) == killed
    return outcomes
