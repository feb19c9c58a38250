"""A minute of random faults, and planted bugs that show that each check can fail."""

import contextlib
import functools
import os
import time
import types

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.serving import _pool, _registry
from multiworld.training._attempt import Attempt
from multiworld.training._diloco.outer import Outer
from multiworld.training._shards import placement, recovery
from multiworld.weights import _deltas, _intake

from chaos import driver, false_alarms, weights
from chaos.checker import Checker
from chaos.node import Node

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_half_a_minute_of_chaos(cluster, tmp_path, store):
    options = {"seed": 0, "seconds": 30, "store": store, "mistakes": 0.3}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert all(counts["results checked"] for counts in outcome.counts.values())
    for row in "kill", "breaks seen", "misconfigured newcomers":
        assert sum(counts[row] for counts in outcome.counts.values())


@pytest.mark.usefixtures("pretend_host")
def test_chaos_on_several_hosts(cluster, tmp_path):
    options = {"seed": 0, "faults": 25, "workloads": ["worlds"], "hosts": 2}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert outcome.counts["worlds"]["results checked"]


def test_chaos_with_local_steps(cluster, tmp_path):
    options = {"seed": 0, "faults": 20, "workloads": ["diloco", "diloco-8"]}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert all(counts["results checked"] for counts in outcome.counts.values())


def test_chaos_with_mirrored_shards(cluster, tmp_path):
    options = {"seed": 0, "faults": 15, "workloads": ["mirrors"], "mistakes": 0.2}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert outcome.counts["mirrors"]["results checked"]


@pytest.mark.parametrize("kind", ["log", "no regroup"])
@pytest.mark.parametrize(("killed", "expected"), [(2, ["lost shards"]), (3, [])])
def test_shards_may_be_lost_only_with_more_members_than_copies(kind, killed, expected):
    def event(at, kind, pid=0, **fields):
        return types.SimpleNamespace(time=at, kind=kind, pid=pid, member=str(pid), **fields)

    events = [event(1, "view", pid, world="w", epoch=0, members=list("0123")) for pid in range(4)]
    events += [event(2, "kill", victim=3 - number) for number in range(killed)]
    events.append(event(3, kind, text="of the 4 shards that it had, these are gone"))
    findings = Checker(driver.WORKLOADS["mirrors"], events).findings()
    assert [what for what, _ in findings] == expected


def test_chaos_with_streams_sessions_and_batches(cluster, tmp_path):
    options = {"seed": 0, "faults": 15, "workloads": ["serving"]}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert outcome.counts["serving"]["results checked"]


def test_chaos_with_weights(cluster, tmp_path):
    options = {"seed": 0, "faults": 20, "workloads": ["weights"], "mistakes": 0.2}
    outcome = cluster.start(lambda: driver.run(tmp_path, **options)).result(200)
    assert not outcome.findings, f"{outcome.findings[:5]}; the history is in {tmp_path}"
    assert outcome.counts["weights"]["results checked"]


def test_a_loaded_machine_raises_no_false_alarm(cluster):
    alarms, operations = cluster.start(lambda: false_alarms.run(seconds=7, load=1)).result()
    assert alarms == []
    assert operations > 0


def after_regroup(action):
    def plant():
        regroup = mw.World.regroup
        mw.World.regroup = lambda world: (regroup(world), action(world))

    return plant


def swallow_failures():
    operation = dist.all_to_all_single

    def swallowing(output, data, group):
        mw.world_of(group).abort()
        with contextlib.suppress(mw.BrokenWorldError):
            operation(output, data, group=group)

    dist.all_to_all_single = swallowing


def corrupt_results():
    complete = _pool._complete

    def corrupting(request, result=None, error=None):
        complete(request, None if result is None else result + 1, error)

    _pool._complete = corrupting


def skip_gradient_weighting():
    Attempt.apply_weight = lambda attempt, gradients: None


def produce_nan_gradients():
    Attempt.apply_weight = lambda attempt, gradients: gradients.fill_(torch.nan)


def apply_an_average_unequally():
    apply = Outer.apply

    def unequal(outer, round_, gradient):
        apply(outer, round_, gradient + 1e-12 * os.getpid() * (round_.fragments == (1,)))

    Outer.apply = unequal


def mistake_a_snapshots_step():
    recovery.select_source = lambda snapshots: (
        (found := placement.select_source(snapshots)) and found._replace(step=found.step + 1)
    )


