"""Every use of a name that Lightning or torchmetrics does not document.

Lightning has no interface to a running trainer's state, or to the values of `self.log`. A test in
tests/integrations/test_lightning_alone.py checks the names whose change would raise no error here,
and a release that has not been tested gets a warning.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import lightning
import torch
import torchmetrics
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_mean

# The arguments of `self.log` that stay the same in all calls with one name.
LOG_OPTIONS = "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute"


def warn_if_untested() -> None:
    """Warns unless both libraries have the tested minor release, with any patch number."""
    for library, tested in (lightning, "2.6"), (torchmetrics, "1.9"):
        if not library.__version__.startswith(f"{tested}."):
            warnings.warn(
                f"ElasticStrategy is tested with {library.__name__} {tested}, not with"
                f" {library.__version__}, and relies on internals that may differ. Use the tested"
                " release, or check this one with `pytest tests/integrations -k lightning` in"
                " multiworld's source tree.",
                stacklevel=3,
            )


def callbacks_of(trainer: Trainer) -> list[Any]:
    return list(vars(trainer)["callbacks"])


def replaces_samplers(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def syncs_layers(trainer: Trainer) -> bool:
    return vars(trainer.strategy)["_layer_sync"] is not None


def validates_by_time(trainer: Trainer) -> bool:
    return trainer._val_check_time_interval is not None  # type: ignore[attr-defined]


def before_transfer(module: LightningModule, batch: Any, loader_index: int) -> Any:
    """Calls the hook `on_before_batch_transfer` of the data module, or else of the module."""
    return module._on_before_batch_transfer(batch, loader_index)


def evaluation_loaders(trainer: Trainer) -> list[tuple[Any, float]]:
    """Returns each loader with its number of batches, or nothing if their batches are combined."""
    loop: Any = trainer._evaluation_loop
    loaders = loop._combined_loader.flattened
    return list(zip(loaders, loop.max_batches, strict=True)) if loop._is_sequential else []


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def hooks_with_synced_logs(trainer: Trainer) -> set[str]:
    """Returns the hooks of the training loop that have called `self.log` with `sync_dist`."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return {each.meta.fx for each in results if each.meta.sync.should}


def restart_fetching(trainer: Trainer) -> None:
    """Has the loop fetch each batch only once it is due. It would read ahead of a stream."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.prefetch_batches = 0
    iter(fetcher)


def set_next_batch(trainer: Trainer, index: int, is_last: bool) -> None:
    """Tells the loop the index, within the epoch, of the batch that it is fetching."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.fetched, fetcher.length = index, index + 1 if is_last else math.inf
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.increment_by(index - progress.current.ready)


def repeat_epoch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_progress.increment_by(-1)


def _loops(trainer: Trainer) -> dict[str, Any]:
    epoch = trainer.fit_loop.epoch_loop
    loops = {"fit": trainer.fit_loop, "epoch": epoch, "validation": epoch.val_loop}
    return loops | {"logging": trainer._logger_connector}


def forget_restart(trainer: Trainer) -> None:
    """Makes the loops begin an epoch as usual, and not as they do after a checkpoint."""
    epoch = trainer.fit_loop.epoch_loop
    for loop in trainer.fit_loop, epoch, epoch.val_loop:
        loop.on_iteration_done()


def _unsaved(trainer: Trainer) -> dict[str, Any]:
    """Returns the objects with flags and counters that Lightning's checkpoints leave out."""
    return _loops(trainer) | {each.state_key: each for each in trainer.checkpoint_callbacks}


def _flags(owner: object) -> dict[str, Any]:
    """Leaves out the program's settings, such as `max_epochs`, which a resumed run may change."""
    plain = {key: each for key, each in vars(owner).items() if type(each) in (bool, int, str)}
    return {key: each for key, each in plain.items() if key[0] == "_" or key == "dirpath"}


