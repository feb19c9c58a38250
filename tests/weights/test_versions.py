"""What `publish` and `latest` promise while nothing fails."""

import concurrent.futures
import datetime
import gc
import math
import os
import pickle
import random
import time

import pytest
import torch
from torch import nn

import multiworld as mw
from multiworld._codec.tensors import DTYPES
from multiworld.weights import Publisher, Subscriber, _copies

from harness import resources, run_script, until
from weights.support import MODEL_BYTES, WAIT, assert_same, peers_of, weights_of

PLAIN_DTYPES = sorted({d for name, d in DTYPES.items() if "torch.q" not in name}, key=str)


def random_tensor(rng):
    dtype = rng.choice(PLAIN_DTYPES)
    shape = rng.choice([(), (0, 3), (1,), (7, 5), (3, 4, 5), (40_000,), (130, 257), (2, 70_000)])
    count = torch.Size(shape).numel() * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = torch.frombuffer(bytearray(rng.randbytes(count)), dtype=torch.uint8)
    tensor = (raw % 2 if dtype == torch.bool else raw).view(dtype).view(shape)
    if dtype in (torch.float32, torch.int16, torch.complex64) and tensor.ndim:
        views = [tensor.transpose(0, -1), tensor[::2], tensor[:1].expand(shape), tensor.conj()]
        return rng.choice(views)
    return tensor


@pytest.mark.parametrize("deltas", [False, True])
def test_every_bit_of_random_state_dicts_arrives(stream, deltas, transport):
    stream.options = stream.options | {"transport": transport}

    def main(publisher, subscriber):
        rng = random.Random(0)
        for version in range(8):
            state = {f"t{i}": random_tensor(rng) for i in range(rng.choice([0, 1, 30, 30]))}
            for again in 0, 1:
                publisher.publish(state, 2 * version + again)
                got_version, got = subscriber.latest(after=2 * version + again - 1, timeout=WAIT)
                assert got_version == 2 * version + again
                assert_same(got, state)
                assert all(each.is_contiguous() for each in got.values())

    stream.run(main, deltas=deltas)


def test_a_model_loads_what_it_published_with_its_ties_and_extra_state(stream):
    class Model(nn.Module):
        def __init__(self, note):
            super().__init__()
            self.embedding, self.norm = nn.Embedding(1000, 300), nn.BatchNorm1d(3)
            self.head = nn.Linear(300, 1000)
            self.head.weight, self.note = self.embedding.weight, note

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    def main(publisher, subscriber):
        trained, serving = Model({"scale": 0.5, "names": ("a", b"b", None)}), Model(None)
        until(lambda: peers_of(publisher))
        pickle.dumps = pickle.loads = pickle.Pickler = pickle.Unpickler = None
        with torch.inference_mode():
            publisher.publish(trained.state_dict(keep_vars=True), 1)
        _, state = subscriber.latest(timeout=WAIT)
        serving.load_state_dict(state)
        assert_same(serving.state_dict(), trained.state_dict())
        assert state["head.weight"] is state["embedding.weight"]
        assert stream.traffic.total() < 1.1 * trained.head.weight.nbytes
        # Every other tensor has a storage of its own, which holds nothing else.
        tensors = [each for each in state.values() if isinstance(each, torch.Tensor)]
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)

    stream.run(main)


def test_views_that_only_overlap_are_not_tied(stream):
    def main(publisher, subscriber):
        square = torch.arange(16.0).view(4, 4)
        state = {"all": square, "T": square.T, "row": square[0], "int": square.view(torch.int32)}
        publisher.publish(state, 1)
        assert_same(subscriber.latest(timeout=WAIT)[1], state)

    stream.run(main)


