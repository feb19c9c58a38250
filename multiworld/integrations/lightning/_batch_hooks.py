"""Refuses totals that the hooks around a training batch would take over one micro-batch.

Under DDP these hooks run on every device. Here they run once per round on every replica, whatever
the number of replicas, so no reduction of their values gives the result of all devices.
The same goes for an attribute in which `training_step` adds up its own micro-batches.
"""

import inspect
from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from multiworld.integrations.lightning import _private
from multiworld.integrations.lightning._refusals import refusal

# The hooks that get the batch or its loss.
_BATCH_HOOKS = "on_train_batch_start", "on_before_backward", "on_train_batch_end"
_END_HOOKS = "on_train_epoch_end", "on_train_end"
_REASON = "the hook sees one micro-batch of several. Do it in training_step"


def has_hook(trainer: Trainer, hook: str) -> bool:
    callbacks = [c for c in _private.callbacks_of(trainer) if not isinstance(c, ProgressBar)]
    return any(is_overridden(hook, owner) for owner in (trainer.lightning_module, *callbacks))


class BatchHooks:
    """Refuses reductions in `partial_hooks`, and updates of metrics between `watch` and `check`."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._metrics = {n: each for n, each in module.named_modules() if isinstance(each, Metric)}
        self._counts: dict[str, int] = {}
        remedy = "or leave it out for the mean loss and for values that do not depend on the batch"
        # The hooks that see only a part of the data, each with the reason.
        self.partial_hooks = dict.fromkeys(_BATCH_HOOKS, f"{_REASON}, {remedy}")

    def note_changes(self, names: Sequence[str]) -> None:
        """Takes note of the attributes that `training_step` changes, and of who reads them."""
        for hook in _END_HOOKS:
            code = getattr(inspect.unwrap(getattr(self._module, hook)), "__code__", None)
            for name in names:
                if code and name.removeprefix("self.").partition(".")[0] in code.co_names:
                    self.partial_hooks[hook] = (
                        f"it reads {name}, in which training_step leaves only this replica's"
                        " batches. Use self.log, torchmetrics, or a list to which the step appends"
                    )

    def refuse_reduction(self, hook: str | None) -> None:
        if hook in self.partial_hooks:
            raise refusal(f"sync_dist or a collective in {hook}", self.partial_hooks[hook])

    def watch(self) -> None:
        self._counts = {name: each.update_count for name, each in self._metrics.items()}

    def stop_watching(self) -> None:
        """Call it once other hooks may have run, such as those of an epoch's end."""
        self._counts = {}

    def check(self) -> None:
        for hook in _private.hooks_with_synced_logs(self._module.trainer):
            self.refuse_reduction(hook)
        for name, count in self._counts.items():
            if self._metrics[name].update_count > count:
                raise refusal(f"an update of self.{name} around a training batch", _REASON)
        self.stop_watching()
