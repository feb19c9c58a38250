"""Records what a batch leaves behind in the module, so that all replicas can replay it.

That is its calls of `self.log`, its updates of torchmetrics, and what it appends to the module's
lists. Every replica replays every batch once. Each then holds the totals of all the data, so a
death loses nothing, a repeated batch does not count twice, and no result needs a reduction.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from multiworld._codec.manifest import describe
from multiworld.integrations.lightning import _private
from multiworld.integrations.lightning._refusals import refusal

Record = dict[str, Any]

_ON_GPU = "<on the GPU>"


def is_plain(value: object) -> bool:
    try:
        describe(value, "", [])
    except TypeError:
        return False
    return True


class Recorder:
    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._metrics = {n: each for n, each in module.named_modules() if isinstance(each, Metric)}
        self._replayed_lists: set[str] = set()

    def record(self, batch: Any, step: Callable[..., Any], *args: Any) -> tuple[Any, Record]:
        """Returns `step(*args)` and its record, and undoes what is in the record."""
        module, metrics = self._module, self._metrics
        lists = {
            name: (each, len(each)) for name, each in vars(module).items() if type(each) is list
        }
        totals = {name: _private.state_of(each) for name, each in metrics.items()}
        for metric in metrics.values():
            _private.set_state(metric, *_private.empty_state_of(metric))
        appended = {}
        try:
            with _private.diverted_logs(module.trainer) as logs:
                output = step(*args)
            for name in (name for name, each in metrics.items() if _private.was_computed(each)):
                reason = "it would see one batch. Log the metric, or compute it in a hook"
                raise refusal(f"self.{name}.compute() inside a step", reason)
            updates = {
                n: _private.state_of(each) for n, each in metrics.items() if each.update_count
            }
        finally:
            for name, total in totals.items():
                _private.set_state(metrics[name], *total)
            for name, (items, length) in lists.items():
                if (new := items[length:]) and is_plain(new):
                    appended[name], items[length:] = new, []
        for call in logs:
            is_weighted = call["on_epoch"] and call["reduce_fx"] == "mean"
            if call["batch_size"] is None and is_weighted and not call["metric_attribute"]:
                call["batch_size"] = extract_batch_size(batch)
        return output, {"logs": logs, "metrics": updates, "lists": appended}

    def replay(self, records: Sequence[Record]) -> None:
        """Applies the records of batches that count as one, with one value for each logged name."""
        calls: dict[str, list[dict[str, Any]]] = {}
        for record in records:
            for name, update in record["metrics"].items():
                _private.add_state(self._metrics[name], *update)
            for name, items in record["lists"].items():
                getattr(self._module, name).extend(items)
                self._replayed_lists.add(name)
            for call in record["logs"]:
                calls.setdefault(call["name"], []).append(call)
        for first, *others in calls.values():
            call = _combined([first, *others]) if others else dict(first)
            if (metric := self._metrics.get(call["metric_attribute"])) is not None:
                _private.set_step_value(metric, call["value"])
                call["value"] = metric
            self._module.log(**call)

    def state_dict(self) -> Record:
        return {
            "metrics": {name: _private.state_of(each) for name, each in self._metrics.items()},
            "lists": {name: getattr(self._module, name) for name in self._replayed_lists},
        }

    def load_state_dict(self, state: Record) -> None:
        for name, total in state["metrics"].items():
            _private.set_state(self._metrics[name], *total)
        vars(self._module).update(state["lists"])
        self._replayed_lists.update(state["lists"])


def _combined(calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    first = calls[0]
    if not isinstance(first["value"], torch.Tensor):  # A metric without a value for the step.
        return dict(first)
    values = [each["value"] for each in calls]
    if first["reduce_fx"] != "mean":
        return first | {"value": getattr(torch, first["reduce_fx"])(torch.stack(values))}
    sizes = [each["batch_size"] or 1 for each in calls]
    dtype = torch.promote_types(values[0].dtype, torch.float32)
    total = sum(value.to(dtype) * size for value, size in zip(values, sizes, strict=True))
    return first | {"value": total / sum(sizes), "batch_size": sum(sizes)}


def to_host(value: Any) -> Any:
    """Moves the tensors to the CPU, and marks those that `to_device` must move back."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.is_cpu else {_ON_GPU: value.detach().cpu()}
    return _mapped(to_host, value)


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict) and _ON_GPU in value:
        return value[_ON_GPU].to(device)
    return _mapped(lambda each: to_device(each, device), value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(each) for key, each in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
