"""Turns the members' answers into the fields that `--live` adds to a world.

Later releases may add fields to those of a world:
    condition: "running", "forming", "hung", "broken", "idle", "dead", "finished" or "unknown".
    failure: None, or the `cause`, `ranks`, `detail` and `seconds_ago` of this epoch's failure.
    dropped: The last members that regroups have left out, oldest first, each with `id`, `label`,
        `host`, `pid`, `epoch`, `rank`, `cause`, `detail` and `seconds_ago`.

And to those of a member or spare:
    state: "running", "waiting", "spare" or "unreachable".
    seconds_in_state: The age of its wait, or the time since it last used the world, or the age of
        the failure that names it.
    operation: What it waits in, for people.
    waiting_for: The ranks at the end of its chain of waits. In a deadlock, those that it waits for
        directly.
    step: The step that it has reached, if it trains.
    problem, explanation: What is wrong with it, as a word and as a sentence, or None.

A member waits while a collective of its own can make no progress, while something waits for a send
or receive of its own, while an operation on CUDA tensors has been pending for 16 ms, and while it
is in `regroup()`. A wait in a group of a mesh counts for the mesh's world.
"""

from collections import defaultdict
from typing import Any

from multiworld._cli.live.answers import Answer, World, processes_of
from multiworld._cli.live.waits import Report, WaitGraph

# A member that has kept others waiting for this many seconds is late, and then stuck.
LATE_AFTER = 1.0
STUCK_AFTER = 10.0
# A member is slow if another spends this part of its time waiting for it, and it waits far less.
SLOW_SHARE = 0.2

# By the outcome of asking a member that gave no report: the problem, and its explanation.
_NO_REPORT = {
    "exited": ("dead", "nothing listens at its address"),
    "left": ("left", "it is no longer in this world"),
    "frozen": ("frozen", "its host takes connections, but the process does not answer"),
    "no route": ("cut off", "no connection to its address can be opened"),
    "unreadable": ("unreadable", "it gave no report"),
}
_DEPARTURES = {
    "exited": "it exited",
    "silent": "it fell silent",
    "left": "it left",
    None: "it did not take part in the regroup",
}


def diagnose(world: World, answers: list[Answer]) -> None:
    """Adds to `world` and to its members."""
    members = world["members"]
    for member, answer in zip(processes_of(world), answers, strict=True):
        _describe_alone(member, answer)
    reports = {
        rank: answer.report
        for rank, answer in enumerate(answers[: len(members)])
        if answer.report and _is_from_recorded_epoch(answer.report, world)
    }
    world["failure"] = _first_failure(reports)
    world["dropped"] = _dropped([each.report for each in answers if each.report])
    _explain_absences(world, reports)

    silent = {each["rank"] for each in members if each["problem"] in ("frozen", "cut off")}
    graph = WaitGraph(reports, silent)
    for rank, report in reports.items():
        wait = graph.waits.get(rank)
        members[rank] |= {
            "state": "waiting" if wait else "running",
            "operation": wait.operation if wait else None,
            "waiting_for": graph.waiting_for(rank),
            "seconds_in_state": round(wait.seconds if wait else report["idle"], 3),
        }
    _find_slow(members, reports)
    _find_stuck(members, reports, graph)
    _find_deadlocks(members, graph)
    world["condition"] = _condition(world, reports, graph)


def _is_from_recorded_epoch(report: Report, world: World) -> bool:
    """Otherwise its ranks are not those of the record."""
    return (report["epoch"], report["size"]) == (world["epoch"], len(world["members"]))


def _describe_alone(member: dict[str, Any], answer: Answer) -> None:
    """Fills in what holds unless the member turns out to be in the recorded epoch."""
    member |= {"state": "unreachable", "waiting_for": [], "seconds_in_state": None}
    member |= {"operation": None, "problem": None, "explanation": None}
    if (report := answer.report) is None:
        problem, explanation = _NO_REPORT[answer.outcome]
        _blame(member, problem, f"{explanation} ({answer.why})" if answer.why else explanation)
        return
    member["seconds_in_state"] = round(report["idle"], 3)
    if report["step"] is not None:
        member["step"] = report["step"]
    if "rank" not in member:
        member["state"] = "spare"
    elif report["epoch"] is None:
        member |= {"state": "waiting", "operation": "joining"}
    else:
        member["state"] = "running"


def _blame(member: dict[str, Any], problem: str, explanation: str) -> None:
    member |= {"problem": problem, "explanation": explanation}


def _first_failure(reports: dict[int, Report]) -> dict[str, Any] | None:
    failures = [report["failure"] for report in reports.values() if report["failure"]]
    first = max(failures, key=lambda each: each["seconds_ago"], default=None)
    return first and first | {"seconds_ago": round(first["seconds_ago"], 3)}


