"""Fixtures of the fault tests."""

import pytest


@pytest.fixture(params=["store", "majority"])
def meeting(request, cluster):
    return {"store": cluster.start_store(), "arbiter": request.param, "heartbeat_timeout": 1}
