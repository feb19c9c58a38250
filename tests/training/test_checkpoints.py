"""`Checkpoints`: saving in the background, and resuming."""

import errno
import itertools
import json
import logging
import os
import pickle
import resource
import shutil
import struct
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld.training import Checkpoints, Replicas, Sampler, _checkpoint_files, _checkpoints
from multiworld.training._checkpoint_folder import Folder

from clients.settings import forked
from harness import Flags, die, results, until
from training.runs import Net, assert_fault_free, join, snapshot, solo_world, train, training_state
from training.unattended import LONG, ddp, hsdp, logged, outlast_step_timeout, survivors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STORED = Path(__file__).parent / "stored" / "checkpoints-format-1"


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def saved(*steps):
    return [f"step-{step:08d}" for step in steps]


def wait_for_saves(replicas):
    """Returns an `at` for `train` that keeps saves from being put off."""
    return lambda *_: replicas._upkeep.end_loop()


def train_alone(folder, steps, seed=0, **options):
    """Returns the steps that were attempted, and the snapshot."""
    with solo_world() as world:
        replicas, model = ddp(world, seed, checkpoints=Checkpoints(folder, **options))
        attempts = train(replicas, model, steps, wait_for_saves(replicas))
    return [step for step, *_ in attempts], snapshot(replicas.state)


def test_the_same_program_resumes_with_fewer_replicas_after_all_have_died(cluster, store, tmp_path):
    def main(name, size):
        checkpoints = Checkpoints(tmp_path / "new" / "folder", every=2, keep=2)
        replicas, model = ddp(join(store, size, name), seed=3 - size, checkpoints=checkpoints)

        def at(*here):
            wait_for_saves(replicas)()
            if (name, *here) == ("first", "commit", 7):
                die()

        return train(replicas, model, 9, at), snapshot(replicas.state)

    assert survivors([cluster.start(main, "first", 3) for _ in range(3)]) == []
    assert names(tmp_path / "new" / "folder") == saved(4, 6)
    attempts, snapshots = zip(
        *results([cluster.start(main, "second", 2) for _ in "ab"]), strict=True
    )
    assert attempts[0] == [(step, 2, True) for step in (6, 7, 8)]
    assert_fault_free(snapshots, 9)
    assert names(tmp_path / "new" / "folder") == saved(8, 9)

    attempts, late = cluster.start(main, "late", 1).result()
    assert (attempts, late) == ([], snapshots[0])


def test_replicas_of_several_shards_resume_and_torch_reads_their_checkpoint(
    cluster, store, tmp_path
):
    def main(rank, run, count, steps):
        checkpoints = Checkpoints(tmp_path, every=2, keep=None)
        _, replicas, model = hsdp(store, rank, count, 2 - count, run, checkpoints=checkpoints)
        replicas.state["own"] = own = {"tensor": torch.tensor([rank % 2 * count]), "rank": rank % 2}
        attempts = train(replicas, model, steps, wait_for_saves(replicas))
        assert own == {"tensor": rank % 2 * 2, "rank": rank % 2}
        return attempts[0][0], snapshot(replicas.state)

    def load_without_shards():
        dcp.load({"model": (model := Net(seed=5))}, checkpoint_id=tmp_path / saved(5)[0])
        with pytest.raises(ValueError, match="a replica has 1 processes here, but 2 there"):
            train_alone(tmp_path, 6)
        return [x for each in model.parameters() for x in each.flatten().tolist()]

    cluster.run_ranks(lambda rank: main(rank, "first", 2, 3), 4)
    steps, snapshots = zip(
        *cluster.run_ranks(lambda rank: main(rank, "next", 1, 5), 2), strict=True
    )
    assert (steps, names(tmp_path)) == ((3, 3), saved(2, 3, 4, 5))
    assert_fault_free(snapshots, 5)
    weights = cluster.start(load_without_shards).result()
    assert weights == snapshots[0][: len(weights)]


