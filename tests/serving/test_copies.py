"""Payloads whose owners change them while they wait to be sent."""

import asyncio

import numpy as np
import pytest
import torch

from multiworld._codec.payload import Snapshot

from harness import Flags


def test_a_function_may_reuse_all_that_it_returned(pipeline):
    """The second stage is full, so results wait in the first while it runs the later requests."""
    pipeline.stages = 2
    pipeline.store = pipeline.cluster.start_store()
    last_ran, buffer, history, raw = Flags(), torch.zeros(2), [], bytearray(1)

    def first(number):
        history.append(number)
        raw[0] = number
        if number == 3:
            last_ran.set()
        return buffer.fill_(number)[1:], history, raw

    def second(payload):
        last_ran.wait()
        return payload

    pipeline.add(0, first)
    pipeline.add(1, second, max_pending=1)

    async def main(client):
        answers = await asyncio.gather(*map(client.call, range(4)))
        return [(tensor.item(), *rest) for tensor, *rest in answers]

    assert pipeline.run(main) == [(n, list(range(n + 1)), bytes([n])) for n in range(4)]


def test_a_caller_may_change_a_request_once_the_call_has_begun(pipeline):
    pipeline.store = pipeline.cluster.start_store()
    worker = pipeline.add(0, lambda request: (request["x"].item(), request["n"]), held=True)

    async def main(client):
        request, calls = {"x": torch.zeros(1)}, []
        for number in range(3):
            request["x"].fill_(number)
            request["n"] = number
            calls.append(asyncio.create_task(client.call(request)))
            await asyncio.sleep(0)
        with pytest.raises(TypeError, match="cannot hold a set"):  # Even without a replica.
            await client.call({1})
        worker.release()
        return await asyncio.gather(*calls)

    assert pipeline.run(main) == [(0, 0), (1, 1), (2, 2)]


def test_a_pipeline_copies_no_tensor_that_it_alone_holds(pipeline, monkeypatch):
    def refuse_to_copy(snapshot):
        before = [tensor.data_ptr() for tensor in snapshot.tensors]
        copy_shared_tensors(snapshot)
        assert [tensor.data_ptr() for tensor in snapshot.tensors] == before

    copy_shared_tensors = Snapshot.copy_shared_tensors
    monkeypatch.setattr(Snapshot, "copy_shared_tensors", refuse_to_copy)
    pipeline.stages = 2
    pipeline.store = pipeline.cluster.start_store()
    pipeline.add(0, lambda tensor: tensor)
    pipeline.add(1, torch.nn.Linear(2, 3))

    async def main(client):
        return (await client.call(torch.ones(2))).shape

    assert pipeline.run(main) == (3,)


# Each function returns a tensor to send, and another object that can change the tensor's memory.
HELD = {
    "itself": lambda x: (x, x),
    "base": lambda x: (x[1:], x),
    "view": lambda x: (x, x[1:]),
    "detached": lambda x: (x, x.detach()),
    "parameter": lambda x: (x, torch.nn.Parameter(x)),
    "storage": lambda x: (x, x.untyped_storage()),
    "as numpy": lambda x: (x, x.numpy()),
    "from numpy": lambda _: (torch.from_numpy(array := np.ones(4)), array),
    "shared memory": lambda x: (x.share_memory_(), None),
    "bits": lambda x: (x.view(torch.bits16), x),
}
FRESH = {
    "plain": lambda x: [x],
    "twice": lambda x: [x, x],
    "chunks": lambda x: x.chunk(2),
    "saved for backward": lambda x: [x.requires_grad_().exp()],
}


def copied(make):
    snapshot = Snapshot(make())
    before = [tensor.data_ptr() for tensor in snapshot.tensors]
    snapshot.copy_shared_tensors()
    return {tensor.data_ptr() not in before for tensor in snapshot.tensors}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_is_copied_only_if_something_else_can_reach_its_memory(mode):
    kept = []

    def held(case):
        sent, other = case(torch.ones(4))
        kept.append(other)
        return sent

    with mode():
        for name, case in HELD.items():
            assert copied(lambda case=case: held(case)) == {True}, name
        for name, case in FRESH.items():
            assert copied(lambda case=case: case(torch.ones(4))) == {False}, name
