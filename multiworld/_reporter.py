"""How a layer that trains tells `multiworld status --live` and the metrics what it is doing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from multiworld._world import World

_MAX_STEP = 2**63 - 1


class Reporter:
    """Reports for one world. None of its calls communicates or waits.

    Args:
        stats: Returns the layer's figures, under the keys of `Replicas.stats()`. Any thread may
            call it. The world keeps it, so it should not refer to the model.
    """

    def __init__(self, world: World, stats: Callable[[], Mapping[str, Any]] | None = None) -> None:
        self._core = world._core
        self._depth = 0
        if stats is not None:
            world._state.attachments["stats"] = stats

    def set_step(self, step: int) -> None:
        self._core.epoch.set_step(min(step, _MAX_STEP))

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks long work, so that the world does not count as hung while the others wait."""
        self._depth += 1
        try:
            self._core.epoch.set_busy(True)
            yield
        finally:
            self._depth -= 1
            self._core.epoch.set_busy(self._depth > 0)
