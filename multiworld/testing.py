"""Worlds for the tests of programs that use multiworld."""

from multiworld._run_ranks import run_ranks

__all__ = ["run_ranks"]
