"""Refuses totals that the hooks around a training batch would take over one micro-batch.

Under DDP these hooks run on every device. Here they run once per round on every replica, whatever
the number of replicas, so no reduction of their values gives the result of all devices.
"""

from lightning.pytorch import LightningModule
from torchmetrics import Metric

from multiworld.integrations.lightning import _private
from multiworld.integrations.lightning._refusals import refusal

# The hooks that get the batch or its loss.
BATCH_HOOKS = "on_train_batch_start", "on_before_backward", "on_train_batch_end"
_REASON = "the hook sees one micro-batch of several. Do it in training_step"


def refuse_reduction(hook: str | None) -> None:
    if hook in BATCH_HOOKS:
        remedy = "or leave it out for the mean loss and for values that do not depend on the batch"
        raise refusal(f"sync_dist or a collective in {hook}", f"{_REASON}, {remedy}")


class BatchHooks:
    """Refuses synced logs in `BATCH_HOOKS`, and updates of metrics between `watch` and `check`."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._metrics = {n: each for n, each in module.named_modules() if isinstance(each, Metric)}
        self._counts: dict[str, int] = {}

    def watch(self) -> None:
        self._counts = {name: each.update_count for name, each in self._metrics.items()}

    def stop_watching(self) -> None:
        """Call it once other hooks may have run, such as those of an epoch's end."""
        self._counts = {}

    def check(self) -> None:
        for hook in _private.hooks_with_synced_logs(self._module.trainer):
            refuse_reduction(hook)
        for name, count in self._counts.items():
            if self._metrics[name].update_count > count:
                raise refusal(f"an update of self.{name} around a training batch", _REASON)
        self.stop_watching()
