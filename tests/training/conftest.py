import pytest
import torch._dynamo  # noqa: F401  DDP imports it, which is faster here than in every forked rank.

from training.runs import JoinGate


@pytest.fixture
def store(cluster):
    return cluster.start_store()


@pytest.fixture
def gate(store):
    return JoinGate(store)
