"""Data-parallel training that outlives its workers.

A run with failures takes the same steps, on the same batches, as a run without.
"""

from multiworld.training._replicas import Replicas
from multiworld.training._sampler import Sampler

__all__ = ["Replicas", "Sampler"]
