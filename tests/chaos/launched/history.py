"""Reads the events that the workers report, and checks them."""

import contextlib
import dataclasses
import json

import torch

from chaos.launched.train import fault_free_weights

# One step changes a weight by about 1e-6. Uneven shares change only how sums are rounded.
_TOLERANCE = 1e-12


@dataclasses.dataclass
class Replica:
    label: str
    pids: list[int] = dataclasses.field(default_factory=list)
    floor: int = 0  # The steps that were safe when it joined, which it must not repeat.
    step: int = 0  # The last that it has committed, and the world's size then.
    size: int = 0
    kinds: set[str] = dataclasses.field(default_factory=set)  # Of the events that it has reported.
    errors: list[str] = dataclasses.field(default_factory=list)
    is_hit: bool = False  # Whether a fault may have ended it.
    was_resumed: bool = False  # After a freeze, for which it may be dropped even later.

    @property
    def launcher(self):
        return self.label.partition("-")[0]


class History:
    def __init__(self, path, findings):
        path.touch()
        self._path, self._offset, self._findings = path, 0, findings
        self.replicas = {}
        self.step = 0  # The highest that has been committed since the run last went back.
        self.may_return_to = (
            None  # A checkpoint's step, while a fault may have destroyed the state.
        )
        self._weights = []

    def update(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        for line in lines.split(b"\n"):
            with contextlib.suppress(json.JSONDecodeError):
                self._apply(json.loads(line))

    def _apply(self, event):
        label, kind = event["replica"], event["kind"]
        replica = self.replicas.setdefault(label, Replica(label))
        if kind == "started":
            replica.pids.append(event["pid"])
        elif kind == "joined" and "committed" not in replica.kinds:
            replica.floor = self.step if self.may_return_to is None else self.may_return_to
        elif kind == "raised":
            replica.errors.append(event["error"])
        elif kind == "committed":
            if event["step"] <= replica.floor:
                self._findings.append(f"lost steps: {event} after step {replica.floor} was safe")
            replica.step, replica.size, replica.floor = event["step"], event["size"], 0
            self.step = max(self.step, replica.step)
        if kind == "committed" or kind == "finished":
            self._weights.append(event)
        replica.kinds.add(kind)

    def check_weights(self):
        """Compares all reported weights with a fault-free run's. Returns how many there were."""
        expected = fault_free_weights(max((each["step"] for each in self._weights), default=0))
        for event in self._weights:
            rows = expected[event["step"]][event["shard"] :][: len(event["weights"])]
            found, wanted = (torch.tensor(x, dtype=torch.float64) for x in (event["weights"], rows))
            if not (found - wanted).abs().max() <= _TOLERANCE:
                self._findings.append(f"wrong weights: {event}, and not {rows}")
                break
        return len(self._weights)
