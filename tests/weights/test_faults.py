"""Deaths, freezes, hangs and joins on either side. Every worker checks every version it gets."""

import itertools
import signal
import threading
import time

import pytest

from multiworld.weights import _connection, _fetcher, _intake, _node, _record
from multiworld.weights._messages import MessageType

from harness import Flags, die, freeze, until
from weights.support import MODEL_BYTES, WAIT, Traffic, assert_same, on_call, peers_of, weights_of


def hang():
    """Blocks the calling thread. The heartbeats go on."""
    threading.Event().wait()


FAULTS = pytest.mark.parametrize("fault", [die, freeze, hang])


def strike(fault, kind, method, number):
    """Returns a flag that shows the fault, and a function with which a process prepares it."""
    struck = Flags()
    return struck, lambda: on_call(kind, method, number, lambda: (struck.set(), fault()))


@pytest.fixture
def patience(monkeypatch):
    """Subscribers soon ask someone else for a piece, while heartbeats find no frozen member."""
    monkeypatch.setattr(_node, "_PATIENCE", 0.001)


def test_the_publisher_sends_each_byte_about_once(stream):
    trainer, workers = stream.trainer(), [stream.worker() for _ in range(4)]
    stream.connected(trainer, *workers)
    trainer.publish(1)
    for worker in workers:
        worker.reaches(1)
    assert MODEL_BYTES < trainer.bytes_sent < 1.05 * MODEL_BYTES
    assert sum(each.bytes_sent for each in workers) < 3.3 * MODEL_BYTES


@pytest.mark.parametrize("trainer_is", ["computing", "frozen", "dead"])
def test_a_late_subscriber_is_served_by_its_peers(stream, trainer_is):
    trainer, early = stream.trainer(), stream.worker()
    trainer.publish(1)
    early.reaches(1)
    if trainer_is != "computing":
        trainer.member.signal(signal.SIGSTOP if trainer_is == "frozen" else signal.SIGKILL)
    stream.worker().reaches(1)
    assert early.bytes_sent > MODEL_BYTES
    assert trainer_is != "computing" or trainer.bytes_sent < 1.05 * MODEL_BYTES


def test_a_late_subscriber_is_served_by_the_trainer_once_its_peers_are_gone(stream):
    trainer, early = stream.trainer(), stream.worker()
    trainer.publish(1)
    early.reaches(1)
    early.member.kill()
    stream.worker().reaches(1)


@FAULTS
@pytest.mark.usefixtures("patience")
def test_a_subscriber_that_fails_with_pieces_that_others_need_harms_no_one(stream, fault):
    struck, prepare = strike(fault, _intake.Intake, "_accept", 3)
    trainer, victim = stream.trainer(), stream.worker(prepare)
    trainer.publish(1)
    struck.wait()
    workers = [stream.worker() for _ in range(2)]
    for version in 1, 2, 3, 4, 5:
        trainer.publish(version)
        for worker in workers:
            worker.reaches(version)
    assert trainer.snapshots <= 3
    if fault is freeze:
        victim.member.signal(signal.SIGCONT)
        victim.reaches(5)


@FAULTS
@pytest.mark.usefixtures("patience")
def test_a_peer_that_fails_while_it_serves_is_replaced_by_the_trainer(stream, fault):
    struck, prepare = strike(fault, _node.Node, "_serve", 1)
    trainer, early = stream.trainer(), stream.worker(prepare)
    trainer.publish(1)
    early.reaches(1)
    trainer.member.signal(signal.SIGSTOP)
    late = stream.worker()
    struck.wait()
    trainer.member.signal(signal.SIGCONT)
    late.reaches(1)


@pytest.mark.usefixtures("patience")
def test_a_piece_that_was_overtaken_cannot_write_into_a_checked_version(stream):
    """A peer announces a piece, and sends garbage only after the version is complete."""
    announced, is_complete, has_sent = Flags(), Flags(), Flags()

    def prepare():
        send = _connection.Connection._send

        async def send_late(connection, outgoing):
            # The one small piece is a bucket, which is never received in its final memory.
            if outgoing.data is None or outgoing.data.nbytes < 1000 or announced.is_set():
                return await send(connection, outgoing)
            await send(connection, outgoing._replace(data=None))
            announced.set()
            is_complete.wait()
            try:
                return await send(connection, outgoing._replace(data=outgoing.data * 0))
            finally:
                has_sent.set()

        _connection.Connection._send = send_late

    def late():
        traffic = Traffic()
        with stream.subscriber() as subscriber:
            _, state = subscriber.latest(timeout=WAIT)
            assert any("stalled in the middle" in str(each.error) for each in traffic.worlds)
            is_complete.set()
            has_sent.wait()
            assert_same(state, weights_of(1))

    trainer, early = stream.trainer(), stream.worker(prepare)
    trainer.publish(1)
    early.reaches(1)
    trainer.member.signal(signal.SIGSTOP)
    member = stream.cluster.start(late)
    announced.wait()
    trainer.member.signal(signal.SIGCONT)
    member.result()


