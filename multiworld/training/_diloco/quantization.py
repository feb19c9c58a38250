"""Packs real numbers into 8 bits each, in blocks that have a scale of their own."""

import torch

BLOCK = 128  # The numbers that share a scale. Its four bytes then add 3%.
_LEVELS = 127


def quantize(values: torch.Tensor) -> torch.Tensor:
    """Packs each row of `BLOCK` values into bytes: one per value, then the scale as a float32."""
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True) / _LEVELS
    scales.clamp_(min=torch.finfo(torch.float32).tiny)  # A block may hold only zeros.
    levels = (values / scales).round_().to(torch.int8)
    return torch.cat([levels.view(torch.uint8), scales.view(torch.uint8)], -1)


def dequantize(packed: torch.Tensor) -> torch.Tensor:
    """Returns the rows as float32."""
    scales = packed[..., BLOCK:].contiguous().view(torch.float32)
    return packed[..., :BLOCK].view(torch.int8).float().mul_(scales)