def test_a_save_that_is_killed_before_any_change_to_the_folder_leaves_whole_checkpoints(
    cluster, tmp_path
):
    """A process dies before the n-th call that changes the folder, for every n."""
    changes = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}

    def run(folder, steps):
        with solo_world() as world:
            weight = torch.zeros(3)
            replicas = Replicas(world, {"w": weight}, checkpoints=Checkpoints(folder, keep=1))
            for _ in replicas.steps(steps):
                weight += replicas.commit()
        return replicas.stats()["steps"], weight.tolist()

    def die_in_a_save(folder, moment):
        count, save = itertools.count(), _checkpoints.Saver._write

        def write(*args):
            sys.addaudithook(lambda event, _: event in changes and next(count) == moment and die())
            save(*args)

        _checkpoints.Saver._write = write
        run(folder, 2)

    def check(folders):
        outcomes = [run(folder, 3) for folder in folders]
        assert all(names(folder) == saved(3) for folder in folders)
        return outcomes

    cluster.start(run, tmp_path / "base", 1).result()
    folders = []
    while not folders or cluster.start(die_in_a_save, folders[-1], len(folders) - 1).status() < 0:
        folders.append(shutil.copytree(tmp_path / "base", tmp_path / str(len(folders))))
    steps, weights = zip(*cluster.start(check, folders).result(), strict=True)
    assert len(folders) > 10
    assert (steps[0], steps[-1], sorted(steps, reverse=True)) == (2, 1, list(steps))
    assert set(map(tuple, weights)) == {(3, 3, 3)}


@pytest.mark.parametrize("fatal_step", [4, 7], ids=["a periodic save", "the last save"])
def test_another_replica_saves_when_the_saver_dies(
    cluster, store, tmp_path, monkeypatch, fatal_step
):
    def main(_):
        world = join(store, 2)
        replicas, model = ddp(world, checkpoints=Checkpoints(tmp_path, every=4))
        merge = _checkpoint_files.merge_parts
        if world.rank == 0:
            monkeypatch.setattr(
                _checkpoint_files,
                "merge_parts",
                lambda *args: die() if replicas.step == fatal_step else merge(*args),
            )
        train(replicas, model, 7, wait_for_saves(replicas))
        return names(tmp_path)

    assert survivors(cluster.start_ranks(main, 2)) == [saved(4, 7)]
    steps, final = cluster.start(train_alone, tmp_path, 7, 1).result()
    assert steps == []
    assert_fault_free([final], 7)


def test_a_slow_save_holds_up_no_step_and_evicts_nobody(cluster, store, tmp_path, monkeypatch):
    finished = Flags()

    def main(_):
        world, write_part = join(store, 2), _checkpoint_files.write_part
        checkpoints = Checkpoints(tmp_path, every=2)
        replicas, model = ddp(world, checkpoints=checkpoints, step_timeout=LONG)

        def write_slowly(*args):
            finished.wait()
            collectives = world.stats()["collectives"]
            # The others' collectives keep ending, so no timeout of the world can expire.
            until(lambda: world.stats()["collectives"] > collectives + 10)
            write_part(*args)

        class SlowToCopy:
            def state_dict(self):
                if replicas.step == 2:
                    outlast_step_timeout(world)
                return {}

            load_state_dict = print

        replicas.state["slow"] = SlowToCopy()
        monkeypatch.setattr(_checkpoint_files, "write_part", write_slowly)
        train(replicas, model, 7, lambda *here: here == ("commit", 6) and finished.set())
        return world.epoch, names(tmp_path)

    def resume_from_the_first_save():
        shutil.rmtree(tmp_path / saved(7)[0])
        replicas, model = ddp(solo_world(), seed=1, checkpoints=Checkpoints(tmp_path))
        replicas.state["slow"] = {}
        assert train(replicas, model, 3) == [(2, 1, True)]
        return snapshot(replicas.state)

    assert cluster.run_ranks(main, 2) == [(0, saved(2, 7))] * 2
    assert_fault_free([cluster.start(resume_from_the_first_save).result()], 3)


