"""Runs `multiworld run` in a forked process, which saves it the import of torch."""

import os
import re
import signal
import sys
from pathlib import Path

from multiworld._cli import main

from harness import START_TIMEOUT, end_with_parent, until, without_lookup_warnings
from launcher.forking import fork_workers

FOLDER = Path(__file__).parent


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def has_ended(pid):
    return state_of(pid) in ("Z", None)


class Launcher:
    """Its processes have the labels `name`-r0.0 and so on. Methods take the part after `name`-."""

    def __init__(self, cluster, folder, name, words, environment, stdout=None, forks=False):
        self.name, self._folder, self._sent = name, folder, {}
        self._paths = [folder / f"{name}.{stream}" for stream in ("stdout", "stderr")]
        for path in self._paths:
            path.write_bytes(b"")

        def run():
            end_with_parent()
            os.setsid()
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
            if forks:
                fork_workers()
            for descriptor, path in enumerate(self._paths, 1):
                os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
            if stdout is not None:
                os.dup2(stdout, 1)
            sys.stderr = os.fdopen(2, "w", 1)
            sys.argv = ["multiworld", "run", *map(str, words)]
            os.environ.update({"MULTIWORLD_LABEL": name, **environment})
            return main()

        self.member = cluster.start(run)
        self.pid = self.member.process.pid

    @property
    def stdout(self):
        return self._paths[0].read_text()

    @property
    def stderr(self):
        return without_lookup_warnings(self._paths[1].read_text())

    @property
    def timeline(self):
        return "".join(re.findall(r"(?m)^\[multiworld [-\d :.]+\] (.*\n)", self.stderr))

    @property
    def started(self):
        return re.findall(rf"(?m)^{self.name}-(\S+) started", self.timeline)

    def until(self, condition):
        """Fails as soon as the launcher has exited without it."""

        def check():
            has_exited = self.member.process.exitcode is not None
            value = condition()
            assert value or not has_exited, self.stderr
            return value

        return until(check, START_TIMEOUT)

    def expect(self, pattern):
        """Waits for this in the timeline."""
        return self.until(lambda: re.search(pattern, self.timeline))

    def pid_of(self, process):
        return int(self.expect(rf"{self.name}-{process} started \(pid (\d+)\)")[1])

    def ready(self, *processes):
        for process in processes:
            self.until((self._folder / f"{self.name}-{process}.ready").exists)
            self.pid_of(process)  # The timeline is then complete up to its start.

    def signal(self, process, number=signal.SIGKILL):
        os.kill(self.pid_of(process), number)

    def send(self, process, source):
        """Has a puppet run `source`, and returns the file that exists until it has."""
        self._sent[process] = number = self._sent.get(process, -1) + 1
        (draft := self._folder / "draft").write_text(source)
        return draft.rename(self._folder / f"{self.name}-{process}.{number}")

    def call(self, process, source):
        path = self.send(process, source)
        self.until(lambda: not path.exists())

    def status(self):
        return self.member.result(START_TIMEOUT)
