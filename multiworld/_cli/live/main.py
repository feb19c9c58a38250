"""The command itself."""

import contextlib
import json
import resource
from collections.abc import Callable

from multiworld._cli.live.answers import World, survey
from multiworld._cli.live.diagnosis import diagnose
from multiworld._cli.live.display import describe
from multiworld._options import secret_from_environment


def show(read_worlds: Callable[[], list[World]], as_json: bool) -> None:
    """Raises PermissionError if any world has another secret, after it has shown the others."""
    _raise_descriptor_limit()
    shown, refused = [], []
    for world, answers in survey(read_worlds):
        if any(answer.outcome == "wrong secret" for answer in answers):
            refused.append(world["name"])
        else:
            diagnose(world, answers)
            shown.append(world)
    if shown or not refused:
        text = "\n\n".join(map(describe, shown)) or "No worlds. One that finishes leaves the store."
        print(json.dumps(shown, indent=2) if as_json else text)
    if refused:
        problem = "is not the secret of" if secret_from_environment() else "must hold the secret of"
        names = ", ".join(map(repr, refused))
        raise PermissionError(f"MULTIWORLD_SECRET {problem} world {names}")


def _raise_descriptor_limit() -> None:
    """With a descriptor for each member, every one gets the whole timeout."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