def test_a_newcomer_reads_no_checkpoint_while_a_replica_holds_the_state(cluster, gate, tmp_path):
    def main(initial_size):
        world = gate.join(initial_size)
        replicas, model = ddp(world, checkpoints=Checkpoints(tmp_path, every=1))
        if not initial_size:
            sys.addaudithook(lambda _, arguments: str(tmp_path) in str(arguments[:1]) and die())
        train(replicas, model, 5, gate.admit(world) if initial_size else lambda *_: None)
        return snapshot(replicas.state)

    assert_fault_free(results([cluster.start(main, size) for size in (1, None)]), 5)


def test_a_newcomer_whose_only_donor_dies_resumes_from_a_checkpoint(cluster, gate, tmp_path):
    def main(initial_size):
        world = gate.join(initial_size)
        replicas, model = ddp(
            world, 0 if initial_size else 1, checkpoints=Checkpoints(tmp_path, every=2)
        )
        if initial_size:
            replicas.state["optimizer"].register_state_dict_pre_hook(
                lambda _: world.size > 1 and die()
            )
        at = gate.admit(world) if initial_size else lambda *_: None
        attempts = train(replicas, model, 4, lambda *here: (wait_for_saves(replicas)(), at(*here)))
        assert attempts == [(2, 1, True), (3, 1, True)]
        return snapshot(replicas.state)

    assert_fault_free(survivors([cluster.start(main, size) for size in (1, None)]), 4)


def test_a_full_disk_is_an_error_in_the_log(cluster, tmp_path):
    def main():
        replicas, model = ddp(solo_world(), checkpoints=Checkpoints(tmp_path, every=1, keep=1))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)

        def at(*here):
            wait_for_saves(replicas)()
            if here == ("commit", 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))

        logging.getLogger("multiworld").propagate = False  # Pytest's log is a file too.
        with logged(logging.ERROR) as messages:
            train(replicas, model, 3, at)
            assert names(tmp_path) == saved(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            train(replicas, model, 4)
        return messages

    cause = f"OSError: [Errno {errno.EFBIG}] {os.strerror(errno.EFBIG)}"
    expected = [f"could not save step {step} in {tmp_path}: {cause}" for step in (2, 3)]
    assert cluster.start(main).result() == expected
    assert names(tmp_path) == saved(4)


def test_a_damaged_checkpoint_is_passed_over_but_never_all_of_them(cluster, tmp_path):
    def damage(step):
        os.truncate(tmp_path / saved(step)[0] / "__0_0.distcp", 5000)

    def main():
        train_alone(tmp_path, 4, every=2)
        damage(4)
        with logged(logging.ERROR) as messages:
            steps, final = train_alone(tmp_path, 4, seed=1, every=2)
        assert steps == [2, 3]
        assert [each.split(": ")[0] for each in messages] == [
            f"could not read {tmp_path / saved(4)[0]}"
        ]
        assert names(tmp_path)[0].startswith("damaged-step-00000004")
        assert train_alone(tmp_path, 4, seed=1) == ([], final)
        damage(2)
        damage(4)
        with pytest.raises(ValueError, match="none of the checkpoints"):
            train_alone(tmp_path, 5)
        assert names(tmp_path)[1:] == saved(2, 4)
        return final

    assert_fault_free([cluster.start(main).result()], 4)


def count_alone(folder, steps, state=None):
    """Adds 1 to a tensor in each step, and saves each. Returns the steps that were attempted."""
    state = state or {"count": torch.full((4,), 0.125)}
    with solo_world() as world:
        replicas, attempted = Replicas(world, state, checkpoints=Checkpoints(folder, every=1)), []
        for step in replicas.steps(steps):
            wait_for_saves(replicas)()
            attempted.append(step)
            state["count"] += replicas.commit()
    assert state["count"].tolist() == [steps + 0.125] * 4
    return attempted


@forked
def test_one_changed_value_or_a_wrong_name_makes_a_checkpoint_damaged(tmp_path):
    count_alone(tmp_path, 2)
    data = tmp_path / saved(2)[0] / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(struct.pack("f", 2.125), bytes(4), 1))
    shutil.copytree(tmp_path / saved(1)[0], tmp_path / saved(3)[0])
    with logged(logging.ERROR) as messages:
        assert count_alone(tmp_path, 3) == [1, 2]
    assert ["holds step 1" in messages[0], "wrong checksum" in messages[1]] == [True, True]


