"""The communicator of cisco-open/pymultiworld 0.2.3."""

from multiworld._compat.communicator import WorldCommunicator
from multiworld._errors import BrokenWorldError as BrokenWorldException

__all__ = ["BrokenWorldException", "WorldCommunicator"]
