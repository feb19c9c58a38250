"""`deltas=True` sends only what has changed, and the result is exact."""

import signal

import torch

from harness import until
from weights.support import WAIT, assert_same

ELEMENTS = 2**21


def drifting(version):
    """A bfloat16 tensor of which each version changes 1% of the elements."""
    words = torch.arange(ELEMENTS, dtype=torch.int32).to(torch.int16)
    for step in range(version):
        changed = torch.randint(
            ELEMENTS, (ELEMENTS // 100,), generator=torch.Generator().manual_seed(step)
        )
        words[changed] += 1
    return {"weight": words.view(torch.bfloat16).view(2048, -1), "frozen": torch.ones(3)}


def test_one_percent_of_bfloat16_costs_under_five_percent_on_every_link(stream):
    trainer = stream.trainer(weights=drifting, deltas=True)
    workers = [stream.worker(weights=drifting) for _ in range(3)]
    stream.connected(trainer, *workers)
    sent = []
    for version in 1, 2:
        trainer.publish(version)
        for worker in workers:
            worker.reaches(version)
        sent.append([each.bytes_sent for each in (trainer, *workers)])
    assert sent[1][0] - sent[0][0] < 0.05 * 2 * ELEMENTS
    assert sum(sent[1]) - sum(sent[0]) < 0.05 * 2 * ELEMENTS * len(workers)


def test_a_worker_that_skipped_versions_gets_their_deltas_or_whole_pieces(stream):
    trainer, worker = stream.trainer(weights=drifting, deltas=True), stream.worker(weights=drifting)
    trainer.publish(1)
    for skipped, least, most in (range(2, 5), 0.05, 0.15), (range(5, 15), 1, 1.3):
        worker.reaches(trainer.version)
        trainer.hears_of_delivery()  # Otherwise it keeps that version for the frozen worker.
        before = trainer.bytes_sent
        worker.member.signal(signal.SIGSTOP)
        worker.member.wait_until_frozen()
        for version in skipped:
            trainer.publish(version)
        until(lambda: trainer.snapshots == 1)
        worker.member.signal(signal.SIGCONT)
        worker.reaches(trainer.version)
        assert least < (trainer.bytes_sent - before) / (2 * ELEMENTS) < most


def test_bits_are_compared_and_a_dense_change_costs_no_more_than_the_model(stream):
    def main(publisher, subscriber):
        def cost(state):
            before, version = stream.traffic.total(), next(versions)
            publisher.publish(state, version)
            assert_same(subscriber.latest(after=version - 1, timeout=WAIT)[1], state)
            return (stream.traffic.total() - before) / x.nbytes

        versions, x = iter(range(9)), torch.zeros(2**20)
        x[0] = torch.nan
        cost({"x": x})
        assert cost({"x": x}) < 0.05
        x[1], x.view(torch.int32)[0] = -0.0, -1  # Equal numbers, or none, with other bits.
        assert cost({"x": x}) < 0.05
        assert 1 < cost({"x": x.add_(1).nan_to_num_()}) < 1.05
        assert cost({"x": x.view(2, -1)}) > 1  # Another layout has no deltas.

    stream.run(main, deltas=True)