@forked
def test_resuming_runs_no_code_from_a_checkpoint(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    count_alone(tmp_path, 2)
    with (tmp_path / saved(1)[0] / ".metadata").open("wb") as file:
        pickle.dump(MakesFolder(), file)
    torch.save(MakesFolder(), data := tmp_path / saved(2)[0] / "__0_0.distcp")
    manifest = json.loads((path := data.with_name("multiworld-0.json")).read_text())
    manifest["tensors"][0][1:3] = 0, data.stat().st_size
    path.write_text(json.dumps(manifest))
    assert count_alone(tmp_path, 2) == [1]
    assert "made" not in names(tmp_path)


@forked
def test_tensors_that_share_memory_only_here_are_refused(tmp_path):
    count_alone(tmp_path, 1, {"count": torch.full((4,), 0.125), "other": torch.zeros(4)})
    with pytest.raises(ValueError, match="shares its memory"):
        count_alone(tmp_path, 1, dict.fromkeys(["count", "other"], torch.zeros(4)))


@forked
def test_resuming_finds_a_checkpoint_that_replaces_the_one_that_it_reads(tmp_path):
    count_alone(tmp_path / "evicted", 2)
    count_alone(folder := tmp_path / "run", 1)
    read = _checkpoint_files.read_tensors

    def read_after_a_late_save(path, *args):
        if path.name == saved(1)[0]:
            Folder(folder).publish(tmp_path / "evicted" / saved(2)[0], 2, keep=1)
        read(path, *args)

    _checkpoint_files.read_tensors = read_after_a_late_save
    assert count_alone(folder, 3) == [2]


@forked
def test_a_saver_that_wakes_cannot_publish_what_another_has_begun_to_remove(tmp_path):
    count_alone(tmp_path, 2)
    folder, rmtree = Folder(tmp_path), shutil.rmtree
    written = folder.checkpoint(2).rename(folder.incomplete(2, 0))

    def remove_slowly(path, **options):
        (path / "__0_0.distcp").unlink()
        shutil.rmtree = rmtree
        with pytest.raises(FileNotFoundError):
            folder.publish(written, 2, keep=1)
        rmtree(path, **options)

    shutil.rmtree = remove_slowly
    folder.remove_incomplete(2)
    assert names(tmp_path) == saved(1)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_death_while_a_checkpoint_is_replaced_loses_nothing(cluster, tmp_path, renames):
    def replace():
        count_alone(tmp_path, 2)
        folder, rename, numbers = Folder(tmp_path), Path.rename, itertools.count(1)
        written = shutil.copytree(folder.checkpoint(2), folder.incomplete(2, 0))

        def rename_and_die(path, target):
            renamed = rename(path, target)
            return die() if next(numbers) == renames else renamed

        Path.rename = rename_and_die
        folder.publish(written, 2, keep=1, replaces=True)

    assert survivors([cluster.start(replace)]) == []
    assert cluster.start(lambda: count_alone(tmp_path, 5)).result() == [2, 3, 4]
    assert names(tmp_path) == saved(3, 4, 5)


@forked
def test_a_run_warns_of_another_in_its_folder_and_keeps_its_own_checkpoint(tmp_path):
    replicas = Replicas(solo_world(), checkpoints=Checkpoints(tmp_path, keep=1))
    with logged() as messages:
        for _ in replicas.steps(1):
            (tmp_path / saved(9)[0]).mkdir()
            replicas.commit()
    assert ["another run uses this folder" in each for each in messages] == [True]
    assert names(tmp_path) == saved(1, 9)


def one_step_of_two_shards(store, shard, folder):
    """Returns the errors that this shard has logged."""
    inner, world = mw.create_world("replica", shard, 2, store), join(store, 1, f"shard{shard}")
    state = {"own": torch.tensor([shard])}
    replicas = Replicas(world, state, replica=inner, checkpoints=Checkpoints(folder))
    with logged(logging.ERROR) as messages:
        for _ in replicas.steps(1):
            replicas.commit()
    return messages


def test_only_one_of_the_shards_that_finish_together_completes_the_checkpoint(
    cluster, store, tmp_path
):
    written, checked = Flags(2), Flags(2)

    def main(shard):
        has_all_parts, merge = _checkpoint_files.has_all_parts, _checkpoint_files.merge_parts

        def check_together(*args):
            written.barrier(shard)
            assert has_all_parts(*args)
            checked.barrier(shard)
            return True

        _checkpoint_files.has_all_parts = check_together
        _checkpoint_files.merge_parts = lambda *args: (merges.append(args), merge(*args))
        merges = []
        assert one_step_of_two_shards(store, shard, tmp_path) == []
        return len(merges)

    assert (sorted(cluster.run_ranks(main, 2)), names(tmp_path)) == ([0, 1], saved(1))


def test_a_checkpoint_that_has_lost_the_data_of_a_shard_gets_no_name(cluster, store, tmp_path):
    def main(shard):
        write = _checkpoint_files.write_json

        def lose_the_data(path, *args, **options):
            path.with_name("__0_0.distcp").unlink()
            write(path, *args, **options)

        if shard == 0:
            _checkpoint_files.write_json = lose_the_data
        return one_step_of_two_shards(store, shard, tmp_path)

    first, second = cluster.run_ranks(main, 2)
    assert (["__0_0.distcp" in each for each in first + second], names(tmp_path)) == ([True], [])


def test_shards_that_do_not_share_the_folder_log_an_error(cluster, store, tmp_path):
    def main(shard):
        (message,) = one_step_of_two_shards(store, shard, folder := tmp_path / str(shard))
        assert "must reach the same folder" in message
        return names(folder)

    assert cluster.run_ranks(main, 2) == [[], []]


def test_a_shard_that_copies_its_state_slowly_gets_no_other_evicted(cluster, store, tmp_path):
    outlasted = Flags()

    def main(rank):
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        world = mw.create_world(f"shard{shard}", replica, 2, store)
        waiter = threading.Thread(target=lambda: (outlast_step_timeout(world), outlasted.set()))

        class SlowInShard1:
            def state_dict(self):
                if (rank, replicas.step) == (0, 1):
                    waiter.start()
                if (rank, replicas.step) == (1, 1):
                    outlasted.wait()
                return {}

            load_state_dict = print

        options = {"step_timeout": LONG, "checkpoints": Checkpoints(tmp_path, every=1)}
        replicas = Replicas(world, {"slow": SlowInShard1()}, replica=inner, **options)
        return [replicas.commit() for _ in replicas.steps(2)], replicas.size

    assert cluster.run_ranks(main, 4) == [([True, True], 2)] * 4


def test_the_checkpoint_of_another_program_is_refused(cluster, tmp_path):
    def main():
        train_alone(tmp_path, 1)
        model = Net()
        for state, difference in [
            (training_state(Net(width=9)), r"\['first.weight'\] has shape \[9, 6\] here"),
            (training_state(Net(spare=True)), "spare.weight"),
            ({"model": model}, r"state\['(optimizer|lr)'\] is missing here"),
            (
                training_state(model) | {"optimizer": torch.optim.SGD(model.parameters())},
                "SGD here",
            ),
        ]:
            replicas = Replicas(world := solo_world(), state, checkpoints=Checkpoints(tmp_path))
            with world, pytest.raises(ValueError, match=f"(?s)does not match .*{difference}"):
                next(replicas.steps())
        return names(tmp_path)

    assert cluster.start(main).result() == saved(1)


def sample_run(folder, epochs):
    """The program that wrote the stored sample, with `epochs=1`. It returns its state's values."""
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64, momentum=0.5)
    notes = {1: (b"\0", None), "1": {2}, "best": float("inf"), "seen": []}
    state = {"model": model, "optimizer": optimizer, "notes": notes, "tokens": 0}
    loader = DataLoader(torch.ones(4, 1), batch_sampler=Sampler(4, 2))
    with solo_world() as world:
        replicas = Replicas(world, state, checkpoints=Checkpoints(folder))
        for x in replicas.batches(loader, epochs):
            optimizer.zero_grad()
            model(x).sum().backward()
            assert replicas.commit()
            optimizer.step()
            state["tokens"] += len(x)
            notes["seen"].append(torch.tensor(replicas.step, dtype=torch.bfloat16))
            if replicas.step == 1:
                model[0].bias.requires_grad_(False)
    return (
        replicas.stats()["steps"],
        [each.item() for each in model.parameters()],
        notes,
        state["tokens"],
    )