def skip_deltas_and_digests():
    # Subscribers may follow one trainer for the whole of a short run, so all must send deltas.
    weights.Publisher = functools.partial(weights.Publisher, deltas=True)
    _deltas.apply = lambda chain, piece: None
    _intake.Intake._is_right = lambda intake, index, data: True


def crash_a_thread():
    _registry.ServiceRegistry._run = lambda registry: 1 / 0


def fail_a_regroup(world):
    if world.size >= 3 and world.rank == 1 and not RETAINED:
        RETAINED.append(world.name)  # Only once per process, or the workload would also hang.
        raise mw.RegroupError("there is no majority")


def disagree_on_the_members():
    record_view = Node.record_view

    def distorted(node, world):
        if world.rank == 1 and world.epoch > 0:
            fields = {"name": world.name, "epoch": world.epoch, "rank": 0}
            world = types.SimpleNamespace(members=world.members[1:], **fields)
        record_view(node, world)

    Node.record_view = distorted


def abort_another_world(world):
    for other in mw.worlds():
        if other.name == "d" != world.name:
            other.abort()


def leak_a_store_key(world):
    store = mw.connect_store(world._state.group.store)
    store.set(f"{world.name} {world.epoch}", "")


RETAINED = []

PLANTS = {
    "garbage as success": ("worlds", swallow_failures, "wrong result"),
    "a wrong answer": ("pipeline", corrupt_results, "wrong result"),
    "a wrong gradient": ("training", skip_gradient_weighting, "wrong result"),
    "a gradient of NaN": ("training", produce_nan_gradients, "wrong result"),
    "unequal outer states": ("diloco", apply_an_average_unequally, "crash"),
    "shards of another step": ("mirrors", mistake_a_snapshots_step, "wrong result"),
    "stale weights": ("weights", skip_deltas_and_digests, "wrong result"),
    "a dead thread": ("pipeline", crash_a_thread, "crash"),
    "a spurious regroup error": ("worlds", after_regroup(fail_a_regroup), "regroup failed"),
    "a hang": ("worlds", after_regroup(lambda _: time.sleep(100)), "hang"),
    "a crash": ("worlds", after_regroup(lambda _: os._exit(11)), "crash"),
    "a spreading failure": (
        "worlds",
        after_regroup(abort_another_world),
        "healthy world broke",
    ),
    "two views": ("worlds", disagree_on_the_members, "two views"),
    "leaked descriptors": ("worlds", after_regroup(lambda _: os.dup(2)), "leak"),
    "leaked memory": (
        "worlds",
        after_regroup(lambda _: RETAINED.append(torch.empty(2**21))),
        "leak",
    ),
    "leaked keys": ("worlds", after_regroup(leak_a_store_key), "leak"),
}


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_bug_is_found(cluster, tmp_path, name):
    workload, plant, kind = PLANTS[name]

    def run():
        plant()
        timeout = 3 if kind == "hang" else 30
        return driver.run(tmp_path, seed=1, faults=6, workloads=[workload], timeout=timeout)

    assert kind in dict(cluster.start(run).result().findings)


def ignore_secrets():
    join = mw.join_world
    mw.join_world = lambda *arguments, secret=None, **options: join(*arguments, **options)


def give_no_reason():
    mw.JoinError.__str__ = lambda error: "it failed"


def leave_with_the_newcomer(world):
    if world.name == "a" and world.size > 3 and world.rank == 0:
        world.destroy()


def accept_any_reduction():
    operation = dist.all_reduce

    def accepting(*arguments, **options):
        with contextlib.suppress(TypeError):
            operation(*arguments, **options)

    dist.all_reduce = accepting


MISTAKE_PLANTS = {
    "a wrong secret accepted": (ignore_secrets, "no clear error"),
    "an error without its cause": (give_no_reason, "no clear error"),
    "a swallowed error": (accept_any_reduction, "no clear error"),
    "harm from a newcomer": (after_regroup(leave_with_the_newcomer), "healthy member dropped"),
}


@pytest.mark.parametrize("name", MISTAKE_PLANTS)
def test_a_badly_handled_mistake_is_found(cluster, tmp_path, name):
    plant, kind = MISTAKE_PLANTS[name]

    def run():
        plant()
        # With this seed, each kind of newcomer comes once before the first fault.
        return driver.run(tmp_path, seed=45, faults=1, workloads=["worlds"], mistakes=1)

    assert kind in dict(cluster.start(run).result(120).findings)
