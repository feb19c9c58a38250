"""The manager of cisco-open/pymultiworld 0.2.3, so that programs written for it run unchanged."""

from multiworld._compat.manager import WorldManager

__all__ = ["WorldManager"]
