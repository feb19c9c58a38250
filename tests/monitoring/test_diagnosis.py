"""The diagnosis of made-up answers, for sizes and states that a test cannot start."""

from multiworld._cli.live.answers import Answer
from multiworld._cli.live.diagnosis import diagnose
from multiworld._cli.live.display import describe


def answer(size, *, called=0, wait=None, seconds=60.0, shares=None, epoch=0):
    """`wait` is a kind, a sequence number and the peers."""
    keys = "kind", "sequence", "peers"
    waits = [dict(zip(keys, wait, strict=True), operation="op()", seconds=seconds)] if wait else []
    group = {
        "name": "w",
        "collectives": called,
        "ranks": [],
        "waits": waits,
        "shares": shares or {},
    }
    report = {"idle": seconds, "epoch": epoch, "size": size, "step": None, "busy": False}
    report |= {"failure": None, "departed": [], "outside_waits": [], "departures": []}
    return Answer("answered", "", report | {"groups": [group]})


def diagnosed(answers):
    members = [{"rank": rank, "label": f"m{rank}"} for rank in range(len(answers))]
    world = {"name": "w", "state": "formed", "epoch": 0, "waiting": 0, "spares": []}
    diagnose(world := world | {"members": members}, answers)
    return world


def problems(world):
    return {each["rank"]: each["problem"] for each in world["members"] if each["problem"]}


def test_a_chain_of_1024_members_has_one_culprit():
    size = 1024
    chain = [answer(size, wait=("transfer", 0, [rank + 1])) for rank in range(size - 1)]
    world = diagnosed([*chain, answer(size)])
    assert problems(world) == {1023: "stuck"}
    assert all(each["waiting_for"] == [1023] for each in world["members"][:-1])
    assert "It holds up ranks 0,1,2,3,4,5,6,7 and 1015 more" in describe(world)


def test_a_kernel_waits_for_those_who_have_not_called_or_do_not_answer():
    waiting = answer(4, called=5, wait=("device", 5, []))
    world = diagnosed([waiting, answer(4, called=4), waiting, Answer("frozen", "", None)])
    assert problems(world) == {1: "stuck", 3: "frozen"}
    assert world["members"][0]["waiting_for"] == [1, 3]


def test_a_kernel_that_all_have_called_hangs_without_a_culprit():
    world = diagnosed([answer(2, called=5, wait=("device", 5, []))] * 2)
    assert (world["condition"], problems(world)) == ("hung", {})


def test_short_waits_for_each_other_are_no_deadlock():
    waits = [("collective", 1, [1 - rank]) for rank in range(2)]
    world = diagnosed([answer(2, called=1, wait=wait, seconds=0.01) for wait in waits])
    assert (world["condition"], problems(world)) == ("running", {})


def test_a_member_that_is_at_work_in_the_world_is_late_and_not_stuck():
    world = diagnosed([answer(2, wait=("transfer", 0, [1])), answer(2, seconds=0.01)])
    assert (world["condition"], problems(world)) == ("running", {1: "late"})


def test_a_stage_that_passes_on_a_delay_is_not_slow():
    world = diagnosed([answer(3, shares=each, seconds=0) for each in ({1: 0.8}, {2: 0.8}, {})])
    assert problems(world) == {2: "slow"}


def test_the_ranks_of_another_epoch_are_not_used():
    world = diagnosed([answer(9, epoch=1, wait=("transfer", 0, [8])), answer(2)])
    assert [each["waiting_for"] for each in world["members"]] == [[], []]


def test_a_member_whose_replacement_has_taken_its_port_is_dead_and_has_not_left():
    survivor, unknown = answer(3), Answer("left", "", None)
    failure = {"cause": "exited", "ranks": [1], "detail": "rank 1 exited", "seconds_ago": 2.0}
    survivor.report.update(failure=failure, departed=[2])
    assert problems(diagnosed([survivor, unknown, unknown])) == {1: "dead", 2: "left"}
