"""The former path of this module, which extensions built before it moved still import."""

from multiworld._c10d.private.callers import *  # noqa: F403
