"""The exceptions. The extension looks them up here by name."""

import torch.distributed as dist


class BrokenWorldError(dist.DistBackendError):
    """A world's epoch has failed, and with it all its pending and later operations.

    Attributes:
        world: The world's name.
        epoch: The epoch that broke.
        ranks: The culprits: those that failed first, not those that failed as a result.
        cause: "exited", "silent", "left", "timeout", "aborted", "mismatch" or "nccl".
        labels: The labels of `ranks`, in order. Empty if the error was made without them.
    """

    def __init__(
        self,
        message: str,
        world: str = "",
        epoch: int = 0,
        ranks: tuple[int, ...] = (),
        cause: str = "aborted",
        labels: tuple[str, ...] = (),
    ) -> None:
        super().__init__(message)
        self.world = world
        self.epoch = epoch
        self.ranks = ranks
        self.cause = cause
        self.labels = labels


class JoinError(dist.DistBackendError):
    """The world did not form. The message names the missing ranks or the cause."""


class RegroupError(dist.DistBackendError):
    """A regroup has not reached a healthy epoch, as with too few members, no majority or no store.

    This member still belongs to the world, and may regroup again or destroy it. The world may be
    broken, and may have moved to a later epoch, so read its `rank` and `size` again.

    `dist.shrink_group` and `dist._reconfigure` raise it if the members that they name do not all
    come, or give different lists. The group is then in the new epoch, broken and with its new
    ranks.
    """


class EvictedError(RegroupError):
    """The other members went on without this one, which was paused, cut off or late.

    Its world is destroyed. It can come back as a newcomer, through `join_world`.
    """


class WaitTimeoutError(TimeoutError, dist.DistBackendError):
    """`Work.wait(timeout)` ran out. The operation goes on, and the world is unharmed."""


# Tracebacks and pickles then name the public module, which never moves.
for _public in BrokenWorldError, JoinError, RegroupError, EvictedError:
    _public.__module__ = "multiworld"
