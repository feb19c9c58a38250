"""Warns when the default group regroups under a framework that remembers its ranks.

Such a framework goes on dividing the data by the old size, and nothing fails. This cannot be an
error: the program may be about to replace the framework's objects, or only to save and exit.
"""

import gc
import warnings

from multiworld._loaded import loaded_classes

# The module and the class of an object that remembers the ranks, and the framework's name.
_HOLDERS = (
    ("lightning.pytorch.strategies.parallel", "ParallelStrategy", "Lightning"),
    ("pytorch_lightning.strategies.parallel", "ParallelStrategy", "Lightning"),
    ("lightning.fabric.strategies.parallel", "ParallelStrategy", "Fabric"),
    ("lightning_fabric.strategies.parallel", "ParallelStrategy", "Fabric"),
    ("transformers.trainer", "Trainer", "Trainer"),
    ("accelerate.accelerator", "Accelerator", "accelerate"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "DeepSpeed"),
)


def warn_of_stale_frameworks(old_size: int, new_size: int) -> None:
    """Call this after a regroup has changed the default group's size or a survivor's rank."""
    names = {kind: name for *place, name in _HOLDERS for kind in loaded_classes(*place)}
    if not names:  # Only programs that have imported a framework pay for a search of the heap.
        return
    alive = set(map(type, gc.get_referrers(*names)))  # An instance refers to its class.
    if stale := next((name for kind, name in names.items() if kind in alive), None):
        warnings.warn(
            f"multiworld has regrouped the default group to {new_size} ranks, but {stale} still"
            f" divides the data among the {old_size} ranks from before, so further training would"
            " leave out or repeat samples. To train through failures, use"
            " multiworld.integrations: see docs/frameworks.md",
            RuntimeWarning,
            stacklevel=1,
        )
