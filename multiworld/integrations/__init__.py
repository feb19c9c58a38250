"""Fault-tolerant training in frameworks that own their loop. Each submodule needs its extra."""

__all__: list[str] = []
