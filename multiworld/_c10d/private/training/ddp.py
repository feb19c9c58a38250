"""DDP's reducer and buffers, which have no public names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_BROADCAST_BYTES = 32 << 20
_WRAPPERS = "_checkpoint_wrapped_module", "_orig_mod"


def plain_name(name: str) -> str:
    """A submodule's or tensor's name without what checkpointing and compiling add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class RenewableDDP(DistributedDataParallel):
    """DDP that can start afresh in place, and whose forward broadcasts no buffers."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, **options: Any) -> None:
        super().__init__(module, process_group=group, init_sync=False, **options)
        if self._use_python_reducer:
            raise ValueError(
                "DDP's Python reducer bypasses comm hooks: choose another optimize_ddp"
            )

    def _renew_reducer(self, group: dist.ProcessGroup, hook: Callable[..., Any]) -> None:
        """Replaces the reducer with one that has never run and that communicates through these."""
        self._remove_autograd_hooks()
        del self.reducer, self.logger  # Or there would be two sets of buckets for a moment.
        self._reducer_group = group  # C++ does not keep a Python object alive.
        visible, self.process_group = self.process_group, group
        parameters, sparse = self._build_params_for_reducer()
        self._reduced_parameters: list[nn.Parameter] = parameters
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        self.process_group = visible
        self._has_rebuilt_buckets = False
        if self.static_graph:
            self.static_graph = False
            self._set_static_graph()
        dist._register_comm_hook(self.reducer, None, hook)

    def will_sync_module_buffers(self) -> bool:
        return False

    def _wants_buffers_broadcast(self) -> bool:
        wanted = getattr(self, "forward_sync_buffers", None)  # Its name since torch 2.13.
        return bool(self.broadcast_buffers if wanted is None else wanted)

    def _broadcast_buffers_now(self) -> None:
        if self.modules_buffers and self._wants_buffers_broadcast():
            self._assign_modules_buffers()
            with torch.no_grad():
                dist._broadcast_coalesced(
                    self.process_group, self.modules_buffers, _BROADCAST_BYTES, 0
                )