def corrupt_every_piece():
    serve = _node.Node._serve

    def corrupting(*arguments):
        outgoing = serve(*arguments)
        if outgoing.data is None:
            return outgoing
        (data := outgoing.data.clone())[-1] ^= 1
        return outgoing._replace(data=data)

    _node.Node._serve = corrupting


def test_a_piece_with_one_wrong_bit_is_fetched_from_someone_else(stream):
    trainer, early = stream.trainer(), stream.worker(corrupt_every_piece)
    trainer.publish(1)
    early.reaches(1)
    stream.worker().reaches(1)
    assert early.bytes_sent > MODEL_BYTES


def send_a_wrong_layout():
    describe = _node.Node._describe

    def wrong(*arguments):
        *others, layout = describe(*arguments).message
        return _connection.Outgoing((*others, layout.replace(b"head", b"heap")))

    _node.Node._describe = wrong
    return "_describe"


def send_deltas_that_nobody_asked_for():
    def wrong(node, to, kind, release, wanted, *others):
        return _connection.Outgoing((MessageType.DELTAS, wanted.bit_length() - 1, []))

    _node.Node._serve = wrong
    return "_serve"


def list_another_number_of_pieces():
    status = _fetcher.Fetcher._status
    wrong = {"pieces": 20, "holds": 2**20 - 1}
    _fetcher.Fetcher._status = lambda node: [each._replace(**wrong) for each in status(node)]
    return "_describe"


@pytest.mark.parametrize(
    "lie", [send_a_wrong_layout, send_deltas_that_nobody_asked_for, list_another_number_of_pieces]
)
@pytest.mark.usefixtures("patience")
def test_a_peer_that_always_answers_wrongly_is_replaced_by_the_trainer(stream, lie):
    was_asked = Flags()
    trainer = stream.trainer()
    early = stream.worker(lambda: on_call(_node.Node, lie(), 1, was_asked.set))
    trainer.publish(1)
    early.reaches(1)
    trainer.member.signal(signal.SIGSTOP)
    late = stream.worker()
    was_asked.wait()
    trainer.member.signal(signal.SIGCONT)
    late.reaches(1)


def test_a_version_that_nobody_has_intact_is_never_returned(stream):
    def main():
        with stream.subscriber() as subscriber:
            until(lambda: "digest" in subscriber._fetcher.last_error)
            with pytest.raises(TimeoutError, match="0 of a version's 17 pieces"):
                subscriber.latest(timeout=0.1)

    stream.trainer(corrupt_every_piece).publish(1)
    stream.cluster.start(main).result()


@FAULTS
@pytest.mark.usefixtures("patience")
def test_a_trainer_that_fails_inside_a_version_leaves_the_last_whole_one(stream, fault):
    armed, struck = Flags(), Flags()

    def prepare():
        serve, served = _node.Node._serve, itertools.count()

        def failing(*arguments):
            if armed.is_set() and next(served) == 5:
                struck.set()
                fault()
            return serve(*arguments)

        _node.Node._serve = failing

    trainer, workers = stream.trainer(prepare), [stream.worker() for _ in range(2)]
    trainer.publish(1)
    for worker in workers:
        worker.reaches(1)
    armed.set()
    trainer.publish(2, wait=False)
    struck.wait()
    workers.append(stream.worker())
    workers[-1].reaches(1)
    assert [each.version for each in workers] == [1, 1, 1]
    stream.trainer().publish(3)
    for worker in workers:
        worker.reaches(3)


def test_a_slow_subscriber_skips_versions_and_holds_nobody_back(stream):
    """It checks a piece only when the test permits that."""
    permits = Flags(100)

    def prepare():
        accept, pieces = _intake.Intake._accept, itertools.count()
        _intake.Intake._accept = lambda *all: (permits.wait(min(next(pieces), 99)), accept(*all))[1]

    trainer, slow = stream.trainer(), stream.worker(prepare)
    permits.set(0)
    trainer.publish(1)
    until(lambda: trainer.bytes_sent > MODEL_BYTES / 17)
    for version in range(2, 20):
        trainer.publish(version)
        assert trainer.snapshots <= 3
    assert slow.version == 0
    for piece in range(17):
        permits.set(piece)
    slow.reaches(1)  # It finishes what it has begun, or it might never finish anything.
    for piece in range(100):
        permits.set(piece)
    slow.reaches(19)
    assert trainer.bytes_sent < 3.2 * MODEL_BYTES
    until(lambda: trainer.snapshots == 1)


