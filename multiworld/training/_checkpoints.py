"""`Checkpoints`, and how the processes of one replica save and restore a state together."""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from multiworld._checks import large_integer
from multiworld._codec.manifest import Builder, MismatchError
from multiworld.training import _checkpoint_files as files
from multiworld.training._checkpoint_folder import Folder, FormatError
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._snapshot import Snapshot
from multiworld.training._state import State
from multiworld.training._status import NO_STEP
from multiworld.training._summary import require_outline, restore, summarize

_log = logging.getLogger("multiworld.training")


class Checkpoints:
    """Tells `Replicas` or `Shards` where to save its state and how often, and where to resume.

    A save copies the state to host memory, and a thread writes it. While one save is under way the
    next is put off, and a save that fails only logs an error. A loop also saves after its last
    step, unless it is left by `break`.

    To resume, a replica needs the same keys, tensors, device types, optimizer classes and sampler,
    and for `Replicas` the same sharding. A checkpoint that cannot be read, or has a wrong checksum,
    is renamed to "damaged-...", and the one before it is loaded. If none can be read, or they are
    another program's, `steps()` raises `ValueError`. A fake world neither saves nor resumes.

    The files have the format of `torch.distributed.checkpoint`, which holds pickles. Resuming runs
    no code from them, but `dcp.load` unpickles them, and so does a save when it reads back the
    files that it has just written. So let only those whom you trust write to the folder.

    Args:
        folder: A folder of this run's own, which all its processes can reach. It is created when
            needed.
        every: The number of steps between two saves.
        keep: How many of the latest checkpoints to keep. None keeps all.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, every: int = 100, keep: int | None = 3
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder must be a path, not {folder!r}")
        if not os.fspath(folder) or "://" in os.fspath(folder):
            raise ValueError(f"folder must be a path in the file system, not {folder!r}")
        self._folder = Folder(Path(folder).absolute())
        _check_folder(self._folder.path)
        self._every = large_integer("every", every, lowest=1)
        self._keep = None if keep is None else large_integer("keep", keep, lowest=1)

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder.path)!r}, every={self._every}, keep={self._keep})"


def _check_folder(path: Path) -> None:
    """Reports now what the first save would find, perhaps hours later. It creates nothing."""
    nearest = next((each for each in (path, *path.parents) if os.path.exists(each)), path)
    if os.path.isfile(nearest):
        raise ValueError(f"folder must be a folder, but {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):  # No error, since a run can still resume.
        _log.warning("saves in %s will fail: this process may not write to %s", path, nearest)


class Saver:
    """Saves one step at a time, on a thread. All shards of the replica make the same calls."""

    def __init__(self, checkpoints: Checkpoints, state: State, shards: ReplicaGroup) -> None:
        self._folder = checkpoints._folder
        self._every, self._keep = checkpoints._every, checkpoints._keep
        self._state, self._shards = state, shards
        self._snapshot = Snapshot()
        self._thread: threading.Thread | None = None
        self._unchecked: tuple[int, Path] | None = None  # The save that `_wait` has yet to check.
        self._is_logged = False  # Whether this shard has logged its success or its failure.
        self._latest: int | None = None  # The step last saved or tried, once the folder is read.
        self._reached = 0  # Checkpoints up to this step are the run's own, though it has gone back.
        self._ended = NO_STEP
        self._outdated = NO_STEP  # A step whose state has changed since any save of it began.
        self._replaces = False  # Whether the last save replaces a checkpoint of its step.

    @property
    def ended(self) -> int:
        """The last step whose save is known to have succeeded or failed."""
        return NO_STEP if self._ended == self._outdated else self._ended

    def outdate(self, step: int) -> None:
        """Has the next save of this step replace any earlier one."""
        self._outdated = step

    def is_due(self, step: int) -> bool:
        """Returns whether `save_if_due` may have something to do."""
        latest = self._latest_as_of(step)
        return latest is None or step // self._every > max(latest, 0) // self._every

    def save_if_due(self, step: int) -> None:
        """Never waits for the disk: while a save is under way, the next is put off."""
        if self._wait(0):
            self._look_up(step)
            if self.is_due(step):
                self._start(step)

    def save(self, step: int, patience: float | None) -> None:
        """Saves `step`, waiting at most about `patience` seconds. Repeat until `ended == step`."""
        if self._wait(patience):
            self._look_up(step)
            if self._latest != step or self._outdated == step:
                self._start(step)
                self._wait(patience)

    def start_over(self, reached: int) -> None:
        """Forgets what the shards agreed on, after a change of members. A save may be under way."""
        self._unchecked, self._latest, self._ended, self._reached = None, None, NO_STEP, reached

    def join(self) -> None:
        """Waits for this process's part of a save. The other shards need not make this call."""
        if self._thread is not None:
            self._thread.join()

    def _latest_as_of(self, step: int) -> int | None:
        """Returns None if the folder must be read, as after the run has gone back to a save."""
        is_known = self._latest is not None and self._latest <= max(step, self._reached)
        return self._latest if is_known else None

    def _look_up(self, step: int) -> None:
        """Finds how far the previous saver has come, which may have died in a save."""
        if self._latest_as_of(step) is None:
            found = [NO_STEP]
            with contextlib.suppress(OSError):  # The save will report it.
                found += (each for each in self._folder.steps() if each <= max(step, self._reached))
            self._latest = self._ended = self._shards.max([max(found)])[0]

    def _wait(self, patience: float | None) -> bool:
        """Returns whether no shard is writing."""
        if self._thread is not None:
            self._thread.join(patience)
        is_writing = self._thread is not None and self._thread.is_alive()
        is_writing, is_logged = map(bool, self._shards.max([is_writing, self._is_logged]))
        if is_writing:
            return False
        if self._unchecked and not is_logged:
            problem = "some of its files are missing. All processes must reach the same folder"
            self._give_up(*self._unchecked, FileNotFoundError(problem))
        self._unchecked = None
        if self._latest is not None:
            self._ended = self._latest
        return True

    def _start(self, step: int) -> None:
        self._replaces = self._latest == step
        if self._outdated == step:
            self._outdated = self._ended = NO_STEP
        self._latest = step
        path = self._folder.incomplete(step, self._shards.max([secrets.randbits(62)])[0])
        self._unchecked, self._is_logged = (step, path), False
        with self._logging_errors(step, path):
            self._snapshot.take(self._state.state_dicts())
            manifest = {"step": step, "shards": self._shards.count} | self._summarize()
            arguments = step, path, self._shards.index, manifest
            # It is no daemon, so that a program that ends lets it finish.
            self._thread = threading.Thread(
                target=self._write, args=arguments, name="mw-checkpoint", daemon=False
            )
            self._thread.start()

    def _summarize(self) -> dict[str, Any]:
        return summarize(self._state)

    def _write(self, step: int, path: Path, shard: int, manifest: dict[str, Any]) -> None:
        began, count, whole = time.monotonic(), manifest["shards"], None
        with self._logging_errors(step, path):
            files.write_part(path, self._snapshot, shard, manifest)
            if files.has_all_parts(path, count):
                whole = self._folder.claim(path, step)  # Several shards may have seen them all.
        if whole:
            with self._logging_errors(step, whole):
                files.merge_parts(whole, count)
                self._folder.publish(whole, step, self._keep, replaces=self._replaces)
                self._is_logged, seconds = True, time.monotonic() - began
                _log.info("saved %s in %.3f s", self._folder.checkpoint(step), seconds)

    @contextlib.contextmanager
    def _logging_errors(self, step: int, path: Path) -> Iterator[None]:
        try:
            yield
        except dist.DistError:  # A `state_dict()` may communicate inside this replica.
            raise
        except Exception as error:
            self._give_up(step, path, _cause(error))

    def _give_up(self, step: int, path: Path, cause: BaseException) -> None:
        self._is_logged = True
        self._folder.remove(path, step)
        with contextlib.suppress(OSError):
            self._folder.remove_incomplete(step - 1)  # Dead savers' files may fill the disk.
            is_superseded = max(self._folder.steps(), default=NO_STEP) >= step
            if is_superseded and isinstance(cause, FileNotFoundError):
                return  # Another replica was quicker, and has removed what this one wrote.
        kind = type(cause).__name__
        _log.error("could not save step %d in %s: %s: %s", step, self._folder.path, kind, cause)