def test_format_1_still_resumes_and_a_later_format_is_refused(cluster, tmp_path):
    def main():
        shutil.copytree(STORED, folder := tmp_path / "stored")
        steps, *expected = sample_run(tmp_path / "anew", epochs=2)
        with logged() as messages:
            assert [*sample_run(folder, epochs=2)] == [steps - 2, *expected]
        assert "step 3 of world 'solo' has cost 2 replicas" in messages[0]

        manifest = folder / saved(4)[0] / "multiworld-0.json"
        manifest.write_text(json.dumps({"format": 2}))
        with pytest.raises(ValueError, match=r"format 2.*upgrade"):
            sample_run(folder, epochs=3)

    cluster.start(main).result()


def test_torch_reads_the_whole_state(cluster, tmp_path):
    def main():
        _, expected = train_alone(tmp_path, 2)
        dcp_to_torch_save(path := tmp_path / saved(2)[0], tmp_path / "whole.pt")
        whole = torch.load(tmp_path / "whole.pt")
        assert whole["optimizer"]["state"]["0"]["step"] == 2
        state = training_state(Net(seed=1))
        dcp.load({"model": state["model"], "lr": state["lr"]}, checkpoint_id=path)
        assert state["lr"].last_epoch == 2
        assert state["model"].first.weight.flatten().tolist() == expected[:48]

    cluster.start(main).result()