def test_small_tensors_travel_in_buckets(stream):
    def main(publisher, subscriber):
        dtypes = torch.float32, torch.bfloat16
        state = {str(i): torch.full((50,), i, dtype=dtypes[i % 2]) for i in range(1000)}
        publisher.publish(state, 1)
        assert_same(subscriber.latest(timeout=WAIT)[1], state)
        assert len(subscriber._fetcher.held.manifest.layout.pieces) == 2
        assert stream.traffic.total("operations") < 500  # At both ends, with statuses.

    stream.run(main)


def test_both_sides_keep_their_tensors_while_memory_is_reused(stream):
    def main(publisher, subscriber):
        kept, addresses = {}, []
        for version in range(1, 10):
            publisher.publish(state := weights_of(version), version)
            state["embedding"].zero_()
            _, got = subscriber.latest(after=version - 1, timeout=WAIT)
            assert_same(got, weights_of(version))
            addresses.append(got["head"].untyped_storage()._cdata)
            if version <= 3:  # By the tensor, by a view, and by NumPy's view.
                kept[version] = [got["head"], got["head"][5], got["head"].numpy()][version - 1]
        assert torch.equal(kept[1], weights_of(1)["head"])
        assert torch.equal(kept[2], weights_of(2)["head"][5])
        assert torch.equal(torch.from_numpy(kept[3]), weights_of(3)["head"])
        assert len(set(addresses[3:])) == 2
        until(lambda: len(publisher._origin._snapshots) == 1)

    stream.run(main)


def test_latest_waits_for_a_version_above_after(stream):
    def main(publisher, subscriber):
        for timeout in 0, 0.01, datetime.timedelta(milliseconds=10):
            with pytest.raises(TimeoutError, match="no version of weight stream 'w' has arrived"):
                subscriber.latest(timeout=timeout)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            above_five = threads.submit(subscriber.latest, after=5)
            never = threads.submit(subscriber.latest, after=100)
            for version in 0, 5:
                publisher.publish({"x": torch.tensor(version)}, version)
                assert subscriber.latest(after=version - 1, timeout=WAIT)[0] == version
            assert subscriber.latest(timeout=0) == (5, {"x": torch.tensor(5)})
            with pytest.raises(TimeoutError, match=r"no version above 5 .* it has version 5"):
                subscriber.latest(after=5, timeout=0.01)
            assert not above_five.done()
            publisher.publish({"x": torch.tensor(9)}, torch.tensor(9))
            assert above_five.result()[0] == 9
            subscriber.close()
            with pytest.raises(RuntimeError, match="is closed"):
                never.result()
        assert above_five.result()[1] == {"x": torch.tensor(9)}

    stream.run(main)


@pytest.mark.parametrize("deltas", [False, True])
def test_a_version_that_the_program_has_changed_is_never_returned(stream, deltas):
    def main(publisher, subscriber):
        publisher.publish(state := weights_of(1), 1)
        subscriber.latest(timeout=WAIT)[1]["head"][3].zero_()
        assert_same(subscriber.latest(timeout=WAIT)[1], state)
        subscriber.latest()[1]["head"].data.zero_()  # Torch does not count this write.
        state["head"][0, 0] = -1
        publisher.publish(state, 2)
        assert_same(subscriber.latest(after=1, timeout=WAIT)[1], state)

    stream.options = {"heartbeat_timeout": 15}
    stream.run(main, deltas=deltas)


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def test_a_bad_call_names_its_cause_and_loses_nothing(stream):
    def main(publisher, subscriber):
        publisher.publish(weights_of(1), 1)
        for state, version, kind, pattern in [
            (nn.Linear(1, 1), 2, TypeError, r"model.state_dict\(\), not a Linear"),
            ({1: torch.ones(1)}, 2, TypeError, "keys of a state dict must be strings"),
            ({"x": torch.ones(1).to_sparse()}, 2, TypeError, "'x' must be dense"),
            ({"x": torch.ones(1, device="meta")}, 2, ValueError, "'x' must be on the CPU"),
            ({"x": freed()}, 2, ValueError, "'x' has no memory"),
            ({"x": object()}, 2, TypeError, "'x' is a object that cannot be published"),
            ({"x": {"y": torch.ones(1)}}, 2, TypeError, "'x' has tensors inside a dict"),
            ({}, 2.0, TypeError, "version must be an integer"),
            ({}, -1, ValueError, "version must be at least 0"),
        ]:
            with pytest.raises(kind, match=pattern):
                publisher.publish(state, version)
        for options in {"after": "1"}, {"timeout": -1}, {"timeout": False}:
            with pytest.raises((TypeError, ValueError), match=next(iter(options))):
                subscriber.latest(**options)
        assert_same(subscriber.latest(timeout=WAIT)[1], weights_of(1))
        publisher.close()
        with pytest.raises(RuntimeError, match="is closed"):
            publisher.publish({}, 2)

    stream.run(main)


