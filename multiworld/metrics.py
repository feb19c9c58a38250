"""The figures of this process's worlds, for Prometheus."""

from multiworld._collector import Collector

__all__ = ["Collector"]
