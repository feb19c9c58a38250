"""A pytest plugin that pauses tests and their forked processes at random lines, to expose races.

Load it with `pytest -p delays`. It needs Python 3.12 or later. The pauses are not seeded, because
the order of processes cannot be replayed anyway.
"""

import atexit
import collections
import os
import random
import sys
from pathlib import Path
from time import sleep

import pytest

ROOT = Path(__file__).resolve().parent.parent

# For each folder: the chance of a pause before a line, and the longest pause in seconds.
PAUSES = {f"{ROOT}/tests/": (0.03, 0.15), f"{ROOT}/multiworld/": (0.002, 0.08)}
# The order in which processes call these functions matters most, so they pause far more often.
KEY_FUNCTIONS = {"create", "regroup", "abort", "destroy", "die", "freeze", "check_membership"}
KEY_PAUSE = 0.4, 0.3
# After this many runs a line no longer pauses, so that loops keep their speed.
MAX_RUNS = 8
TOOL_ID = 4  # Debuggers, profilers and coverage tools have other ids.

_random = random.SystemRandom()  # Forked processes must not make the same choices.
_runs = collections.Counter()
_first_lines = {}


def _before_line(code, line):
    folder = next((each for each in PAUSES if code.co_filename.startswith(each)), None)
    if folder is None:
        return sys.monitoring.DISABLE
    _runs[code, line] += 1
    if _runs[code, line] > MAX_RUNS:
        return sys.monitoring.DISABLE
    is_key = code.co_name in KEY_FUNCTIONS and _first_lines.setdefault(code, line) == line
    chance, longest = KEY_PAUSE if is_key else PAUSES[folder]
    if _random.random() < chance:
        sleep(longest * _random.random() ** 2)
    return None


def _restart():
    _runs.clear()
    sys.monitoring.restart_events()


def pytest_configure():
    if sys.version_info < (3, 12):
        raise pytest.UsageError("the plugin 'delays' needs Python 3.12 or later")


def pytest_collection_finish():
    sys.monitoring.use_tool_id(TOOL_ID, "delays")
    sys.monitoring.register_callback(TOOL_ID, sys.monitoring.events.LINE, _before_line)
    sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.LINE)
    os.register_at_fork(after_in_child=_restart)
    # The callback would fail once the interpreter has cleared this module.
    atexit.register(sys.monitoring.set_events, TOOL_ID, sys.monitoring.events.NO_EVENTS)


def pytest_runtest_setup():
    _restart()
