"""Worlds with a `max_size`, and the spares that wait for a place in them."""

import functools
import logging
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, freeze, results, thread_names, until
from regrouping import gather_pids, pids, recover, spare_labels, status_of

ENDED = "world 'w' ended while this process waited as a spare"


@pytest.fixture
def store(cluster):
    return cluster.start_store()


class FullWorld:
    """Starts members that run `function(world)`, and then spares, in their order of admission."""

    def __init__(self, cluster, store, function, size=3, **options):
        self.cluster, self.store, self.labels = cluster, store, []
        # A regroup waits a twentieth of this timeout for a spare, which a stalled test host needs.
        self.options = {"initial_size": size, "max_size": size, "heartbeat_timeout": 200} | options
        formed, self.go = Flags(size), Flags()

        def member(index):
            world = self.join(f"m{index}")
            formed.set(index)
            self.go.wait()
            return function(world)

        started = cluster.start_ranks(member, size)
        formed.wait()
        ranked = until(lambda: (each := status_of(store))["state"] == "formed" and each["members"])
        self.members = [started[int(each["label"][1:])] for each in ranked]

    def join(self, label, **options):
        return mw.join_world("w", self.store, label=label, **self.options | options)

    def add_spare(self, function=gather_pids, **options):
        """Returns once the spare is in the record. It runs `function(world)` when admitted."""
        label = f"s{len(self.labels)}"
        self.labels.append(label)
        spare = self._start_spare(lambda join: function(join()), label, options)
        until(lambda: label in spare_labels(self.store))
        return spare

    def add_failing_spare(self, **options):
        """The result is the message of the spare's JoinError."""

        def fail(join):
            with pytest.raises(mw.JoinError) as caught:
                join()
            return str(caught.value)

        return self._start_spare(fail, "failing", options)

    def _start_spare(self, main, label, options):
        """Runs `main(join)`, and returns once the process has logged that it is a spare."""
        is_spare = Flags()

        def join():
            logger = logging.getLogger("multiworld")
            logger.setLevel(logging.INFO)
            logger.addFilter(lambda line: "as a spare" in line.getMessage() and is_spare.set())
            while True:
                try:
                    return self.join(label, **options)
                except mw.JoinError as error:
                    # On a stalled host, a short join_timeout can pass before a member answers.
                    if is_spare.is_set() or "the join timed out" not in str(error):
                        raise

        started = self.cluster.start(main, join)
        is_spare.wait()
        return started


@pytest.mark.parametrize("arbiter", ["store", "majority"])
@pytest.mark.parametrize(("victim", "keep_ranks"), [(0, False), (0, True), (1, True)])
def test_the_regroup_that_drops_a_member_admits_the_oldest_spare(
    cluster, store, arbiter, victim, keep_ranks
):
    saw_none_waiting, checked = Flags(3), Flags()

    def finish(world):
        outcome = world.epoch, gather_pids(world)
        checked.wait()
        return outcome

    def member(world):
        assert world.waiting == 0
        world.regroup()
        assert (world.epoch, world.size) == (0, 3)
        saw_none_waiting.set(world.rank)
        until(lambda: world.error)
        world.regroup()
        return finish(world)

    full = FullWorld(cluster, store, member, arbiter=arbiter, keep_ranks=keep_ranks)
    first, _ = full.add_spare(finish), full.add_spare()
    assert (status_of(store)["max_size"], spare_labels(store)) == (3, ["s0", "s1"])
    full.go.set()
    saw_none_waiting.wait()
    members = full.members
    members.pop(victim).kill()
    members.insert(victim if keep_ranks else 2, first)
    until(lambda: status_of(store)["epoch"] == 1 and spare_labels(store) == ["s1"])
    checked.set()
    assert results(members) == [(1, pids(members))] * 3


def test_a_spare_outlasts_its_join_timeout_the_store_and_every_first_member(cluster, store):
    joined = Flags(3)

    def stay(world):
        while True:
            until(lambda: world.error or world.departed)
            world.regroup()

    def spare(index, world):
        joined.set(index)
        assert (world.epoch, world.size) == (index + 1, 3)
        return stay(world) if index < 2 else None

    full = FullWorld(cluster, store, stay, arbiter="majority")
    spares = [full.add_spare(functools.partial(spare, i), join_timeout=0.5) for i in range(3)]
    full.go.set()
    time.sleep(0.7)
    cluster.store.kill()
    for index, member in enumerate(full.members):
        member.kill()
        joined.wait(index)
    spares[2].result()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_spare_is_passed_over(cluster, store, fault):
    """The members' heartbeats have not found the frozen one yet."""

    def member(world):
        return recover(world), world.epoch

    timeout = 40 if fault == signal.SIGSTOP else 200
    full = FullWorld(cluster, store, member, size=2, heartbeat_timeout=timeout)
    faulty, second = full.add_spare(), full.add_spare()
    faulty.signal(fault)
    faulty.wait_until_frozen() if fault == signal.SIGSTOP else faulty.status()
    full.go.set()
    full.members[1].kill()
    expected = pids([full.members[0], second])
    assert results([full.members[0], second]) == [(expected, 1), expected]