def test_bad_settings_are_refused_and_leave_nothing_behind(stream):
    def main():
        before = resources()
        for end, arguments, options, kind, pattern in [
            (Publisher, (1, stream.store), {}, TypeError, "name must be a string"),
            (Subscriber, ("w" * 201, stream.store), {}, ValueError, "200 bytes at most"),
            (Subscriber, ("w", "no address"), {}, ValueError, "store must be"),
            (Subscriber, ("w", stream.store), {"timeout": 1}, TypeError, "Subscriber.latest"),
            (Subscriber, ("w", stream.store), {"deltas": True}, TypeError, "is no setting"),
            (Publisher, ("w", stream.store), {"deltas": 1}, TypeError, "True or False"),
            (Publisher, ("w", stream.store), {"group": [0]}, TypeError, "process group"),
            (Publisher, ("w", stream.store), {"transport": "fake"}, ValueError, "fake"),
        ]:
            with pytest.raises(kind, match=pattern):
                end(*arguments, **options)
        until(lambda: resources()["threads"] == before["threads"])

    stream.cluster.start(main).result()


@pytest.mark.parametrize("version", [1, 2])
def test_a_subscriber_without_memory_says_so_and_takes_that_version_or_the_next(stream, version):
    def main(publisher, subscriber):
        def no_memory(*arguments):
            raise torch.OutOfMemoryError("there is no room")

        subscriber._fetcher._memory.empty = no_memory
        publisher.publish(weights_of(1), 1)
        with pytest.raises(RuntimeError, match="cannot take the latest version: there is no room"):
            subscriber.latest(timeout=WAIT)
        subscriber._fetcher._memory = _copies.Recycler()
        if version == 2:
            publisher.publish(weights_of(2), 2)
        until(lambda: not subscriber._fetcher.refusal)
        assert_same(subscriber.latest(after=version - 1, timeout=WAIT)[1], weights_of(version))

    stream.run(main)


def test_a_version_that_is_itself_unusable_stays_refused(stream):
    def main(publisher, subscriber):
        def unusable(*arguments):
            raise ValueError("it has format 2")

        publisher.publish(weights_of(1), 1)
        state = subscriber.latest(timeout=WAIT)[1]
        subscriber._fetcher._memory.empty = unusable
        publisher.publish(weights_of(2), 2)
        with pytest.raises(RuntimeError, match="format 2"):
            subscriber.latest(after=1, timeout=WAIT)
        assert subscriber._fetcher._refused_until == math.inf
        state["embedding"].zero_()  # The subscriber then has no version to give.
        with pytest.raises(RuntimeError, match="format 2"):
            subscriber.latest(timeout=WAIT)
        subscriber.close()  # Otherwise the publisher waits for it.

    stream.run(main)


