"""A member's label, and the rule that a message which names a rank also gives its label."""

import ast
import asyncio
import json
import logging
import os
import pickle
import re
import socket
import struct

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld import serving
from multiworld._options import Settings

from formats.samples import run_command
from harness import ROOT, Flags, broken_by, die, free_address, results, until

LABELS = "alpha", "bêta gamma", "%s {0}", "delta"


def start_labelled(cluster, main, size, **options):
    address = free_address()
    return cluster.start_ranks(
        lambda rank: main(mw.create_world("w", rank, size, address, label=LABELS[rank], **options)),
        size,
    )


def on_log_line(callback):
    handler = logging.Handler()
    handler.emit = lambda record: callback(record.getMessage())
    logging.getLogger("multiworld").addHandler(handler)
    logging.getLogger("multiworld").setLevel(logging.INFO)


def assert_labelled(message, *ranks):
    """The message names exactly `ranks`, and ends with their labels."""
    text, _, ending = message.rpartition(" [")
    named = re.findall(r"\d+", " ".join(re.findall(r"ranks? [\d, and]+", text)))
    assert set(map(int, named)) == set(ranks), message
    entries = ending.removesuffix("]").split(", ")
    assert sorted(entries) == [f"rank {rank} is '{LABELS[rank]}'" for rank in sorted(ranks)]


def test_an_argument_overrides_the_variable_and_that_the_default(cluster, monkeypatch):
    def label_of(**options):
        with mw.create_world("w", 0, 1, dist.HashStore(), **options) as world:
            world.abort()
            return world.error.labels

    def main():
        assert label_of() == (f"{socket.gethostname()}:{os.getpid()}",)
        monkeypatch.setenv("MULTIWORLD_LABEL", "None")
        assert label_of() == ("None",)
        assert label_of(label="é" * 64) == label_of(label="é" * 64, transport="fake") == ("é" * 64,)

    cluster.start(main).result()


@pytest.mark.parametrize(
    ("label", "problem"),
    [
        ("é" * 64 + "x", "at most 128 bytes in UTF-8, not 129"),
        *((each, "printable text") for each in ("a\nb", "\x1b[2J", "a\u202eb", "\udcff")),
    ],
)
def test_a_bad_label_is_refused(monkeypatch, label, problem):
    with pytest.raises(ValueError, match=f"^label must be {problem}"):
        mw.Options(label=label)
    monkeypatch.setenv("MULTIWORLD_LABEL", label)
    with pytest.raises(ValueError, match=f"^MULTIWORLD_LABEL must be {problem}"):
        Settings.of({})


def test_a_label_is_text_that_is_not_blank():
    with pytest.raises(TypeError, match="label must be a string, not 3"):
        mw.Options(label=3)
    with pytest.raises(ValueError, match="not blank"):
        mw.Options(label="")


def test_errors_give_the_labels_of_their_own_epoch(cluster):
    ready, failed = Flags(3), Flags(2)

    def main(world):
        ready.barrier(world.rank)
        if world.rank == 0:
            die()
        work = dist.all_reduce(torch.ones(1), group=world.group, async_op=True)
        for error in broken_by(work.wait), world.error, pickle.loads(pickle.dumps(world.error)):
            assert str(error) == "world 'w' broke in epoch 0: rank 0 exited [rank 0 is 'alpha']"
            assert error.labels == ("alpha",)
        world.regroup()
        error = broken_by(dist.all_reduce, torch.ones(1 + world.rank), group=world.group)
        failed.barrier(world.rank)
        assert str(error).endswith(f"[rank 0 is '{LABELS[1]}', rank 1 is '{LABELS[2]}']")
        return error.ranks, error.labels

    members = start_labelled(cluster, main, 3)
    assert results(members[1:]) == [((0, 1), LABELS[1:3])] * 2


def test_ranks_that_are_not_to_blame_have_labels_too(cluster):
    def main(world):
        if world.rank == 0:
            return world.destroy()
        error = broken_by(dist.recv, torch.ones(1), group=world.group, group_src=0)
        assert_labelled(str(error), 0, 1)
        return error.labels

    assert results(start_labelled(cluster, main, 2))[1] == ("alpha",)


