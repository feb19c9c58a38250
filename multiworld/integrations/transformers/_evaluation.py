"""Shares out the prediction steps of an evaluation, and lets `Trainer` combine their outputs.

`Trainer.evaluation_loop` runs on every replica as it would on one device, but its prediction steps
only return what some replica has computed. So the metrics are exactly the stock ones.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils import data
from transformers.trainer_pt_utils import find_batch_size

from multiworld.integrations._data_probe import probe
from multiworld.integrations._job import Job
from multiworld.integrations._micro_batches import is_stream
from multiworld.training._digest import spot_checks


@contextlib.contextmanager
def overriding(trainer: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of one trainer for a while. They take priority over a subclass's methods."""
    own = vars(trainer)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def predict_together(
    trainer: Any,
    job: Job,
    loader: "data.DataLoader[Any]",
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
) -> list[dict[str, Any]]:
    args, model = trainer.args, trainer.model
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        model.to(dtype=torch.float16 if args.fp16_full_eval else torch.bfloat16)
    model.eval()
    trainer.optimizer.eval()  # A schedule-free optimizer swaps in its averaged weights.

    def predict(inputs: Any) -> dict[str, Any]:
        size = find_batch_size(inputs) or args.eval_batch_size
        loss, logits, labels = trainer.prediction_step(
            model, inputs, loss_only, ignore_keys=ignore_keys
        )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        kept = inputs if "inputs" in args.include_for_metrics else {"size": torch.empty(size, 0)}
        return {"size": size, "inputs": kept, "outputs": (loss, logits, labels)}

    with job.replicas.busy():
        return job.evaluate(loader, predict, _name(trainer, loader, prefix, loss_only, ignore_keys))


def _name(trainer: Any, loader: "data.DataLoader[Any]", *options: object) -> str | None:
    """Tells an evaluation from the others, since a program may run one on some replicas only.

    Returns None if it cannot. The loop's own evaluations are the same on all replicas, even if
    different hardware has rounded their weights differently.
    """
    if not hasattr(loader, "dataset"):
        return repr(options) if trainer._is_scheduled else None
    if trainer._is_scheduled:
        return repr((options, probe(loader)))
    if is_stream(loader) or not (samples := probe(loader)).digests:  # A stream may not restart.
        return None
    tensors = [each.detach() for each in trainer.model.parameters()]
    weights = spot_checks(tensors).tolist()
    return repr((options, samples, weights, getattr(trainer, "_gen_kwargs", None)))


@contextlib.contextmanager
def replaying(trainer: Any, batches: list[dict[str, Any]]) -> Iterator["data.DataLoader[Any]"]:
    """Yields a loader for which the trainer's prediction steps return the outputs in `batches`."""
    device, sizes = trainer.args.device, [each["size"] for each in batches]
    inputs, outputs = (iter([each[key] for each in batches]) for key in ("inputs", "outputs"))
    # From a batch size, accelerate works out how much the loss of a last, short batch counts.
    options: dict[str, Any] = {"batch_size": max(sizes, default=1)}
    if any(each != options["batch_size"] for each in sizes[:-1]):
        options = {"batch_sampler": [[0] * each for each in sizes]}
    with overriding(
        trainer,
        prediction_step=lambda *_, **__: send_to_device(next(outputs), device),
        preprocess_logits_for_metrics=None,
    ):
        yield DataLoaderShard(
            range(sum(sizes)), device, collate_fn=lambda _: next(inputs), **options
        )
