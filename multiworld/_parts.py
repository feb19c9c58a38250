"""The former path of this module, which extensions built before it moved still import."""

from multiworld._core.subworlds import *  # noqa: F403
