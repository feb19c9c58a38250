"""Gives each generator its own autograd and autocast modes.

Torch keeps them per thread. So a `with torch.no_grad():` around a `yield` would otherwise apply to
the requests that run between the generator's steps, and would be undone when another one ends.
"""

import contextlib
from collections.abc import Iterator

import torch

_Autocast = dict[str, tuple[bool, torch.dtype]]  # By device type.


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
    return {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds
    }


def _set_autocast(settings: _Autocast) -> None:
    for kind, (enabled, dtype) in settings.items():
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)
