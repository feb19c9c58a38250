import pytest

from training.runs import Door


@pytest.fixture
def door():
    return Door()
