"""Shares out a validation or a test, and gives Lightning's loop the result of every batch."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils import data

from multiworld.integrations._job import Job, numbered_batches
from multiworld.integrations._micro_batches import is_stream
from multiworld.integrations.lightning._attributes import Attributes
from multiworld.integrations.lightning._batch_hooks import has_hook
from multiworld.integrations.lightning._records import (
    Record,
    Recorder,
    is_plain,
    to_device,
    to_host,
)


def _stage(trainer: Trainer) -> str:
    return "test" if trainer.testing else "validation"


def _has_batch_hooks(trainer: Trainer) -> bool:
    return any(has_hook(trainer, f"on_{_stage(trainer)}_batch_{edge}") for edge in ("start", "end"))


def batches(trainer: Trainer, loader: "data.DataLoader[Any]") -> Iterator[Any]:
    """Returns what the loop iterates over. If no hook reads it, the first batch stands for all."""
    if _has_batch_hooks(trainer) or is_stream(loader):
        return (batch for _, batch in numbered_batches(loader))
    return (
        copy.deepcopy(first) for _, first in numbered_batches(loader, 1) for _ in range(len(loader))
    )


def outputs(
    trainer: Trainer,
    job: Job,
    recorder: Recorder,
    loader: "data.DataLoader[Any]",
    count: float,
    run: Callable[[int, Any], tuple[Any, Record]],
) -> Iterator[Any]:
    """Yields the output of each of the first `count` batches, after replaying its record."""
    job.require_same_data(loader)
    has_readers = _has_batch_hooks(trainer)
    attributes = Attributes(trainer.lightning_module, f"{_stage(trainer)}_step")
    limit = None if count == math.inf else int(count)

    def evaluate(index: int, inputs: Any) -> Any:
        output, record = run(index, inputs)
        if has_readers and not is_plain(output):
            return None
        return to_host((output if has_readers else None, record))

    shared = job.evaluate_numbered(loader, evaluate, limit)
    obstacles = {name for names in job.gather("changes", attributes.changed()) for name in names}
    obstacles |= {"its output" for each in shared if each is None}
    results = (to_device(each, trainer.strategy.root_device) for each in shared)
    if obstacles:
        attributes.restore()
        rank_zero_warn(
            "Every replica evaluates all batches, because the step leaves results in"
            f" {', '.join(sorted(obstacles))}. To share out the work, use self.log, torchmetrics,"
            " or a list to which the step appends tensors and plain data."
        )
        results = (run(*each) for each in numbered_batches(loader, limit))
    for output, record in results:
        recorder.replay([record])
        yield output