def test_a_stream_resumes_at_its_position(cluster, tmp_path):
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(10))

    def main(fatal_step):
        seen = []
        replicas = Replicas(
            solo_world(), {"seen": seen}, checkpoints=Checkpoints(tmp_path, every=3)
        )
        for x in replicas.batches(DataLoader(Numbers(), batch_size=2), epochs=1):
            wait_for_saves(replicas)()
            if replicas.step == fatal_step:
                die()
            if replicas.commit():
                seen += x.tolist()
        return replicas.stats()["steps"], seen

    assert survivors([cluster.start(main, 4)]) == []
    assert [cluster.start(main, None).result() for _ in "ab"] == [(n, [*range(10)]) for n in (2, 0)]


def test_a_fake_world_leaves_the_folder_alone(cluster, tmp_path):
    def main():
        world = mw.create_world("dp", 0, 3, None, transport="fake")
        return len(train(*ddp(world, checkpoints=Checkpoints(tmp_path, every=1)), 2))

    assert (cluster.start(main).result(), names(tmp_path)) == (2, [])


@forked
def test_bad_arguments_are_refused_by_name():
    for folder, options, kind, name in [
        (None, {}, TypeError, "folder"),
        ("", {}, ValueError, "folder"),
        ("s3://bucket/run", {}, ValueError, "folder"),
        (__file__, {}, ValueError, "is a file"),
        (f"{__file__}/runs/1", {}, ValueError, r"\.py is a file"),
        ("run", {"every": 0}, ValueError, "every"),
        ("run", {"every": 1.5}, TypeError, "every"),
        ("run", {"keep": 0}, ValueError, "keep"),
    ]:
        with pytest.raises(kind, match=name):
            Checkpoints(folder, **options)


@forked
def test_a_folder_that_cannot_be_written_is_reported_at_once(tmp_path, monkeypatch):
    folder = tmp_path / "runs" / "1"
    with logged() as messages:
        Checkpoints(folder)
        assert (messages, names(tmp_path)) == ([], [])
        monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)  # Root ignores modes.
        Checkpoints(folder)
    assert messages == [f"saves in {folder} will fail: this process may not write to {tmp_path}"]
