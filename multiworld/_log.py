"""The former path of this module, which extensions built before it moved still import."""

from multiworld._core.log import *  # noqa: F403
