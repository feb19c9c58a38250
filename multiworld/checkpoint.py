"""torch.distributed.checkpoint on any world, whether or not there is a default group."""

from multiworld._checkpoint import async_save, load, save

__all__ = ["async_save", "load", "save"]
