"""Asks the members that a store lists. `csrc/control/status_report.h` describes their reports."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from multiworld._extension import C
from multiworld._options import secret_from_environment

# How long a member has to answer. All are asked at once.
TIMEOUT = 3.0

World = dict[str, Any]


class Answer(NamedTuple):
    outcome: str
    why: str
    report: dict[str, Any] | None


def processes_of(world: World) -> list[dict[str, Any]]:
    return [*world["members"], *world["spares"]]


def survey(read_worlds: Callable[[], list[World]]) -> list[tuple[World, list[Answer]]]:
    """Returns each world with the answers of its members, followed by those of its spares."""
    first = _ask(read_worlds())
    if not any(_has_moved_on(*each) for each in first):
        return first
    return _ask(read_worlds())


def _ask(worlds: list[World]) -> list[tuple[World, list[Answer]]]:
    targets = []
    for world in worlds:
        for member in processes_of(world):
            host, _, port = member["address"].rpartition(":")
            targets.append((world["name"], int(member["id"], 16), host.strip("[]"), int(port)))
    answers = itertools.starmap(Answer, C.ask_members(targets, secret_from_environment(), TIMEOUT))
    return [(world, [next(answers) for _ in processes_of(world)]) for world in worlds]


def _has_moved_on(world: World, answers: list[Answer]) -> bool:
    """Whether the world has formed or regrouped since its record was read."""
    epochs = [each.report["epoch"] for each in answers if each.report]
    recorded = -1 if world["epoch"] is None else world["epoch"]
    return any(epoch is not None and epoch > recorded for epoch in epochs)
