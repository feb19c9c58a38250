"""Refuses, by name, what cannot work when steps repeat and replicas change."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer, callbacks, plugins
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from multiworld.integrations.lightning import _private

_CALLBACKS: dict[type[Any], str] = {
    callbacks.BaseFinetuning: "a newcomer's optimizer would lack the groups that it adds",
    callbacks.BatchSizeFinder: "the global batch must not change",
    callbacks.GradientAccumulationScheduler: "the global batch must not change",
    callbacks.LearningRateFinder: "it trains and then goes back",
    callbacks.ModelPruning: "a newcomer's model would lack its masks",
    callbacks.StochasticWeightAveraging: "it replaces the scheduler. Use WeightAveraging",
}


def refusal(what: str, reason: str) -> ValueError:
    return ValueError(f"ElasticStrategy does not support {what}: {reason}")


def check(trainer: Trainer) -> None:
    for what, reason in _problems(trainer):
        raise refusal(what, reason)


def _problems(trainer: Trainer) -> Iterator[tuple[str, str]]:
    module = trainer.lightning_module
    if dist.is_initialized() and any(isinstance(each, Metric) for each in module.modules()):
        reason = "it would add up totals that are complete already. Leave out init_process_group"
        yield "torchmetrics with a default process group", reason
    if trainer.state.fn != "fit":
        return
    if not module.automatic_optimization:
        yield "manual optimization", "a step must not change weights before it has committed"
    known = plugins.Precision.pre_backward, plugins.MixedPrecision.pre_backward
    if type(trainer.precision_plugin).pre_backward not in known:
        yield "a precision plugin with its own pre_backward", "it would run after the backward"
    has_synced_layer = any(isinstance(each, torch.nn.SyncBatchNorm) for each in module.modules())
    if has_synced_layer or _private.syncs_layers(trainer):
        yield "sync_batchnorm", "the replicas run different numbers of batches in a step"
    if any(isinstance(each, FSDPModule) for each in module.modules()):
        yield "a model that FSDP has sharded", "use multiworld.training.Shards"
    if any(isinstance(each, DTensor) for each in module.parameters()):
        yield "tensor parallelism", "every replica holds the whole model on one device"
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        yield "reload_dataloaders_every_n_epochs", "the step must determine the batch"
    if _private.validates_by_time(trainer):
        yield "a time as val_check_interval", "the replicas' clocks differ"
    for step in module.training_step, module.validation_step, module.test_step:
        if "dataloader_iter" in inspect.signature(step).parameters:
            yield "dataloader_iter", "a step must be repeatable on the same batch"
    for kind, reason in _CALLBACKS.items():
        if any(isinstance(each, kind) for each in _private.callbacks_of(trainer)):
            yield f"the callback {kind.__name__}", reason
    if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
        yield "LBFGS", "it computes a step's gradient more than once"