def test_a_regroup_that_fails_gives_labels(cluster):
    ready = Flags(2)

    def main(world):
        ready.barrier(world.rank)
        if world.rank == 0:
            die()
        until(lambda: world.error)
        with pytest.raises(mw.RegroupError) as caught:
            world.regroup(timeout=0.5)
        return str(caught.value)

    assert_labelled(start_labelled(cluster, main, 2, arbiter="majority")[1].result(), 0)


def test_a_join_that_fails_gives_labels(cluster):
    def messages(*calls):
        address = cluster.start_store()

        def main(index):
            with pytest.raises(mw.JoinError) as caught:
                mw.create_world("w", *calls[index], address, label=LABELS[index])
            return str(caught.value)

        return cluster.run_ranks(main, len(calls))

    for message in messages((0, 2), (1, 3)):
        assert_labelled(message, 0, 1)
    for message in messages((0, 3), (1, 3), (1, 3)):
        found = re.search(
            r"claimed twice.* \[rank 1 is '(.*)'\] \[rank 1 is also '(.*)'\]$", message
        )
        assert set(found.groups()) == set(LABELS[1:3])


def test_a_rank_that_came_and_went_has_its_label(cluster):
    address, all_came, named = cluster.start_store(), Flags(), Flags(2)

    def main(rank):
        def check(line):
            if "; rank 3 did not come yet" in line:
                all_came.set()
            if line.endswith(f"; rank 2 came and went [rank 2 is '{LABELS[2]}']"):
                named.set(rank)

        on_log_line(check)
        mw.create_world("w", rank, 4, address, label=LABELS[rank])

    members = cluster.start_ranks(main, 3)
    all_came.wait()
    members[2].kill()
    named.wait()


def test_a_rank_that_never_came_has_no_label_from_an_earlier_world(cluster, tmp_path):
    address = f"file://{tmp_path}/store"

    def earlier():
        mw.create_world("w", 0, 1, address, label="alpha")
        until(lambda: "formed" in run_command("status", address))
        die()

    def later():
        with pytest.raises(mw.JoinError, match="rank 0 never came") as caught:
            mw.create_world("w", 1, 2, address, join_timeout=0.5)
        return str(caught.value)

    cluster.start(earlier).status()
    assert "alpha" not in cluster.start(later).result()


def test_a_pipeline_logs_the_label_of_a_replica_that_it_loses(cluster):
    address, lines = cluster.start_store(), []

    async def call():
        async with serving.Client("p", address) as client:
            pending = asyncio.ensure_future(client.call(None))
            await asyncio.to_thread(until, lambda: any("lost a replica" in each for each in lines))
            pending.cancel()

    def main():
        on_log_line(lines.append)
        asyncio.run(call())
        return next(each for each in lines if "lost a replica" in each)

    cluster.start(lambda: serving.serve("p", lambda _: die(), address, label="alpha"))
    assert_labelled(cluster.start(main).result(), 0)


def test_sub_worlds_inherit_the_label_and_keep_their_own_ranks_apart(cluster):
    ready, failed = Flags(4), Flags(4)

    def main(world):
        group = world.mesh("cpu", (2, 2), ("a", "b")).get_group("a")
        ready.barrier(world.rank)
        if world.rank == 3:
            mw.world_of(group).abort()
        error = until(lambda: world.error)
        failed.barrier(world.rank)
        return str(error), error.ranks, error.labels

    message = "world 'w' broke in epoch 0: in world 'w/1,3', rank 1 aborted it [rank 1 is 'delta']"
    assert results(start_labelled(cluster, main, 4)) == [(message, (3,), ("delta",))] * 4


def test_torchs_groups_inherit_the_label(cluster):
    def main():
        options = mw.Options(label="alpha")
        dist.init_process_group(
            "multiworld", store=dist.HashStore(), rank=0, world_size=1, pg_options=options
        )
        choices = None, mw.Options(transport="tcp"), mw.Options(label="other")
        worlds = [mw.world_of(dist.new_group([0], pg_options=each)) for each in choices]
        return [world.abort() or world.error.labels for world in worlds]

    assert cluster.start(main).result() == [("alpha",), ("alpha",), ("other",)]


def test_a_channel_gives_the_label_of_a_peer_that_is_gone(cluster):
    ready = Flags(2)

    def main(world):
        channel = mw.Channel(world, 1 - world.rank)
        ready.barrier(world.rank)
        if world.rank == 1:
            return world.destroy()
        broken_by(dist.barrier, world.group)
        world.regroup()
        error = broken_by(asyncio.run, channel.recv())
        assert_labelled(str(error), 1)
        return error.labels

    assert results(start_labelled(cluster, main, 2))[0] == (LABELS[1],)


