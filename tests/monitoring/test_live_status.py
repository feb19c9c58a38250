"""`multiworld status --live` on real jobs."""

import asyncio
import ctypes
import datetime
import json
import resource
import signal
import socket
import struct
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli.live import answers
from multiworld.training import Replicas

from harness import HANG_TIMEOUT, START_TIMEOUT, Flags, broken_by, results, run_script, until

OLD_WORLD_KEYS = {"name", "prefix", "state", "epoch", "arbiter", "waiting", "members"}


def start(cluster, status, main, size, **options):
    def member(rank):
        options.setdefault("label", f"m{rank}")
        return main(mw.create_world("w", rank, size, status.store, **options))

    return cluster.start_ranks(member, size)


def hang(_world=None):
    time.sleep(10 * HANG_TIMEOUT)


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(int(10 * HANG_TIMEOUT))


def column(world, key):
    return [member[key] for member in world["members"]]


def test_a_member_that_holds_the_gil_is_stuck_and_the_others_wait_for_it(cluster, status):
    def main(world):
        dist.barrier(world.group)
        if world.rank == 3:
            hang_with_the_gil()
        dist.all_reduce(torch.ones(5), group=world.group)

    members = start(cluster, status, main, 4)
    expected = [None, None, None, "stuck"], [[3], [3], [3], []]
    world = status.until(lambda w: (column(w, "problem"), column(w, "waiting_for")) == expected)
    assert (world["state"], world["condition"]) == ("formed", "hung")
    assert world.keys() > OLD_WORLD_KEYS
    assert column(world, "state") == ["waiting"] * 3 + ["running"]
    assert column(world, "label") == ["m0", "m1", "m2", "m3"]
    assert column(world, "pid") == [member.process.pid for member in members]
    assert column(world, "host") == [socket.gethostname()] * 4
    assert world["members"][3]["seconds_in_state"] >= 0.2
    assert world["members"][0]["operation"] == "all_reduce(float32[5], SUM) as collective 2"
    assert not any("step" in member for member in world["members"])
    status.until_text(
        "World 'w' is hung",
        "Rank 3, 'm3', is stuck: it runs its own code",
        "It holds up ranks 0,1,2",
        "in all_reduce(float32[5], SUM)",
    )


def test_a_chain_of_receives_leads_to_its_end(cluster, status):
    def main(world):
        if world.rank == 2:
            # A receive that is only posted is no wait, or this would look like a deadlock.
            hang(dist.irecv(torch.ones(1), group=world.group, group_src=0))
        dist.recv(torch.ones(2), group=world.group, group_src=world.rank + 1)

    start(cluster, status, main, 3)
    world = status.until_members("waiting_for", [[2], [2], []])
    assert column(world, "state") == ["waiting", "waiting", "running"]
    assert world["members"][0]["operation"] == "recv(float32[2], src=1, tag=0)"


def test_a_deadlock(cluster, status):
    def main(world):
        if world.rank == 0:
            dist.barrier(world.group)
        dist.recv(torch.ones(1), group=world.group, group_src=0)

    start(cluster, status, main, 2)
    world = status.until_members("problem", ["deadlocked"] * 2)
    assert (world["condition"], column(world, "waiting_for")) == ("hung", [[1], [0]])


def test_receives_of_event_loops_are_idle_and_no_deadlock(cluster, status):
    async def receive(world):
        await mw.wait(dist.irecv(torch.ones(1), group=world.group, group_src=1 - world.rank))

    start(cluster, status, lambda world: asyncio.run(receive(world)), 2)
    status.until_members("waiting_for", [[1], [0]])
    assert column(status.until(lambda w: w["condition"] == "idle"), "problem") == [None, None]


def test_a_wait_that_has_timed_out_is_over(cluster, status):
    gave_up = Flags()

    def main(world):
        if world.rank == 0:
            work = dist.irecv(torch.ones(1), group=world.group, group_src=1)
            with pytest.raises(TimeoutError):
                work.wait(datetime.timedelta(seconds=0.05))
            gave_up.set()
        hang()

    start(cluster, status, main, 2)
    gave_up.wait()
    status.until_members("state", ["running"] * 2)


def test_a_slow_member_of_a_running_job_which_asking_does_not_disturb(cluster, status):
    stop = Flags()

    def main(world):
        while True:
            time.sleep(0.05 if world.rank == 3 else 0)
            dist.all_reduce(votes := torch.tensor([1, stop.is_set()]), group=world.group)
            assert votes[0] == 4
            if votes[1]:
                return world.epoch, world.error

    members = start(cluster, status, main, 4)
    assert status.until_members("problem", [None, None, None, "slow"])["condition"] == "running"
    status.until_text("Rank 3, 'm3', is slow: others have lately spent up to")
    stop.set()
    assert results(members) == [(0, None)] * 4