def _cause(error: BaseException) -> BaseException:
    """Torch reports a full disk as a RuntimeError, raised while the OSError is handled."""
    found: BaseException | None = error
    while found is not None and not isinstance(found, OSError):
        found = found.__context__
    return found or error


class Restorer:
    """Loads the latest checkpoint that is undamaged. All shards make the same calls."""

    def __init__(self, checkpoints: Checkpoints, state: State, shards: ReplicaGroup) -> None:
        self._folder, self._state, self._shards = checkpoints._folder, state, shards

    def latest(self, other_than: Container[int] = ()) -> int:
        steps = (each for each in self._folder.steps() if each not in other_than)
        return self._shards.max([max(steps, default=NO_STEP)])[0]

    def restore(self, gpu: torch.device | None) -> int:
        """Returns the step.

        Raises:
            ValueError: No checkpoint can be read, or the latest is of another program or format.
        """
        damaged: list[int] = []
        step = self.latest()
        while step != NO_STEP:
            path, problem = self._folder.checkpoint(step), None
            on_mismatch = f"this replica's state does not match {path}"
            try:
                manifest, values = self._read(step, gpu)
            except (FormatError, dist.DistError):
                raise
            except MismatchError as error:
                raise ValueError(f"{on_mismatch}: {error}") from None
            except Exception as error:
                problem = error
                _log.error("could not read %s: %r", path, error)
            if not self._shards.max([problem is not None])[0]:
                restore(self._state, values, manifest, on_mismatch)
                for each in damaged if self._shards.index == 0 else ():
                    self._folder.set_aside(each)
                _log.info("resumed from %s", path)
                return step
            damaged.append(step)
            step = self.latest(damaged)  # An evicted saver may have replaced it with a later one.
        raise ValueError(
            f"none of the checkpoints in {self._folder.path} can be read, as the log explains: to"
            " start anew, remove them"
        )

    def _read(self, step: int, gpu: torch.device | None) -> tuple[dict[str, Any], dict[str, Any]]:
        state, shards, path = self._state, self._shards, self._folder.checkpoint(step)
        own = state.state_dicts()  # It comes first, since it may need the other shards.
        if (count := files.read_manifest(path, 0)["shards"]) != shards.count:
            raise MismatchError(f"a replica has {shards.count} processes here, but {count} there")
        manifest = self._read_manifest(step, shards.index)
        require_outline(state, manifest)
        builder = Builder(state.parameters(), gpu)
        values = builder.build(manifest["state"], own, "state")
        builder.check_aliasing(manifest["twins"])
        files.read_tensors(path, manifest["tensors"], builder.tensors)
        return manifest, values

    def _read_manifest(self, step: int, shard: int) -> dict[str, Any]:
        manifest = files.read_manifest(self._folder.checkpoint(step), shard)
        if manifest["step"] != step:
            raise ValueError(f"it holds step {manifest['step']}")
        return manifest