def test_status_shows_labels_and_only_printable_ones(cluster, tmp_path):
    address, key = f"file://{tmp_path}/store", "multiworld/world/w"

    def shown():
        (world,) = json.loads(run_command("status", address, "--json"))
        return world["members"][0]["label"], run_command("status", address).splitlines()[1]

    def main():
        store = mw.connect_store(address)
        with mw.create_world("w", 0, 1, address, label="my job"):
            until(lambda: "formed" in run_command("status", address))
            label, row = shown()
            assert (label, row.endswith("  'my job'")) == ("my job", True)
            record = store.get(key)
        host = socket.gethostname().encode()
        assert host + struct.pack("<I", os.getpid()) in record
        store.set(key, record.replace(b"my job", b"\x1b[2J\n."))
        label, row = shown()
        assert (label, row.endswith("  -"), "formed" in row) == (None, True, True)

    cluster.start(main).result()


# These files make clauses, which reach the user only in a message that gets labels later.
CLAUSES_IN_CPP = {
    "base/labels.cc": "the labels themselves",
    "base/text.cc": "describeRanks",
    "control/session.cc": "a Failure",
    "host/executor.cc": "a Failure",
    "host/pending_ops.cc": "a Failure",
    "membership/": "a Refusal, or why the record cannot be put back",
    "nccl/connector.cc": "a Failure, or its warning",
    "rendezvous/bootstrap_root.cc": "BootstrapRoot::reject",
    "rendezvous/peer_check.cc": "BootstrapRoot::onPeersChecked",
    "rendezvous/rendezvous.cc": "Rendezvous::describeDelay",
    "torch/fixed_ranks.h": "FixedRanks::refuse",
    "torch/monitored_barrier.cc": "a Failure",
    "world/regroup.cc": "the log line of a regroup",
}


def test_every_message_in_cpp_that_names_a_rank_gets_labels():
    """A Failure gets them from BrokenWorld. Any other message needs withLabels or labelsFor."""
    names_a_rank = re.compile(r'\b[Rr]ank ",|(?<!, " )\b[Rr]anks ",|describeRanks\((?!std::span)')
    offenders = []
    for path in sorted((ROOT / "csrc").rglob("*.[ch]*")):
        name = path.relative_to(ROOT / "csrc").as_posix()
        source = re.sub(r"(?m)^ *//.*", "", path.read_text())
        for statement in re.split(r";\n|\{\n", source):
            if not names_a_rank.search(statement):
                continue
            is_final = re.search(r"\b(logLine|logOnce|throw)\b", statement)
            is_clause = not is_final and name.startswith(tuple(CLAUSES_IN_CPP))
            if not is_clause and not re.search("Cause::|withLabels|labelsFor", statement):
                offenders.append(f"{name}: {' '.join(statement.split())}")
    assert offenders == []


def unlabelled_texts(node):
    """The texts under `node` that put a number after "rank", other than those that get labels."""
    match node:
        case ast.Call(func=ast.Attribute(attr="with_labels" | "abort")):
            return
        case ast.FunctionDef(name="__repr__") | ast.keyword(arg="name"):
            return
        case ast.JoinedStr() | ast.Constant(value=str()):
            if re.search(r"\b[Rr]anks? (\{|%[dsr])", text := ast.unparse(node)):
                yield text
            return
    for child in ast.iter_child_nodes(node):
        yield from unlabelled_texts(child)


def test_every_message_in_python_that_names_a_rank_gets_labels():
    """The reason of an abort gets them from the core. Any other message needs with_labels."""
    labelled_later = {
        "_aio/endpoint.py": "it refused a payload from rank",  # The reason of an abort.
        "_run_ranks.py": "raised on rank",  # If the rank has joined.
    }
    offenders = []
    for path in sorted((ROOT / "multiworld").rglob("*.py")):
        name = path.relative_to(ROOT / "multiworld").as_posix()
        for text in unlabelled_texts(ast.parse(path.read_text())):
            if name not in labelled_later or labelled_later[name] not in text:
                offenders.append(f"{name}: {text}")
    assert offenders == []
