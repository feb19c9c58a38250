"""Fault-tolerant training, of replicated and of sharded models.

A run in which workers fail takes the same steps, on the same batches, as a run without failures.
"""

from multiworld.training._checkpoints import Checkpoints
from multiworld.training._replicas import Replicas
from multiworld.training._sampler import Sampler
from multiworld.training._shards.loop import Shards

__all__ = ["Checkpoints", "Replicas", "Sampler", "Shards"]
