"""The part of the runner inside pytest: the order, the time limits and the results."""

import time
from pathlib import Path

import pytest

from gpu.runner import order, results

# The default time limit per test, in seconds. A `timeout` mark overrides it.
DEFAULT_LIMIT = 75
# With less time left, a test would be cut off while its ranks still start CUDA.
MIN_TIME_LEFT = 10


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="the folder for the results")
    parser.addoption("--stages", help="the stages to run, with spaces between them")
    parser.addoption("--deadline", type=float, help="when to stop, as time.monotonic() counts")


def pytest_configure(config):
    config.pluginmanager.register(Schedule(config))


def name_of(test):
    return test.nodeid.removeprefix("tests/gpu/")


class Schedule:
    def __init__(self, config):
        self._folder = config.getoption("results")
        self._stages = config.getoption("stages").split()
        self._can_share = True
        self._out_of_time = []
        self._reports = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        failed = results.failed(self._folder) if "failed" in self._stages else set()

        def is_chosen(item):
            name = name_of(item)
            # A file that cannot be imported is recorded under its own name.
            file = name.partition("::")[0]
            return (
                name in {order.PROBE, *failed}
                or file in failed
                or order.position(name)[0] in self._stages
            )

        def priority(item):
            stage, index = order.position(name := name_of(item))
            is_slow = stage == "rest" and item.get_closest_marker("slow") is not None
            return name != order.PROBE, list(order.STAGES).index(stage), is_slow, index

        items[:] = sorted(filter(is_chosen, items), key=priority)
        for file in failed & {name_of(item).partition("::")[0] for item in items}:
            results.append(self._folder, "passed", file, "it can be imported now")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        name, left = name_of(item), item.config.getoption("deadline") - time.monotonic()
        if left < MIN_TIME_LEFT:
            self._out_of_time.append(name)
            item.add_marker(pytest.mark.skip(reason="no time is left"))
            return (yield)

        own = item.get_closest_marker("timeout")
        limit = min(own.args[0] if own else DEFAULT_LIMIT, left)
        item.add_marker(pytest.mark.timeout(limit), append=False)
        print(f"\n===== {name} =====")
        results.append(self._folder, "started", name)
        with pytest.MonkeyPatch.context() as patch:
            if not self._can_share:
                patch.setenv("GPU_TESTS_CANNOT_SHARE", "1")
                if name.startswith(tuple(order.OVER_THE_HOST)):
                    patch.setenv("MULTIWORLD_TRANSPORT", "host")
            return (yield)

    def pytest_runtest_logreport(self, report):
        name = name_of(report)
        if name in self._out_of_time:
            return
        self._reports.append(report)
        if report.failed:
            print(f"\n{report.longreprtext}")
        if report.when != "teardown":
            return

        reports, self._reports = self._reports, []
        seconds = f"{sum(each.duration for each in reports):.1f} s"
        if any(each.failed for each in reports):
            results.append(self._folder, "FAILED", name, seconds)
            if name == order.PROBE:
                self._can_share = False
                results.append(self._folder, "note", 'only one rank and transport="host" remain')
        elif skips := [each.longrepr[2] for each in reports if each.skipped]:
            results.append(self._folder, "skipped", name, skips[0].removeprefix("Skipped: "))
        else:
            results.append(self._folder, "passed", name, seconds)

    def pytest_collectreport(self, report):
        if report.failed:
            print(f"\n{report.longreprtext}")
            results.append(self._folder, "FAILED", name_of(report), "it cannot be imported")

    def pytest_sessionfinish(self):
        if names := self._out_of_time:
            results.append(self._folder, "note", f"no time for {len(names)} tests, from {names[0]}")
