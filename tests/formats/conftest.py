import pytest


@pytest.fixture(params=["tcp", "file"])
def store(request, cluster, tmp_path):
    return cluster.start_store() if request.param == "tcp" else f"file://{tmp_path}/store"
