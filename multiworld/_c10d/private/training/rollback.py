"""Undoes a failed training step's changes to module buffers and to a gradient scaler."""

from collections.abc import Iterable

import torch
from torch import nn


class BufferSnapshot:
    """Saves and restores modules' buffers, whether forward modifies or replaces them."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = {id(module): module for root in roots for module in root.modules()}
        self._tables = [module._buffers for module in modules.values() if module._buffers]
        self._entries: list[dict[str, torch.Tensor | None]] = []
        self._tensors: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def take(self) -> None:
        if not self._tables:
            return
        self._entries = [dict(table) for table in self._tables]
        self._tensors = [t for entry in self._entries for t in entry.values() if t is not None]
        with torch.no_grad():
            if self._tensors and _specs(self._tensors) == _specs(self._copies):
                torch._foreach_copy_(self._copies, self._tensors)
            else:
                self._copies = [tensor.clone() for tensor in self._tensors]

    def restore(self) -> None:
        for table, entry in zip(self._tables, self._entries, strict=True):
            table.update(entry)
        with torch.no_grad():
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                if _is_writable(tensor):
                    (tensor if tensor.shape == copy.shape else tensor.resize_as_(copy)).copy_(copy)


def _is_writable(buffer: torch.Tensor) -> bool:
    """Torch refuses to write to expanded and inference tensors, so forward cannot change them."""
    strides = buffer.stride() if _is_dense(buffer) else ()
    is_expanded = 0 in strides and 0 in buffer.squeeze().stride()
    return not (is_expanded or buffer.is_inference())


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def non_persistent_buffers(root: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that `state_dict` omits, except those that cannot be sent or overwritten."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in root.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set and _is_dense(buffer) and _is_writable(buffer)
    }


def _specs(tensors: list[torch.Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def reset_scaler(scaler: torch.amp.GradScaler) -> None:
    """Resets the scaler's per-step state, or it would refuse to unscale again in the retry."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
