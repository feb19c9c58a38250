"""Fixtures of the fault tests."""

import pytest


@pytest.fixture(params=["store", "majority"])
def world_args(request, cluster):
    """Arguments of `create_world` for a separate store process, once with each arbiter."""
    return {"store": cluster.start_store(), "arbiter": request.param, "heartbeat_timeout": 1}
