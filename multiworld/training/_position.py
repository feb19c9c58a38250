"""How far a run has read its stream. It is healed and saved as JSON, and is never pickled.

The step number alone determines a step's samples. A position only shortens the way to them, and
proves that a process which reads the stream anew finds the samples that the run has trained on.
Any earlier position of the run therefore serves too.

The JSON is [format, layout, epoch, the epoch's first step, cursors]. A partition's cursor is
[steps, digest, has ended, snapshot], and a snapshot is null or [steps, digest, the loader's state].
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from multiworld._checks import large_integer

_FORMAT = 1

SAME_DATA = (
    "Every process needs the same samples in the same order, each time that it reads an epoch: use"
    " one seed, do not split the data by rank, and leave a stream's random changes to collate_fn"
)


class Snapshot(NamedTuple):
    """A `StatefulDataLoader`'s encoded state after `steps` steps, and the digest until then."""

    steps: int
    digest: str
    state: str


class Cursor(NamedTuple):
    """The place in one partition of a stream, within an epoch."""

    steps: int = 0  # How many steps it has given samples to.
    digest: str = ""  # Of all those samples.
    has_ended: bool = False
    # It lies some samples back, so that `digest` shows whether loading it was exact.
    snapshot: Snapshot | None = None

    def agrees_with(self, other: "Cursor") -> bool:
        return self[:3] == other[:3]

    @classmethod
    def from_json(cls, fields: Any) -> "Cursor":
        steps, digest, has_ended, snapshot = fields
        if snapshot is not None:
            earlier, its_digest, state = snapshot
            snapshot = Snapshot(large_integer("steps", earlier), str(its_digest), str(state))
        return cls(large_integer("steps", steps), str(digest), bool(has_ended), snapshot)


class Position(NamedTuple):
    layout: str  # Describes how the stream is cut into batches.
    epoch: int
    first_step: int  # Of that epoch.
    cursors: tuple[Cursor, ...]  # One for each partition.

    @property
    def end_step(self) -> int | None:
        """The first step of the next epoch, if it is known yet."""
        if not all(each.has_ended for each in self.cursors):
            return None
        return self.first_step + max(each.steps for each in self.cursors)

    def at_start_of(self, epoch: int, first_step: int) -> "Position":
        return Position(self.layout, epoch, first_step, (Cursor(),) * len(self.cursors))

    def encode(self) -> str:
        return json.dumps([_FORMAT, *self])

    @classmethod
    def decode(cls, text: str) -> "Position":
        try:
            version, *fields = json.loads(text)
            if version != _FORMAT:
                raise ValueError(f"it has format {version!r}, and this release reads {_FORMAT}")
            layout, epoch, first_step, cursors = fields
            numbers = large_integer("epoch", epoch), large_integer("first_step", first_step)
            if not cursors:
                raise ValueError("it has no partition")
            return cls(str(layout), *numbers, tuple(map(Cursor.from_json, cursors)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the stream's position cannot be read: {error}") from error


class PositionTracker:
    """The entry of the state that holds the position before the present step."""

    def __init__(self) -> None:
        self.step: Callable[[], int] = lambda: 0
        self._position: Position | None = None
        self._next: tuple[int, Position] | None = None  # An attempt's step, and what follows it.

    @property
    def position(self) -> Position | None:
        """It advances with the step, whether that commits or is skipped."""
        if self._next and self._next[0] < self.step():
            return self._next[1]
        return self._position

    @property
    def latest(self) -> Position | None:
        """The position that the last attempt has read up to, even if it has not committed."""
        return self._next[1] if self._next else self._position

    def propose(self, after_step: Position) -> None:
        self._position, self._next = self.position, (self.step(), after_step)

    def move_to(self, position: Position | None) -> None:
        self._position, self._next = position, None

    def state_dict(self) -> str | None:
        return None if self.position is None else self.position.encode()

    def load_state_dict(self, text: str | None) -> None:
        self.move_to(None if text is None else Position.decode(text))