def _explain_absences(world: World, reports: dict[int, Report]) -> None:
    """The others know whether a process that is gone has left in good order, and when it failed."""
    members, failure = world["members"], world["failure"]
    for rank in failure["ranks"] if failure else ():
        if members[rank]["state"] == "unreachable":
            members[rank]["seconds_in_state"] = failure["seconds_ago"]
        # With fixed ports, its replacement listens at its address, and does not know its id.
        if (members[rank]["problem"], failure["cause"]) == ("left", "exited"):
            _blame(members[rank], "dead", "it exited, and another process has its address")
    for rank in {rank for report in reports.values() for rank in report["departed"]}:
        if members[rank]["state"] == "unreachable":
            _blame(members[rank], "left", "it left in good order")


def _dropped(reports: list[Report]) -> list[dict[str, Any]]:
    """Merges what the members remember. Often only a lost member's neighbours know the cause."""
    accounts = defaultdict(list)
    for report in reports:
        for departure in report["departures"]:
            accounts[departure["id"]].append(departure)
    dropped = []
    for member, known in accounts.items():
        best = max(known, key=lambda each: (bool(each["detail"]), bool(each["cause"])))
        best["detail"] = best["detail"] or _DEPARTURES.get(best["cause"], best["cause"])
        dropped.append(
            best | {"id": f"{member:016x}", "seconds_ago": round(best["seconds_ago"], 3)}
        )
    return sorted(dropped, key=lambda each: -each["seconds_ago"])


def _find_slow(members: list[dict[str, Any]], reports: dict[int, Report]) -> None:
    """Comparing with a member's own waits spares one that only passes on another's delay."""
    caused: dict[int, float] = defaultdict(float)
    suffered: dict[int, float] = defaultdict(float)
    for rank, report in reports.items():
        shares: dict[int, float] = defaultdict(float)
        for group in report["groups"]:
            for peer, share in group["shares"].items():
                shares[peer] += share
        suffered[rank] = max(shares.values(), default=0.0)
        for peer, share in shares.items():
            caused[peer] = max(caused[peer], min(share, 1.0))
    for rank in reports:
        if caused[rank] >= max(SLOW_SHARE, 2 * suffered[rank]):
            cost = f"others have lately spent up to {caused[rank]:.0%} of their time waiting for it"
            _blame(members[rank], "slow", cost)


def _find_stuck(
    members: list[dict[str, Any]], reports: dict[int, Report], graph: WaitGraph
) -> None:
    longest: dict[int, float] = defaultdict(float)
    for rank, causes in graph.causes.items():
        for cause in causes:
            longest[cause] = max(longest[cause], graph.waits[rank].seconds)
    for rank, seconds in longest.items():
        if rank not in reports or seconds < min(LATE_AFTER, STUCK_AFTER):
            continue
        report, wait = reports[rank], graph.waits.get(rank)
        if report["busy"]:
            _blame(members[rank], "busy", "its program has announced long work")
            continue
        if wait and wait.is_blocking:
            still, doing = wait.seconds, f"it has been in {wait.operation}"
        else:
            still, doing = report["idle"], "it runs its own code, and has not used this world"
        problem = "stuck" if min(seconds, still) >= STUCK_AFTER else "late"
        _blame(members[rank], problem, f"{doing} for {still:.1f} s")


def _find_deadlocks(members: list[dict[str, Any]], graph: WaitGraph) -> None:
    """The members answer at different moments, so short waits can seem to form a cycle."""
    for rank, causes in graph.causes.items():
        involved = rank, *graph.waits[rank].peers
        if not causes and all(graph.waits[each].seconds >= STUCK_AFTER for each in involved):
            _blame(members[rank], "deadlocked", "all whom it waits for are waiting too")


def _condition(world: World, reports: dict[int, Report], graph: WaitGraph) -> str:
    members = world["members"]
    problems = {member["problem"] for member in members}
    if not members:
        return "finished" if world["state"] == "closing" else "unknown"
    if all(member["state"] == "unreachable" for member in members):
        if "frozen" in problems:
            return "hung"
        if problems <= {"dead", "left"}:
            return "dead" if "dead" in problems else "finished"
        return "unknown"
    if world["state"] == "forming":
        return "forming"
    awaited = {members[rank]["problem"] for causes in graph.causes.values() for rank in causes}
    if awaited & {"stuck", "frozen"} or "deadlocked" in problems:
        return "hung"
    if world["failure"]:
        return "broken"
    if not reports or any(each["busy"] or each["idle"] < STUCK_AFTER for each in reports.values()):
        return "running"
    waits = [wait for wait in graph.waits.values() if wait.is_blocking]
    if any(wait.seconds < STUCK_AFTER for wait in waits):
        return "running"  # Its process is at work in another world.
    return "hung" if waits else "idle"
