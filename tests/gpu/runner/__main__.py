"""Builds the extension and runs tests/gpu within one deadline. `make test-gpu` calls it.

The folder of results gets results.txt (a line for each test and finding), log.txt (all output,
tracebacks and stacks) and extension.zip. They are written as the run goes, so a kill loses nothing.

The stages are listed in order.py, most valuable first. With too few GPUs, all ranks share one and
each gets its own NCCL_HOSTID, which covers only NCCL's sockets.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu.runner import extension, order, results

ROOT = Path(__file__).resolve().parents[3]
LOG = "log.txt"
# Tests stop this many seconds before the deadline, which leaves time to dump a hung rank's stacks.
MARGIN = 10


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--previous", type=Path, help="an earlier run's folder, to resume from")
    parser.add_argument("--seconds", type=float, default=540, help="for the build and the tests")
    stages = [*order.STAGES]
    parser.add_argument("--stages", nargs="+", choices=[*stages, "failed"], default=stages)
    parser.add_argument("pytest", nargs="*", help="arguments for pytest, after --")
    arguments = parser.parse_args()

    folder = arguments.results = arguments.results.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in (results.FILE, extension.FILE) if arguments.previous else ():
        if (arguments.previous / name).exists() and not (folder / name).exists():
            shutil.copyfile(arguments.previous / name, folder / name)
    if "failed" in arguments.stages and not (folder / results.FILE).exists():
        parser.error(f"the stage 'failed' needs the {results.FILE} of an earlier run")
    return arguments


class Runner:
    def __init__(self, folder, deadline):
        self._folder = folder
        self._deadline = deadline
        path = folder / results.FILE
        path.touch()
        self._shown = path.stat().st_size

    def note(self, text):
        results.append(self._folder, "note", text)
        self._show_progress()

    def _show_progress(self):
        fresh, newline, _ = (
            (self._folder / results.FILE).read_bytes()[self._shown :].rpartition(b"\n")
        )
        self._shown += len(fresh + newline)
        for line in fresh.decode().splitlines():
            if not line.startswith("started"):
                print(line, flush=True)

    def run_python(self, *arguments):
        """Runs Python, kills all that it started, and returns whether it succeeded in time."""
        # PYTHONUNBUFFERED also applies to C's stdout, where NCCL writes its warnings.
        environment = {"NCCL_DEBUG": "WARN", **os.environ, "PYTHONUNBUFFERED": "1"}
        with (self._folder / LOG).open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=os.setpgrp,
            )
        try:
            while process.poll() is None and time.monotonic() < self._deadline:
                time.sleep(0.1)
                self._show_progress()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode is None:
            self.note("the deadline has passed")
        self._show_progress()
        return process.wait() == 0

    def build(self):
        built = extension.Extension(ROOT)
        if built.restore(self._folder):
            self.note("the sources are unchanged, so the saved extension is used")
            return True
        if succeeded := self.run_python("setup.py", "--quiet", "build_ext", "--inplace"):
            built.save(self._folder)
        self.note("the extension is built" if succeeded else "the build failed")
        return succeeded

    def test(self, stages, extra):
        return self.run_python(
            *("-m", "pytest", "-p", "gpu.runner.plugin", "-m", "not virtual"),
            *("--capture=no", "--no-summary", "--tb=short", "--continue-on-collection-errors"),
            *(
                "-o",
                "testpaths=tests/gpu",
                "--ignore=tests/gpu/runner",
                f"--results={self._folder}",
            ),
            *(f"--stages={' '.join(stages)}", f"--deadline={self._deadline - MARGIN}", *extra),
        )


def main():
    start = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    arguments = parse_arguments()
    runner = Runner(arguments.results, start + arguments.seconds)
    runner.note(f"a run of stages {' '.join(arguments.stages)} begins on {time.ctime()}")
    succeeded = runner.build() and runner.test(arguments.stages, arguments.pytest)
    runner.note(f"the run took {time.monotonic() - start:.0f} s")
    if not succeeded:
        sys.exit(f"Something failed: see {arguments.results / LOG}")


if __name__ == "__main__":
    main()