@pytest.mark.parametrize("skew", [0, 3600])
@pytest.mark.parametrize("version", [7, 10])
def test_a_restarted_trainer_replaces_a_higher_or_equal_version(stream, version, skew):
    """With a skew, the first trainer's clock is that many seconds ahead."""

    def main():
        now, restarted = time.time_ns, weights_of(500)
        with stream.subscriber() as subscriber:
            time.time_ns = lambda: now() + skew * 10**9
            with stream.publisher() as publisher:
                publisher.publish(weights_of(10), 10)
                assert subscriber.latest(timeout=WAIT)[0] == 10
            time.time_ns = now
            with stream.publisher() as publisher:
                publisher.publish(restarted, version)
                until(lambda: subscriber.latest()[1]["head"][0, 0] == 500)
                assert subscriber.latest()[0] == version
                assert_same(subscriber.latest()[1], restarted)
                with pytest.raises(TimeoutError):
                    subscriber.latest(after=10, timeout=0.01)
                publisher.publish(weights_of(11), 11)
                assert subscriber.latest(after=10, timeout=WAIT)[0] == 11

    stream.cluster.start(main).result()


def test_publishing_what_a_subscriber_has_sends_no_weights(stream):
    def main(publisher, subscriber):
        publisher.publish(weights_of(1), 1)
        subscriber.latest(timeout=WAIT)
        publisher.close()
        with stream.publisher() as restarted:
            restarted.publish(weights_of(1), 1)
            until(lambda: subscriber._fetcher.held.stamp == restarted._origin.newest.stamp)
        assert stream.traffic.total() < 1.1 * MODEL_BYTES

    stream.run(main)


def test_names_and_secrets_keep_streams_apart(stream):
    def main(publisher, subscriber):
        publisher.publish(weights_of(1), 1)
        subscriber.latest(timeout=WAIT)
        with Subscriber("other", stream.store) as other, stream.subscriber(secret="x") as outsider:
            until(lambda: "secret" in outsider._fetcher.last_error + publisher._origin.last_error)
            for each in other, outsider:
                with pytest.raises(TimeoutError, match="no publisher is connected"):
                    each.latest(timeout=0)

    stream.run(main)


def test_a_forked_child_cannot_use_or_close_its_parents_ends(stream):
    def main(publisher, subscriber):
        if (child := os.fork()) == 0:
            try:
                subscriber.close()
                subscriber.latest()
            except RuntimeError as error:
                os._exit("parent" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        publisher.publish(weights_of(1), 1)
        assert subscriber.latest(timeout=WAIT)[0] == 1

    stream.run(main)


def test_closing_frees_threads_descriptors_and_keys(stream):
    def use():
        with stream.subscriber() as subscriber, stream.publisher() as publisher:
            publisher.publish(weights_of(1), 1)
            subscriber.latest(timeout=WAIT)

    def main():
        mw.create_world("first", 0, 1, torch.distributed.HashStore()).destroy()
        gc.collect()  # The garbage of earlier tests may hold descriptors.
        before = resources()
        use()
        until(lambda: (gc.collect(), resources())[1] == before, WAIT)
        until(lambda: not mw.connect_store(stream.store).list_keys(), WAIT)

    stream.cluster.start(main).result()


def test_the_last_version_arrives_although_the_trainer_ends_at_once(stream):
    def main():
        with stream.publisher() as publisher:
            publisher.publish(weights_of(1), 1)

    workers = [stream.worker() for _ in range(2)]
    workers[0].connects_to(1)
    stream.cluster.start(main).result()
    for worker in workers:
        worker.reaches(1)


def test_python_exits_cleanly_with_open_ends(stream):
    script = (
        "import sys, torch\n"
        "from multiworld.weights import Publisher, Subscriber\n"
        "publisher, subscriber = Publisher('w', sys.argv[1]), Subscriber('w', sys.argv[1])\n"
        "publisher.publish({'x': torch.ones(2**20)}, 1)\n"
        "print(subscriber.latest()[0])\n"
        "publisher.publish({'x': torch.zeros(2**20)}, 2)\n"
    )
    ended = run_script(script, stream.store)
    assert (ended.returncode, ended.stdout) == (0, "1\n"), ended.stderr
    assert "Traceback" not in ended.stderr
