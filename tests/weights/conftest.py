import pytest

from weights.support import Stream


@pytest.fixture
def stream(cluster, tmp_path):
    return Stream(cluster, f"file://{tmp_path}/store")
