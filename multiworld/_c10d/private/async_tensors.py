"""Unwraps the results of functional collectives, which tensor-parallel modules return."""

import sys
from typing import Any

import torch

_MODULE = "torch.distributed._functional_collectives"  # Slow to import, so only looked up.


def wait(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for an `AsyncCollectiveTensor` and returns its data. Other tensors pass through.

    For a CUDA tensor, the current stream waits and the host does not.
    """
    kind: Any = getattr(sys.modules.get(_MODULE), "AsyncCollectiveTensor", ())
    return kind.trigger_wait(tensor) if isinstance(tensor, kind) else tensor
