"""The arguments of `join_world`, their variables, and `settle`."""

import json
import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import status
from multiworld._core.spares import spare_order

from harness import HANG_TIMEOUT, Flags, free_address, results, until
from regrouping import gather_pids, spare_labels, status_of


@pytest.mark.parametrize(
    ("arguments", "variables", "kind", "message"),
    [
        ({"store": None}, {}, TypeError, "store must be given.* or MULTIWORLD_STORE"),
        ({"store": None}, {"STORE": " "}, TypeError, "store must be given"),
        ({"store": None}, {"STORE": "nowhere"}, ValueError, "store must be .*'nowhere'"),
        ({"max_size": 0}, {}, ValueError, "max_size must be 1 to 65536, not 0"),
        ({"max_size": 2.0}, {}, TypeError, "max_size must be an integer"),
        ({"initial_size": 3, "max_size": 2}, {}, ValueError, "at least initial_size, which is 3"),
        ({"max_size": 2}, {"INITIAL_SIZE": "3"}, ValueError, "at least MULTIWORLD_INITIAL_SIZE"),
        ({}, {"MAX_SIZE": "many"}, ValueError, "MULTIWORLD_MAX_SIZE must be an integer"),
        ({}, {"INITIAL_SIZE": "0"}, ValueError, "MULTIWORLD_INITIAL_SIZE must be 1 to"),
        ({"settle": -1}, {}, ValueError, "settle must be at least"),
        ({"settle": "5"}, {}, TypeError, "settle must be seconds"),
        ({"keep_ranks": 1}, {}, TypeError, "keep_ranks must be True or False"),
        ({}, {"KEEP_RANKS": "maybe"}, ValueError, "MULTIWORLD_KEEP_RANKS must be one of"),
    ],
)
def test_a_bad_argument_or_variable_is_named(monkeypatch, arguments, variables, kind, message):
    for name, text in variables.items():
        monkeypatch.setenv(f"MULTIWORLD_{name}", text)
    with pytest.raises(kind, match=message):
        mw.join_world("w", **{"store": dist.HashStore()} | arguments)


def test_the_variables_are_defaults_of_join_world_alone(cluster):
    store = cluster.start_store()

    def max_size_of(world):
        until(lambda: status_of(store, world.name)["state"] == "formed")
        return status_of(store, world.name)["max_size"]

    def main():
        os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_MAX_SIZE="None")
        with pytest.raises(mw.JoinError):  # Without an initial size it founds nothing.
            mw.join_world("a", join_timeout=0.2, settle=0.001)
        os.environ.update(MULTIWORLD_INITIAL_SIZE="1", MULTIWORLD_MAX_SIZE=" 4 ")
        assert max_size_of(mw.join_world("a")) == 4
        os.environ.update(MULTIWORLD_STORE="nowhere", MULTIWORLD_INITIAL_SIZE="9")
        assert max_size_of(mw.join_world("b", store, initial_size=1, max_size=2)) == 2
        assert max_size_of(mw.create_world("c", 0, 1, store)) is None
        with pytest.raises(TypeError, match="store must be"):
            mw.create_world("d", 0, 1, None)
        with pytest.raises(TypeError, match="'max_size'"):
            mw.create_world("d", 0, 1, store, max_size=2)

    cluster.start(main).result()


def test_settle_founds_a_smaller_world_but_not_below_min_size(cluster):
    store, settle = cluster.start_store(), timedelta(milliseconds=300)

    def main():
        began = time.monotonic()
        world = mw.join_world("w", store, initial_size=5, min_size=2, settle=settle)
        return len(gather_pids(world)), time.monotonic() - began

    first = cluster.start(main)
    until(lambda: status_of(store)["state"] == "forming")
    time.sleep(0.6)
    assert status_of(store)["state"] == "forming"
    (size, _), (_, waited) = results([first, cluster.start(main)])
    assert size == 2
    assert waited >= 0.3  # Its own arrival began the wait anew.


def test_settle_does_not_delay_a_complete_world_and_lets_one_caller_start(cluster):
    store = cluster.start_store()

    def main(rank):
        with mw.join_world(f"alone{rank}", store, initial_size=3, settle=0.01) as alone:
            assert alone.size == 1
        world = mw.join_world("w", store, initial_size=2, settle=10 * HANG_TIMEOUT)
        return len(gather_pids(world))

    assert cluster.run_ranks(main, 2) == [2, 2]


@pytest.mark.parametrize("bond", ["default group", "world", "variables"])
def test_the_processes_of_one_replica_share_their_place_among_the_spares(cluster, bond):
    addresses, done = [free_address(), free_address()], Flags(4)

    def main(index):
        address, rank = addresses[index // 2], index % 2
        if bond == "default group":
            dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
        elif bond == "world":
            mw.create_world("replica", rank, 2, address)
        else:
            host, port = address.split(":")
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, WORLD_SIZE="2")
        order = spare_order()
        done.barrier(index)
        return order

    first, second, third, fourth = cluster.run_ranks(main, 4)
    assert first == second != third == fourth


def test_status_shows_max_size_and_the_spares(cluster, capsys):
    store = cluster.start_store()

    def main(label):
        mw.join_world("w", store, initial_size=1, max_size=1, label=label)
        time.sleep(HANG_TIMEOUT)

    cluster.start(main, "first")
    until(lambda: status_of(store)["state"] == "formed")
    cluster.start(main, "second")
    until(lambda: spare_labels(store))

    status.show(store, as_json=True)
    (world,) = json.loads(capsys.readouterr().out)
    assert (world["max_size"], world["waiting"], len(world["members"])) == (1, 0, 1)
    (spare,) = world["spares"]
    status.show(store, as_json=False)
    head, member, last = (line.split() for line in capsys.readouterr().out.splitlines())
    assert member[head.index("MAX_SIZE")] == "1"
    assert last == ["spare", spare["id"], spare["address"], "second"]
