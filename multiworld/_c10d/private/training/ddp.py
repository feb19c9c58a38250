"""Access to DDP's reducer and buffer broadcast, which have no public API."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_BROADCAST_BYTES = 32 << 20
_WRAPPERS = "_checkpoint_wrapped_module", "_orig_mod"


def unwrapped_name(name: str) -> str:
    """Strips the parts that activation checkpointing and torch.compile add to a dotted name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ReplaceableReducerDDP(DistributedDataParallel):
    """DDP whose reducer can be replaced, and which broadcasts buffers only on request."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, **options: Any) -> None:
        super().__init__(module, process_group=group, init_sync=False, **options)
        if self._use_python_reducer:
            raise ValueError(
                "DDP's Python reducer bypasses comm hooks: choose another optimize_ddp"
            )

    def _replace_reducer(self, group: dist.ProcessGroup, hook: Callable[..., Any]) -> None:
        """Replaces the reducer with a new one that communicates through `group` and `hook`."""
        self._remove_autograd_hooks()
        del self.reducer, self.logger  # Free the old buckets before allocating new ones.
        self._reducer_group = group  # The C++ reducer does not keep the Python object alive.
        public_group, self.process_group = self.process_group, group
        parameters, sparse = self._build_params_for_reducer()
        self._reduced_parameters: list[nn.Parameter] = parameters
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        self.process_group = public_group
        self._has_rebuilt_buckets = False
        if self.static_graph:
            self.static_graph = False
            self._set_static_graph()
        dist._register_comm_hook(self.reducer, None, hook)

    def will_sync_module_buffers(self) -> bool:
        return False

    def _wants_buffers_broadcast(self) -> bool:
        wanted = getattr(self, "forward_sync_buffers", None)  # Renamed in torch 2.13.
        return bool(self.broadcast_buffers if wanted is None else wanted)

    def _broadcast_buffers_now(self) -> None:
        if self.modules_buffers and self._wants_buffers_broadcast():
            self._assign_modules_buffers()
            with torch.no_grad():
                dist._broadcast_coalesced(
                    self.process_group, self.modules_buffers, _BROADCAST_BYTES, 0
                )