def test_who_died_before_and_after_the_regroup(cluster, status):
    regroup = Flags(4)

    def main(world):
        until(lambda: world.error)
        regroup.wait(world.rank)
        world.regroup()
        hang()

    members = start(cluster, status, main, 4)
    status.until_members("state", ["running"] * 4)
    members[1].kill()
    status.until(lambda w: w["failure"])
    members[2].kill()
    world = status.until_members("problem", [None, "dead", "dead", None])
    assert (world["condition"], world["failure"]["ranks"]) == ("broken", [1])
    assert column(world, "state") == ["running", "unreachable", "unreachable", "running"]
    assert world["members"][1]["seconds_in_state"] == world["failure"]["seconds_ago"]

    regroup.set(0)
    world = status.until_members("waiting_for", [[3], [], [], []])
    assert world["members"][0]["operation"] == "regroup()"

    regroup.set(3)
    world = status.until(lambda w: w["epoch"] == 1 and len(w["dropped"]) == 2)
    dropped = {each["label"]: each for each in world["dropped"]}
    for rank in 1, 2:
        gone = dropped[f"m{rank}"]
        assert (gone["rank"], gone["epoch"], gone["cause"]) == (rank, 0, "exited")
        assert gone["pid"] == members[rank].process.pid
    assert (world["failure"], column(world, "label")) == (None, ["m0", "m3"])
    status.until_text("'m1', rank 1 of epoch 0, was lost", "s ago, and dropped: rank 1 exited.")


def test_frozen_members_hang_the_job_and_come_back_unharmed(cluster, status):
    go = Flags()

    def main(world):
        if world.rank > 0:
            go.wait()
        dist.barrier(world.group)

    members = start(cluster, status, main, 3, heartbeat_timeout=10 * HANG_TIMEOUT)
    status.until_members("state", ["waiting", "running", "running"])
    for member in members[1:]:
        member.signal(signal.SIGSTOP)
        member.wait_until_frozen()
    world = status.until_members("problem", [None, "frozen", "frozen"])
    assert (world["condition"], world["members"][0]["waiting_for"]) == ("hung", [1, 2])
    for member in members[1:]:
        member.signal(signal.SIGCONT)
    go.set()
    results(members)


def test_1024_frozen_members_are_asked_with_128_descriptors(cluster, status, tmp_path):
    size, listening = 1024, Flags()

    def frozen_processes():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
        record = struct.pack("<HBIQBiQi", 1, 1, 0, 9, 0, 1, 0, size)
        for rank, each in enumerate(sockets):
            port = each.getsockname()[1]
            record += struct.pack("<QQQI9sHBI", rank + 1, rank, 1, 9, b"127.0.0.1", port, 0, 0)
        mw.connect_store(status.store).set("multiworld/world/w", record)
        listening.set()
        hang()

    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    cluster.start(frozen_processes)
    listening.wait()
    code, output, _ = status.run("--json", prepare=limit_descriptors)
    [world] = json.loads(output)
    assert (code, world["condition"], column(world, "problem")) == (0, "hung", ["frozen"] * size)


def test_a_forming_a_finished_and_a_dead_job(cluster, status):
    done = Flags()
    members = [cluster.start(lambda: hang(mw.create_world("w", 0, 2, status.store)))]
    assert status.until_members("operation", ["joining"])["condition"] == "forming"
    members.append(cluster.start(lambda: mw.create_world("w", 1, 2, status.store) and done.wait()))
    status.until_members("state", ["running"] * 2)
    done.set()
    members[1].result()
    status.until_members("problem", [None, "left"])
    members[0].kill()
    assert status.until_members("state", ["unreachable"] * 2)["condition"] == "dead"
    status.until_text("World 'w' is dead")

    # This one never calls destroy(). An exit waits only briefly for the store, so that may be late.
    def has_finished():
        cluster.start(lambda: mw.create_world("w", 0, 1, status.store).rank).result()
        return status.worlds() == []

    until(has_finished)
    assert status.run() == (0, "No worlds. One that finishes leaves the store.\n", "")


def test_an_interpreter_that_exits_removes_the_record(status):
    def has_finished():
        source = "import sys, multiworld as mw; mw.create_world('w', 0, 1, sys.argv[1])"
        outcome = run_script(source, status.store)
        assert (outcome.returncode, outcome.stderr) == (0, "")
        return status.worlds() == []

    until(has_finished, START_TIMEOUT)