def _versioned(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


def dump(trainer: Trainer) -> dict[str, Any]:
    """Returns the trainer's state, without the model, the optimizer and the hyperparameters."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    omitted = "state_dict", "optimizer_states", "lr_schedulers"
    return {
        "checkpoint": {
            key: value
            for key, value in checkpoint.items()
            if key not in omitted and "hyper_parameters" not in key
        },
        "flags": {name: _flags(owner) for name, owner in _unsaved(trainer).items()},
        "versions": [each.version for each in _versioned(trainer)],
        "averages": [
            (
                {key: getattr(each.meta, key) for key in ("fx", "name", *LOG_OPTIONS)}
                | {"reduce_fx": each.meta.reduce_fx.__name__}
                | {"rank_zero_only": each.meta.sync.rank_zero_only},
                each.metric_state,
            )
            for each in trainer.fit_loop.epoch_loop._results.values()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        ],
    }


def restore(trainer: Trainer, dumped: Mapping[str, Any]) -> None:
    """Loads what `dump` has returned, with the hooks that a checkpoint would call."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = connector.dump_checkpoint(False) | dumped["checkpoint"]
    connector.restore_loops()
    for name, owner in _unsaved(trainer).items():  # `ModelCheckpoint` needs its folder first.
        vars(owner).update(dumped["flags"].get(name, {}))
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    connector._loaded_checkpoint = {}
    for logger, version in zip(_versioned(trainer), dumped["versions"], strict=False):
        logger._version = version
    results = trainer.fit_loop.epoch_loop._results
    zero = torch.zeros((), device=trainer.strategy.root_device)
    for options, state in dumped["averages"]:
        results.log(value=zero, batch_size=0, sync_dist_fn=trainer.strategy.reduce, **options)
        vars(results[f"{options['fx']}.{options['name']}"]).update(state)


class _LogCalls(_ResultCollection):
    """Notes the calls of `self.log`, and accumulates nothing."""

    def __init__(self) -> None:
        super().__init__(training=False)
        self.calls: list[dict[str, Any]] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower()
        self.calls.append(
            {key: options[key] for key in (*LOG_OPTIONS, "batch_size")}
            | {"name": name, "reduce_fx": "mean" if reduction == "avg" else reduction}
            | {"value": value._forward_cache if isinstance(value, Metric) else value}
        )


@contextlib.contextmanager
def diverted_logs(trainer: Trainer) -> Iterator[list[dict[str, Any]]]:
    """Yields the arguments of the calls of `self.log` in the block, which have no other effect."""
    loop = trainer.fit_loop.epoch_loop if trainer.training else trainer._evaluation_loop
    results, loop._results = loop._results, (diverted := _LogCalls())
    try:
        yield diverted.calls
    finally:
        loop._results = results


def state_of(metric: Metric) -> tuple[int, dict[str, Any]]:
    return metric.update_count, metric.metric_state


def was_computed(metric: Metric) -> bool:
    """Returns whether the program has called `compute` since the last update."""
    return metric._computed is not None


def empty_state_of(metric: Metric) -> tuple[int, dict[str, Any]]:
    defaults = metric._defaults.items()
    return 0, {key: [] if isinstance(each, list) else each.clone() for key, each in defaults}


def set_state(metric: Metric, count: int, state: Mapping[str, Any]) -> None:
    vars(metric).update(state, _update_count=count, _computed=None)


def set_step_value(metric: Metric, value: torch.Tensor | None) -> None:
    """Sets what `self.log(on_step=True)` shows of the metric."""
    vars(metric)["_forward_cache"] = value


def add_state(metric: Metric, count: int, state: Mapping[str, Any]) -> None:
    """Adds a state as if it were another rank's. `Metric.merge_state` refuses many metrics."""
    own_count, merged = state_of(metric)
    for key, new in state.items():
        own = merged[key]
        default: Any = metric._defaults[key]
        reduction: Any = metric._reductions[key]
        if isinstance(own, list):
            merged[key] = [*own, *new]
        elif not own_count and torch.equal(own, default):
            merged[key] = new
        elif reduction is None:  # `compute` then expects one row for each rank.
            merged[key] = torch.cat([own.reshape(-1, *new.shape), new[None]])
        elif reduction is dim_zero_mean:
            merged[key] = (own * own_count + new * count) / (own_count + count)
        else:
            is_joined = getattr(reduction, "__name__", "") == "dim_zero_cat"
            merged[key] = reduction([own, new] if is_joined else torch.stack([own, new]))
    set_state(metric, own_count + count, merged)
