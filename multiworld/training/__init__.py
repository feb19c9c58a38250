"""Fault-tolerant data-parallel training.

A run in which replicas fail takes the same steps, on the same batches, as a run without failures.
"""

from multiworld.training._checkpoints import Checkpoints
from multiworld.training._replicas import Replicas
from multiworld.training._sampler import Sampler

__all__ = ["Checkpoints", "Replicas", "Sampler"]
