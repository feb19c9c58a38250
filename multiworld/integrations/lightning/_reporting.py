"""Lets a replica take over the loggers and the progress bar when it becomes rank 0."""

import csv
import warnings

import fsspec  # type: ignore[import-untyped]
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger


def take_over(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            _continue_file(logger)
    if (bar := trainer.progress_bar_callback) and trainer.state.stage:
        bar.enable()
        hooks = {
            "fit": [bar.on_train_start, bar.on_train_epoch_start],
            "validate": [bar.on_validation_start],
            "test": [bar.on_test_start],
        }
        for hook in hooks.get(trainer.state.fn or "", []):
            hook(trainer, trainer.lightning_module)


def _continue_file(logger: CSVLogger) -> None:
    """Hides the earlier rows while the logger opens its folder, since it would delete them."""
    files, path = fsspec.url_to_fs(f"{logger.log_dir}/metrics.csv")
    if not files.isfile(path):
        return
    with files.open(path, "r", newline="") as file:
        columns = next(csv.reader(file), [])
    files.mv(path, hidden := f"{path}.earlier")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        logger.experiment.metrics_keys = columns
    files.mv(hidden, path)
