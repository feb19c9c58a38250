"""`Subscriber`, with which a process receives the weights."""

import functools
import math
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from multiworld._checks import Seconds, large_integer, seconds
from multiworld.weights._background import Background
from multiworld.weights._fetcher import Fetcher


class Subscriber:
    """Fetches the latest version in the background, and passes it on to other subscribers.

    Any thread may use it. It checks each piece against a digest, which finds damage and mixed
    versions. Only a `secret` keeps attackers out. If a peer has sent nothing for a fifth of
    `heartbeat_timeout`, it asks another.

    Args:
        name: The name that the `Publisher` was given.
        store: Where both sides meet, as for `create_world`. Neither side starts the store.
        **options: The keyword arguments of `create_world`, except `timeout`. `device` is where
            CUDA tensors arrive: by default on the current GPU, or on the CPU if there is no GPU.
    """

    def __init__(self, name: str, store: str | dist.Store, **options: Any) -> None:
        self._fetcher = Fetcher(name, store, options)
        self._background = Background(self._fetcher)

    def latest(
        self, after: int | None = None, timeout: Seconds | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Returns the last published version that has arrived whole, and its state dict.

        Later versions never change the tensors. Do not change them either, since this process
        passes them on to other subscribers. If torch has seen a write to one of them, the next call
        fetches that version again.

        Args:
            after: Wait for a version above this one.
            timeout: How long to wait. None means for ever, and 0 not at all.

        Raises:
            TimeoutError: No such version has arrived in time. The call may be made again.
            RuntimeError: This process cannot take the latest version, as for lack of memory.
                Unless the version itself is at fault, the subscriber keeps trying in the
                background, so a later call may succeed.
        """
        least = 0 if after is None else large_integer("after", after, lowest=-(2**62)) + 1
        deadline = time.monotonic() + _limit(timeout)
        fetcher = self._fetcher
        self._background.check_open()  # In a forked child, the lock may be held for ever.
        while True:
            with fetcher.changed:
                self._background.check_open()
                held = fetcher.held
                if held is None or held.manifest.version < least:
                    if fetcher.refusal:
                        raise RuntimeError(f"{fetcher.title}: {fetcher.refusal}")
                    if (left := deadline - time.monotonic()) <= 0:
                        raise self._timeout_error(after)
                    fetcher.changed.wait(min(left, threading.TIMEOUT_MAX))
                    continue
                if not held.is_modified():
                    return held.manifest.version, held.state_dict()
            self._background.call(functools.partial(fetcher.discard, held))

    def close(self) -> None:
        """Leaves, and ends any wait in `latest`. Tensors stay valid. It may be repeated."""
        self._background.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _timeout_error(self, after: int | None) -> TimeoutError:
        fetcher = self._fetcher
        wanted = "no version" if after is None else f"no version above {after}"
        has = f"it has version {fetcher.held.manifest.version}, and " if fetcher.held else ""
        return TimeoutError(f"{wanted} of {fetcher.title} has arrived: {has}{fetcher.situation()}")


def _limit(timeout: Seconds | None) -> float:
    if timeout is None:
        return math.inf
    is_zero = timeout in (0, timedelta(0)) and not isinstance(timeout, bool)
    return 0.0 if is_zero else seconds("timeout", timeout, shortest=0)