def test_the_secret_is_needed_and_covers_only_its_own_worlds(cluster, status, monkeypatch):
    monkeypatch.setattr(answers, "TIMEOUT", HANG_TIMEOUT)
    joined = Flags(2)

    def main(world):
        other = mw.create_world("hidden", world.rank, 2, status.store, secret="other")
        if world.rank == 0:
            dist.barrier(other.group, async_op=True)
        joined.set(world.rank)
        hang()

    start(cluster, status, main, 2, secret="right")
    joined.wait()
    both = "the secret of world 'hidden', 'w'\n"
    assert status.run() == (1, "", f"multiworld status: MULTIWORLD_SECRET must hold {both}")
    monkeypatch.setenv("MULTIWORLD_SECRET", "wrong")
    assert status.run("--json") == (1, "", f"multiworld status: MULTIWORLD_SECRET is not {both}")
    monkeypatch.setenv("MULTIWORLD_SECRET", "right")
    code, output, errors = status.run("--json")
    assert (code, errors.endswith("of world 'hidden'\n")) == (1, True)
    assert [column(world, "state") for world in json.loads(output)] == [["running"] * 2]
    assert "hidden" not in output


def test_a_wait_in_a_mesh_leads_to_the_rank_in_the_world(cluster, status):
    def main(world):
        mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
        if world.rank == 3:
            hang()
        for dimension in "tp", "dp":
            dist.barrier(mesh.get_group(dimension))

    start(cluster, status, main, 4)
    # The members may wait for rank 3 while they make the mesh too, but in another operation.
    expected = [[3], [3], [3], []], "barrier() as collective 1 in 'w/0,2'"
    status.until(lambda w: (column(w, "waiting_for"), column(w, "operation")[0]) == expected)


def test_a_wait_in_another_world_is_not_the_members_own_code(cluster, status):
    def main(world):
        if world.rank == 1:
            dist.barrier(mw.create_world("inner", 0, 2, status.store).group)
        dist.barrier(world.group)

    start(cluster, status, main, 2)
    cluster.start(lambda: hang(mw.create_world("inner", 1, 2, status.store, label="shard")))
    inner = "barrier() as collective 1 in 'inner', for 'shard'"
    world = status.until_members("operation", ["barrier() as collective 1", inner])
    assert column(world, "waiting_for") == [[1], []]


def test_spares(cluster, status):
    def main(label):
        hang(mw.join_world("w", status.store, initial_size=1, max_size=1, label=label))

    cluster.start(main, "member")
    status.until_members("state", ["running"])
    process = cluster.start(main, "reserve").process
    [spare] = status.until(lambda w: [each["state"] for each in w["spares"]] == ["spare"])["spares"]
    assert (spare["label"], spare["pid"], spare["waiting_for"]) == ("reserve", process.pid, [])
    assert spare["seconds_in_state"] >= 0
    status.until_text("reserve", " spare ")


def test_replicas_show_their_step_and_a_busy_one_is_not_stuck(cluster, status):
    def main(world):
        replicas = Replicas(world)
        for step in replicas.steps():
            if (world.rank, step) == (1, 7):
                with replicas.busy():
                    hang()
            replicas.commit()

    start(cluster, status, main, 2)
    world = status.until_members("problem", [None, "busy"])
    assert (world["condition"], column(world, "step")) == ("running", [7, 7])


def test_text_from_members_stays_text(cluster, status):
    label, reason = "a \"b\" \\ {0} %s 'é'", "x\x1b[2J\nRank 0 is fine\u202e\u200b"

    def main(world):
        world.abort(reason)
        broken_by(dist.barrier, world.group)
        hang()

    start(cluster, status, main, 1, label=label)
    assert column(status.until(lambda w: w["failure"]), "label") == [label]
    lines = status.until_text(repr(label), r"x\x1b[2J\x0aRank 0").removesuffix("\n").split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)


def test_records_that_name_nobody_to_ask(status):
    store = dist.FileStore(status.store.removeprefix("file://"), -1)
    store.set("multiworld/world/a", "no record")
    store.set(b"multiworld/world/b\xff", struct.pack("<HBQI3sH", 1, 0, 7, 3, b"\x1b[:", 80))
    assert [world["condition"] for world in status.worlds()] == ["unknown"] * 2
    assert all(line.isprintable() for line in status.run()[1].split("\n"))
