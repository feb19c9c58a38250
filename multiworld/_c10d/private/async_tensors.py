"""The results of functional collectives, which tensor-parallel modules return."""

import sys
from typing import Any

import torch

_MODULE = "torch.distributed._functional_collectives"  # Importing it would be slow.


def wait(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for an `AsyncCollectiveTensor` and returns its data. Other tensors pass through.

    For a CUDA tensor it is the current stream that waits.
    """
    kind: Any = getattr(sys.modules.get(_MODULE), "AsyncCollectiveTensor", ())
    return kind.trigger_wait(tensor) if isinstance(tensor, kind) else tensor
