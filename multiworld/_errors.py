"""The exceptions. The extension raises them by name."""

import torch.distributed as dist


class BrokenWorldError(dist.DistBackendError):
    """A world's epoch has failed, and with it all its pending and later operations.

    Attributes:
        world: The world's name.
        epoch: The epoch that broke.
        ranks: Who is to blame: the first cause, not those who failed after it.
        cause: "exited", "silent", "left", "timeout", "aborted", "mismatch" or "nccl".
    """

    def __init__(
        self,
        message: str,
        world: str = "",
        epoch: int = 0,
        ranks: tuple[int, ...] = (),
        cause: str = "aborted",
    ) -> None:
        super().__init__(message)
        self.world = world
        self.epoch = epoch
        self.ranks = ranks
        self.cause = cause


class JoinError(dist.DistBackendError):
    """The world did not form. The message names the missing ranks or the cause."""


class RegroupError(dist.DistBackendError):
    """The next epoch could not be chosen: too few members, no majority, or no store."""


class EvictedError(RegroupError):
    """The other members went on without this one."""


class WaitTimeoutError(TimeoutError, dist.DistBackendError):
    """`Work.wait(timeout)` ran out. The operation goes on, and the world is unharmed."""


# What tracebacks show and pickles name must stay where it is.
for _public in BrokenWorldError, JoinError, RegroupError, EvictedError:
    _public.__module__ = "multiworld"