def test_a_member_that_leaves_makes_room_for_one_spare(cluster, store):
    def member(world):
        if world.rank == 0:
            return world.destroy()
        assert until(lambda: world.waiting) == 1
        world.regroup()
        assert (world.waiting, world.epoch) == (0, 1)
        return gather_pids(world)

    def stay(world):
        ranks = gather_pids(world)
        until(lambda: world.departed)
        return ranks

    full = FullWorld(cluster, store, member, size=2)
    first, _ = full.add_spare(stay), full.add_spare()
    full.go.set()
    assert results([full.members[1], first]) == [pids([full.members[1], first])] * 2


@pytest.mark.parametrize("ending", ["leave", "die", "die with the store"])
def test_a_spare_whose_world_ends_raises_and_founds_nothing(cluster, store, ending):
    """With an initial_size of 1, any other caller would found a world at once."""
    full = FullWorld(cluster, store, lambda world: world.destroy(), size=1)
    spare = full.add_failing_spare()
    if ending == "die with the store":
        cluster.store.kill()
    full.members[0].kill() if ending.startswith("die") else full.go.set()
    assert spare.result() == ENDED
    if ending == "die":
        assert [each["label"] for each in status_of(store)["members"]] == ["m0"]


def test_a_spare_whose_members_stay_silent_raises_after_its_join_timeout(cluster, store):
    full = FullWorld(cluster, store, lambda world: freeze(), size=1)
    spare = full.add_failing_spare(initial_size=None, heartbeat_timeout=0.5, join_timeout=1)
    full.go.set()
    assert "none of its members has answered for 1 s" in spare.result()