def test_a_trainer_that_never_pauses_lets_subscribers_finish(stream):
    done = Flags()

    def train():
        with stream.publisher() as publisher:
            for version in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
                publisher.publish(weights_of(version), version)

    workers, trainer = [stream.worker() for _ in range(2)], stream.cluster.start(train)
    for _ in range(3):
        seen = max(each.version for each in workers)
        until(lambda seen=seen: all(each.version > seen for each in workers))
    done.set()
    trainer.result()


def test_a_frozen_subscriber_is_dropped_and_comes_back(stream):
    stream.options = {"heartbeat_timeout": 0.5}
    trainer, worker = stream.trainer(), stream.worker()
    stream.connected(trainer, worker)
    worker.member.signal(signal.SIGSTOP)
    trainer.connects_to(0)
    trainer.publish(1)
    worker.member.signal(signal.SIGCONT)
    worker.reaches(1)
    worker.member.signal(signal.SIGSTOP)
    trainer.publish(2)
    trainer.finish()  # Closing gives up on it.


def test_subscribers_that_keep_restarting_do_not_keep_the_trainer_from_closing(stream):
    stream.options = {"heartbeat_timeout": 2}
    trainer = stream.trainer(corrupt_every_piece)  # So that no subscriber ever finishes.

    def restart_for_ever():
        while True:
            with stream.subscriber():
                time.sleep(0.6)

    stream.worker()
    trainer.publish(1)
    trainer.connects_to(1)
    stream.cluster.start(restart_for_ever)
    trainer.finish()


def skew_clock(seconds):
    now = time.time_ns
    time.time_ns = lambda: now() + seconds * 10**9


def test_a_restarted_trainer_wins_although_its_clock_has_since_passed_the_old_stamp(stream):
    """The first trainer's clock is ahead, and the worker is frozen for longer than that."""
    first, worker = stream.trainer(lambda: skew_clock(100)), stream.worker()
    first.publish(9)
    worker.reaches(9)
    first.member.kill()
    worker.member.signal(signal.SIGSTOP)
    has_published = Flags()

    def restarted():
        with stream.publisher() as publisher:
            publisher.publish(weights_of(4), 4)
            skew_clock(200)
            has_published.set()
            hang()

    stream.cluster.start(restarted)
    has_published.wait()
    worker.member.signal(signal.SIGCONT)
    worker.reaches(4)


def test_a_replaced_trainer_that_wakes_does_not_bring_its_weights_back(stream):
    """Its clock is behind, so the stamps of its successor seem to come from the future."""
    replaced = stream.trainer(lambda: skew_clock(-3600))
    replaced.publish(9)
    replaced.member.signal(signal.SIGSTOP)
    stream.trainer().publish(4)

    def main():
        with stream.subscriber() as subscriber:
            assert subscriber.latest(timeout=WAIT)[0] == 4
            has_version.set()
            until(lambda: peers_of(subscriber) == 2)
            with pytest.raises(TimeoutError):
                subscriber.latest(after=4, timeout=1)

    has_version = Flags()
    member = stream.cluster.start(main)
    has_version.wait()
    replaced.member.signal(signal.SIGCONT)
    member.result()


def test_weights_flow_without_the_store_and_members_meet_in_its_successor(stream, cluster):
    stream.store = cluster.start_store()
    trainer, worker = stream.trainer(), stream.worker()
    stream.connected(trainer, worker)
    cluster.store.kill()
    late = stream.worker()
    trainer.publish(1)
    worker.reaches(1)
    cluster.start_store(stream.store)
    late.reaches(1)


@pytest.mark.parametrize(
    "message", [7, (0, [("id", 1, 0.0, 2, -1, 0)]), (6, 0, 4), (2, "id", 1.0, "", True)]
)
def test_an_invalid_message_ends_only_its_connection(stream, message):
    def main(publisher, subscriber):
        until(lambda: peers_of(subscriber))
        (connection,) = subscriber._fetcher._connections.values()
        subscriber._background.call(lambda: connection.post(lambda: _connection.Outgoing(message)))
        assert "invalid message" in str(until(lambda: stream.traffic.worlds[0].error))
        publisher.publish(weights_of(1), 1)
        assert_same(subscriber.latest(timeout=WAIT)[1], weights_of(1))

    stream.run(main)


def test_neighbours_are_mutual_few_and_reach_everyone():
    for count in 1, 2, 9, 10, 33, 200:
        members = [_record.Member(f"{i:03}", _record.SUBSCRIBER) for i in range(count)]
        near = {each: _record.neighbours(each, members) for each in members}
        assert all(one in near[other] for one in members for other in near[one])
        assert len(near[members[0]]) == count - 1 if count <= 9 else len(near[members[0]]) <= 18
        reached = {members[0]}
        for _ in range(count.bit_length()):
            reached = reached.union(*(near[each] for each in reached))
        assert len(reached) == count
