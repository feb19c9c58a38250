"""Writes a diagnosed world for people: a heading, a table of its members, and what is wrong."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from multiworld._cli.live.answers import World, processes_of
from multiworld._cli.tables import cell, escape, table

_MAX_RANKS = 8  # In one list.

_CONDITIONS = {
    "dead": "No member is left, and the last ones did not record that they had finished.",
    "finished": "All members have left.",
    "idle": "No member has used this world lately, and none is blocked in it.",
}


def describe(world: World) -> str:
    epoch = "" if world["epoch"] is None else f", in epoch {world['epoch']}"
    heading = f"World {world['name']!r} is {world['condition']}{epoch}."
    if not (members := processes_of(world)):
        return heading
    rows = [["RANK", "LABEL", "HOST", "PID", "STATE", "SECONDS", "STEP", "WAITING FOR", "IN"]]
    rows += map(_row, members)
    return "\n".join([heading, table(rows), *map(escape, _findings(world))])


def _row(member: dict[str, Any]) -> list[str]:
    seconds = member["seconds_in_state"]
    return [
        *(cell(member.get(key)) for key in ("rank", "label", "host", "pid", "state")),
        "-" if seconds is None else f"{seconds:.1f}",
        cell(member.get("step")),
        _numbers(member["waiting_for"]) or "-",
        escape(member["operation"] or "-"),
    ]


def _findings(world: World) -> Iterator[str]:
    if remark := _CONDITIONS.get(world["condition"]):
        yield remark
    for gone in world["dropped"]:
        who = f"{gone['label']!r}, {_ranks([gone['rank']])} of epoch {gone['epoch']},"
        yield f"{who} was lost {gone['seconds_ago']:.1f} s ago, and dropped: {gone['detail']}."
    if failure := world["failure"]:
        yield f"This epoch broke {failure['seconds_ago']:.1f} s ago: {failure['detail']}."
    if world["waiting"]:
        yield f"Newcomers that wait for a regroup: {world['waiting']}."
    if world["condition"] in ("dead", "finished"):
        return

    waiters = defaultdict(list)
    for member in world["members"]:
        for rank in member["waiting_for"]:
            waiters[rank].append(member)
    for member in processes_of(world):
        if problem := member["problem"]:
            who = _ranks([member["rank"]]).capitalize() if "rank" in member else "A spare"
            verb = "has" if problem == "left" else "is"
            line = f"{who}, {member['label']!r}, {verb} {problem}: {member['explanation']}."
            yield line + _describe_waiters(waiters[member["rank"]] if "rank" in member else [])


def _describe_waiters(members: Sequence[dict[str, Any]]) -> str:
    if not members:
        return ""
    first = max(members, key=lambda each: each["seconds_in_state"])
    who = _ranks([each["rank"] for each in members])
    return (
        f" It holds up {who}, for {first['seconds_in_state']:.1f} s so far, in"
        f" {first['operation']}."
    )


def _ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + _numbers(ranks)


def _numbers(ranks: Sequence[int]) -> str:
    rest = f" and {len(ranks) - _MAX_RANKS} more" if len(ranks) > _MAX_RANKS else ""
    return ",".join(map(str, ranks[:_MAX_RANKS])) + rest