@pytest.mark.parametrize("then", ["goes on", "ends"])
def test_a_spare_that_is_evicted_during_its_admission_stays_a_spare(cluster, store, then):
    """A signal handler blocks its call, while its control thread answers and is admitted."""
    is_blocked, may_resume = Flags(), Flags()

    def block(*_):
        is_blocked.set()
        may_resume.wait()

    def fail_admission(world):
        until(lambda: world.epoch > 0 and world.size == 2)
        world.abort("the spare does not connect")

    def admit_and_evict(world):
        """Returns False if the regroup's short timeout has passed the spare over instead."""
        until(lambda: world.waiting)
        before = world.epoch
        world.regroup(timeout=0.01)
        return world.epoch == before + 2

    def member(world):
        if world.rank == 1:
            return None
        threading.Thread(target=fail_admission, args=[world]).start()
        until(lambda: admit_and_evict(world))
        assert world.size == 1
        if then == "ends":
            world.destroy()
            return may_resume.set()
        may_resume.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    full = FullWorld(cluster, store, member, size=2)
    previous = signal.signal(signal.SIGUSR1, block)  # For the process that is forked next.
    try:
        spare = full.add_spare() if then == "goes on" else full.add_failing_spare(initial_size=1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    spare.signal(signal.SIGUSR1)
    is_blocked.wait()
    full.go.set()
    survivors = [full.members[0], spare]
    assert results(survivors) == ([None, ENDED] if then == "ends" else [pids(survivors)] * 2)


def test_a_spare_that_was_frozen_finds_members_that_it_never_knew(cluster, store):
    is_alone = Flags()

    def founder(world):
        until(lambda: world.waiting)
        world.regroup()
        dist.barrier(world.group)

    def successor():
        world = mw.join_world("w", store)
        dist.barrier(world.group)
        until(lambda: world.departed)
        world.regroup()
        is_alone.set()
        until(lambda: spare_labels(store))

    # The world has no max_size, so the successor passes the spare, whose own holds it back.
    full = FullWorld(cluster, store, founder, size=1, max_size=None, heartbeat_timeout=4)
    spare = full.add_failing_spare(max_size=1)
    spare.signal(signal.SIGSTOP)
    until(lambda: not spare_labels(store))
    full.go.set()
    last = cluster.start(successor)
    is_alone.wait()
    spare.signal(signal.SIGCONT)
    last.result()
    assert spare.result() == ENDED


def test_a_spare_is_idle_and_ctrl_c_ends_its_wait(cluster, store):
    full = FullWorld(cluster, store, lambda world: None, size=1)

    def interrupt():
        until(lambda: spare_labels(store) == ["s"])
        until(lambda: "mw-store" not in thread_names())  # It has stopped polling the store.
        os.kill(os.getpid(), signal.SIGINT)

    def spare():
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            full.join("s")
        until(lambda: not spare_labels(store))
        return mw.worlds()

    assert cluster.start(spare).result() == []


def test_a_crowd_at_the_start_fills_the_world_and_the_rest_are_spares(cluster, store):
    counted = Flags()

    def main(index):
        try:
            world = mw.join_world("w", store, initial_size=2, max_size=3, heartbeat_timeout=200)
        except mw.JoinError as error:
            return str(error)
        while world.size < 3:
            until(lambda: world.waiting)
            world.regroup()
        counted.wait()
        world.regroup()
        dist.barrier(world.group)
        return world.size

    callers = cluster.start_ranks(main, 6)
    until(lambda: len((now := status_of(store))["members"]) == len(now["spares"]) == 3)
    counted.set()
    assert sorted(results(callers), key=str) == [3] * 3 + [ENDED] * 3


@pytest.mark.parametrize("when", ["forming", "formed"])
def test_a_caller_that_contradicts_the_world_is_refused_alone(cluster, store, when):
    def member(**options):
        world = mw.join_world("w", store, initial_size=2, **options)
        done.wait()
        return len(gather_pids(world))

    def mistaken():
        for options, message in [
            ({"max_size": 4}, "its max_size is 3, but this process asks for 4"),
            ({"keep_ranks": False}, "its keep_ranks is True, but this process asks for False"),
        ]:
            with pytest.raises(mw.JoinError, match=message):
                mw.join_world("w", store, initial_size=2, **options)

    done = Flags()
    members = [cluster.start(lambda: member(max_size=3, keep_ranks=True))]
    until(lambda: status_of(store)["state"] == "forming")
    if when == "formed":
        members.append(cluster.start(member))
        until(lambda: status_of(store)["state"] == "formed")
    cluster.start(mistaken).result()
    if when == "forming":
        members.append(cluster.start(member))
    done.set()
    assert results(members) == [2, 2]


def test_a_world_takes_the_max_size_that_any_founder_states(cluster, store):
    def member(**options):
        with mw.join_world("w", store, initial_size=2, **options):
            time.sleep(HANG_TIMEOUT)

    def too_small():
        with pytest.raises(mw.JoinError, match=r"its initial_size is 2, but .* max_size of 1"):
            mw.join_world("w", store, max_size=1)

    cluster.start(member)
    until(lambda: status_of(store)["state"] == "forming")
    cluster.start(too_small).result()
    cluster.start(lambda: member(max_size=2))
    until(lambda: status_of(store)["max_size"] == 2)
    cluster.start(lambda: member(label="unaware"))
    assert until(lambda: spare_labels(store)) == ["unaware"]


def test_a_callers_own_max_size_holds_it_back_in_a_world_without_one(cluster, store):
    def member(world):
        return recover(world), world.epoch

    full = FullWorld(cluster, store, member, size=2, max_size=None)
    spare = full.add_spare(max_size=2)
    assert status_of(store)["max_size"] is None
    assert status_of(store)["waiting"] == 0
    full.members[0].kill()
    full.go.set()
    expected = pids([full.members[1], spare])
    assert results([full.members[1], spare]) == [(expected, 1), expected]


def test_keep_ranks_closes_the_gaps_that_no_newcomer_fills(cluster, store):
    def main(rank):
        world = mw.create_world("w", rank, 4, store, arbiter="store", keep_ranks=rank == 3 or None)
        formed.set(rank)
        gone.wait()
        until(lambda: world.waiting)
        return recover(world)

    formed, gone = Flags(4), Flags()
    members = cluster.start_ranks(main, 4)
    formed.wait()
    members.pop(2).kill()
    members.pop(0).kill()
    gone.set()
    members.insert(0, cluster.start(lambda: gather_pids(mw.join_world("w", store))))
    assert results(members) == [pids(members)] * 3


def test_fixed_ranks_that_disagree_on_keep_ranks_all_say_so(cluster, store):
    def main(rank):
        with pytest.raises(mw.JoinError, match="disagree on keep_ranks: rank 1 says True"):
            mw.create_world("w", rank, 2, store, keep_ranks=rank == 1)

    cluster.run_ranks(main, 2)
