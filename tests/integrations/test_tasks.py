"""Which replicas work together, when they are at different tasks."""

import pytest

from multiworld.training._status import Status
from multiworld.training._tasks import _HAS_BEGUN, _NEEDS_ALL, select_turn

IDLE = Status(0, 0, 0, 0)
SAVE, EVALUATE, GATHER = (IDLE._replace(task=each) for each in (8, 16, 24 | _NEEDS_ALL))


def begun(status, is_done=False):
    return status._replace(task=status.task | _HAS_BEGUN, task_is_done=is_done)


@pytest.mark.parametrize(
    ("statuses", "ranks"),
    [
        ([IDLE, SAVE, SAVE], [1, 2]),
        ([SAVE, SAVE, EVALUATE], [2]),
        ([GATHER, SAVE, SAVE], [1, 2]),
        ([SAVE, begun(EVALUATE), EVALUATE], [1, 2]),
        ([GATHER, begun(GATHER), begun(GATHER, is_done=True)], [0, 1, 2]),
        ([GATHER, begun(GATHER, is_done=True), SAVE], [1]),
    ],
    ids=[
        "a newcomer takes no part",
        "the few go first",
        "a gather waits for all",
        "a task under way goes on",
        "one has missed the first exchange",
        "one has missed the last exchange",
    ],
)
def test_whose_turn_it_is(statuses, ranks):
    assert select_turn(statuses) == ranks
