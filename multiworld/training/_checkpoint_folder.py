"""The names in a folder of checkpoints.

    step-00000300/            A checkpoint.
    .incomplete-300-<token>/  One that is being written or removed. A later save deletes it.
    replaced-300-<token>/     One that has given up its name to a newer save of the same step. It is
                              that step's checkpoint until the newer one has taken the name.
    losses-00000307.json      How many replicas that step has cost, for a run that resumes.
    damaged-step-...          One that could not be read. It is never deleted.

A checkpoint gets its name, and loses it, by one rename. So whatever has such a name is whole, at
whichever moment a process dies. Any number of processes may write at once, since a process gives an
incomplete checkpoint a name that only it knows before it completes or removes it.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

FORMAT = 1

_COMPLETE = re.compile(r"step-([0-9]{8,})")
_INCOMPLETE = re.compile(r"\.incomplete-([0-9]+)-[0-9a-f]+")
_REPLACED = re.compile(r"replaced-([0-9]+)-[0-9a-f]+")
_LOSSES = re.compile(r"losses-([0-9]{8,})\.json")

_log = logging.getLogger("multiworld.training")


class FormatError(ValueError):
    """A file has a format that this release does not know."""


def write_json(path: Path, content: dict[str, Any], *, sync: bool) -> None:
    """Replaces the file in one step, and adds the format. With `sync` it waits for the disk."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("w") as file:
            json.dump({"format": FORMAT} | content, file)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_text())
    if content["format"] != FORMAT:
        raise FormatError(
            f"{path} has format {content['format']!r}, but this release of multiworld reads format"
            f" {FORMAT}: upgrade it"
        )
    return content


def _sync_entries(folder: Path) -> None:
    """Makes the folder's names survive a loss of power, where the file system can do that."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        return sorted({step for step, _ in self._matching(_COMPLETE, _REPLACED)})

    def checkpoint(self, step: int) -> Path:
        """Returns where the checkpoint of `step` is, or else where it will be."""
        if os.path.exists(usual := self._usual(step)):
            return usual
        return dict(self._matching(_REPLACED)).get(step, usual)

    def incomplete(self, step: int, token: int) -> Path:
        """Returns where a save writes. `token` tells it from other saves of that step."""
        return self.path / f".incomplete-{step}-{token:x}"

    def claim(self, path: Path, step: int) -> Path | None:
        """Returns a new, incomplete name of `path`, or None if another process has taken it."""
        try:
            return path.rename(self.incomplete(step, secrets.randbits(62)))
        except FileNotFoundError:
            return None

    def remove(self, path: Path, step: int) -> None:
        """Removes what it can. No process can publish `path` once a file of it is gone."""
        with contextlib.suppress(OSError):
            if claimed := self.claim(path, step):
                shutil.rmtree(claimed, ignore_errors=True)

    def publish(self, written: Path, step: int, keep: int | None, replaces: bool = False) -> None:
        """Makes `written` the checkpoint of `step`, and removes what that makes useless."""
        _sync_entries(written)
        usual = self._usual(step)
        if replaces:  # A rename cannot replace a folder, and not every file system can swap two.
            with contextlib.suppress(FileNotFoundError):
                usual.rename(self.path / f"replaced-{step}-{secrets.token_hex(8)}")
        elif (latest := max(self.steps(), default=-1)) >= step:
            _log.warning(
                "%s was there before this process had saved step %d. Either an evicted replica"
                " still saves, or another run uses this folder: each run needs its own",
                *(self.checkpoint(latest), step),
            )
        # They are listed first, since another saver may replace this checkpoint in its turn.
        replaced = self._matching(_REPLACED)
        if not usual.exists():
            written.rename(usual)
        _sync_entries(self.path)
        for other, path in replaced:
            if self._usual(other).exists():
                self.remove(path, other)
        for old in [each for each in self.steps() if each <= step][: -keep if keep else 0]:
            self.remove(self.checkpoint(old), old)
        self.remove_incomplete(step)
        for other, path in self._matching(_LOSSES):
            if other < step:
                path.unlink(missing_ok=True)

    def remove_incomplete(self, last_step: int) -> None:
        for step, path in self._matching(_INCOMPLETE):
            if step <= last_step:
                self.remove(path, step)

    def set_aside(self, step: int) -> None:
        """Renames a checkpoint that cannot be read, so that the step can be saved again."""
        name = f"damaged-{self._usual(step).name}-{secrets.token_hex(4)}"
        with contextlib.suppress(OSError):
            self.checkpoint(step).rename(self.path / name)

    def write_losses(self, step: int, count: int) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self._losses(step), {"replicas": count}, sync=False)  # All wait for it.
        except OSError as error:
            _log.error("could not record in %s what step %d has cost: %s", self.path, step, error)

    def forget_losses(self, step: int) -> None:
        with contextlib.suppress(OSError):
            self._losses(step).unlink()

    def read_losses(self) -> dict[int, int]:
        counts = {}
        for step, path in self._matching(_LOSSES):
            try:
                counts[step] = min(max(int(read_json(path)["replicas"]), 0), 2**32)
            except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
                _log.error("ignored %s, which cannot be read: %r", path, error)
        return counts

    def _usual(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def _losses(self, step: int) -> Path:
        return self.path / f"losses-{step:08d}.json"

    def _matching(self, *patterns: re.Pattern[str]) -> list[tuple[int, Path]]:
        try:
            paths = list(self.path.iterdir())
        except FileNotFoundError:
            return []
        matches = ((each.fullmatch(path.name), path) for path in paths for each in patterns)
        return sorted((int(found[1]), path) for found, path in matches if found)
