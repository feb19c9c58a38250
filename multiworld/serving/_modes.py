"""Gives each generator its own autograd and autocast modes.

Torch keeps them per thread. So a `with torch.no_grad():` around a `yield` would otherwise apply to
the requests that run between the generator's steps, and would be undone when another one ends.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class _Autocast(NamedTuple):
    by_device_type: dict[str, tuple[bool, torch.dtype]]
    caches_weights: bool
    # How many autocast blocks are open. Torch clears its cache of cast weights when the last ends.
    depth: int


class Modes:
    """Begins with the modes of the current thread."""

    def __init__(self) -> None:
        self._save()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keeps what the block changes for the next block, and from the rest of the thread."""
        outer = _get_autocast()
        with torch.inference_mode(self._inference):  # Leaving it restores the gradient mode too.
            torch.set_grad_enabled(self._grad)
            _set_autocast(self._autocast)
            try:
                yield
            finally:
                self._save()
                _set_autocast(outer)

    def _save(self) -> None:
        self._inference = torch.is_inference_mode_enabled()
        self._grad = torch.is_grad_enabled()
        self._autocast = _get_autocast()


def _get_autocast() -> _Autocast:
    kinds = "cpu", "cuda"
    by_device_type = {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds
    }
    return _Autocast(by_device_type, torch.is_autocast_cache_enabled(), _autocast_depth())


def _set_autocast(settings: _Autocast) -> None:
    for kind, (enabled, dtype) in settings.by_device_type.items():
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)
    torch.set_autocast_cache_enabled(settings.caches_weights)
    change = settings.depth - _autocast_depth()
    step = torch.autocast_increment_nesting if change > 0 else torch.autocast_decrement_nesting
    for _ in range(abs(change)):
        step()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()  # Torch has no function that only reads it.
    return torch.autocast_decrement_nesting()
