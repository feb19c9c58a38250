"""Each operation twice: as a call of torch.distributed, and as plain arithmetic on all inputs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

REDUCE_FUNCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Operation(NamedTuple):
    """`step` is a `Step`. Sizes count rows, and `inputs` of `result` has a list for each rank."""

    input_rows: Callable  # (step, rank)
    result: Callable  # (step, rank, inputs)
    call: Callable  # (step, rank, inputs, outputs, group=, async_op=), which gives the works
    in_place: bool = False
    reduces: bool = False
    uneven: bool = False  # Whether its blocks may differ in size.


def _reduce(step, tensors):
    total = functools.reduce(REDUCE_FUNCTIONS[step.reduction], tensors)
    return total / step.size if step.reduction == "AVG" else total


def _op(step):
    return getattr(dist.ReduceOp, step.reduction)


def _one(step, rank):
    return [step.rows[0][0]]


def _several(step, rank):
    return step.batch_rows


def _reduced(step, rank, inputs):
    return [_reduce(step, column) for column in zip(*inputs, strict=True)]


def _joined(step, rank, inputs):
    return [torch.cat(column) for column in zip(*inputs, strict=True)]


def _own_blocks(step, rank, inputs):
    return [each.tensor_split(step.size)[rank] for each in _reduced(step, rank, inputs)]


def _coalesced(call):
    def coalesced(step, rank, inputs, outputs, group, async_op):
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for output, tensor in zip(outputs, inputs, strict=True):
                call(step, output, tensor, group)
        return manager if async_op else None

    return coalesced


def _all_to_all_single(step, rank, inputs, outputs, **kwargs):
    splits = [[row[rank] for row in step.rows], step.rows[rank]] if step.is_uneven else []
    return dist.all_to_all_single(*outputs, *inputs, *splits, **kwargs)


def _all_gather_coalesced(step, rank, inputs, outputs, **kwargs):
    count = len(inputs)
    lists = [outputs[at : at + count] for at in range(0, len(outputs), count)]
    return dist.all_gather_coalesced(lists, inputs, **kwargs)


def _sent_rows(step, rank):
    return [message.rows for message in step.messages if message.source == rank]


def _received(step, rank, inputs):
    sent = [iter(each) for each in inputs]
    carried = [(message, next(sent[message.source])) for message in step.messages]
    return [tensor for message, tensor in carried if message.target == rank]


def _transfers(step, rank, inputs, outputs):
    """Yields (is sender, tensor, peer, tag) for each message that involves this rank."""
    inputs, outputs = iter(inputs), iter(outputs)
    for source, target, _, tag in step.messages:
        if rank == source:
            yield True, next(inputs), target, tag
        elif rank == target:
            yield False, next(outputs), source, tag


def _send_and_receive(step, rank, inputs, outputs, group, async_op):
    send, receive = (dist.isend, dist.irecv) if async_op else (dist.send, dist.recv)
    works = [
        send(tensor, group=group, group_dst=peer, tag=tag)
        if sends
        else receive(tensor, group=group, group_src=peer, tag=tag)
        for sends, tensor, peer, tag in _transfers(step, rank, inputs, outputs)
    ]
    return works if async_op else None


def _batch(step, rank, inputs, outputs, group, async_op):
    batch = [
        dist.P2POp(dist.isend if sends else dist.irecv, tensor, group=group, tag=tag, group_peer=to)
        for sends, tensor, to, tag in _transfers(step, rank, inputs, outputs)
    ]
    return dist.batch_isend_irecv(batch) if batch else None


# In the lambdas, s is the step, r the rank, i the inputs and o the outputs.
OPERATIONS = {
    "barrier": Operation(
        lambda s, r: [], lambda s, r, i: [], lambda s, r, i, o, **kwargs: dist.barrier(**kwargs)
    ),
    "broadcast": Operation(
        _one,
        lambda s, r, i: i[s.root],
        lambda s, r, i, o, **kwargs: dist.broadcast(*o, group_src=s.root, **kwargs),
        in_place=True,
    ),
    "all_reduce": Operation(
        _one,
        _reduced,
        lambda s, r, i, o, **kwargs: dist.all_reduce(*o, _op(s), **kwargs),
        in_place=True,
        reduces=True,
    ),
    "reduce": Operation(
        _one,
        lambda s, r, i: _reduced(s, r, i) if r == s.root else i[r],
        lambda s, r, i, o, **kwargs: dist.reduce(*o, op=_op(s), group_dst=s.root, **kwargs),
        in_place=True,
        reduces=True,
    ),
    "all_gather": Operation(
        lambda s, r: [s.rows[0][r]],
        lambda s, r, i: [each[0] for each in i],
        lambda s, r, i, o, **kwargs: dist.all_gather(o, *i, **kwargs),
        uneven=True,
    ),
    "all_gather_into_tensor": Operation(
        _one, _joined, lambda s, r, i, o, **kwargs: dist.all_gather_into_tensor(*o, *i, **kwargs)
    ),
    "gather": Operation(
        _one,
        lambda s, r, i: [each[0] for each in i if r == s.root],
        lambda s, r, i, o, **kwargs: dist.gather(*i, o or None, group_dst=s.root, **kwargs),
    ),
    "scatter": Operation(
        lambda s, r: s.rows[0] if r == s.root else [],
        lambda s, r, i: [i[s.root][r]],
        lambda s, r, i, o, **kwargs: dist.scatter(*o, i or None, group_src=s.root, **kwargs),
    ),
    "reduce_scatter": Operation(
        lambda s, r: s.rows[0],
        lambda s, r, i: [_reduced(s, r, i)[r]],
        lambda s, r, i, o, **kwargs: dist.reduce_scatter(*o, i, _op(s), **kwargs),
        reduces=True,
        uneven=True,
    ),
    "reduce_scatter_tensor": Operation(
        lambda s, r: [sum(s.rows[0])],
        _own_blocks,
        lambda s, r, i, o, **kwargs: dist.reduce_scatter_tensor(*o, *i, _op(s), **kwargs),
        reduces=True,
    ),
    "all_to_all": Operation(
        lambda s, r: s.rows[r],
        lambda s, r, i: [each[r] for each in i],
        lambda s, r, i, o, **kwargs: dist.all_to_all(o, i, **kwargs),
        uneven=True,
    ),
    "all_to_all_single": Operation(
        lambda s, r: [sum(s.rows[r])],
        lambda s, r, i: [torch.cat([i[p][0].split(s.rows[p])[r] for p in range(s.size)])],
        _all_to_all_single,
        uneven=True,
    ),
    "all_reduce_coalesced": Operation(
        _several,
        _reduced,
        lambda s, r, i, o, **kwargs: dist.all_reduce_coalesced(o, _op(s), **kwargs),
        in_place=True,
        reduces=True,
    ),
    "all_gather_coalesced": Operation(
        _several, lambda s, r, i: [tensor for each in i for tensor in each], _all_gather_coalesced
    ),
    "coalesced all_reduce": Operation(
        _several,
        _reduced,
        _coalesced(lambda s, o, i, group: dist.all_reduce(o, _op(s), group)),
        in_place=True,
        reduces=True,
    ),
    "coalesced all_gather": Operation(
        _several,
        _joined,
        _coalesced(lambda s, o, i, group: dist.all_gather_into_tensor(o, i, group)),
    ),
    "coalesced reduce_scatter": Operation(
        lambda s, r: [rows * s.size for rows in s.batch_rows],
        _own_blocks,
        _coalesced(lambda s, o, i, group: dist.reduce_scatter_tensor(o, i, _op(s), group)),
        reduces=True,
    ),
    "send and recv": Operation(_sent_rows, _received, _send_and_receive),
    "batch_isend_irecv": Operation(_sent_rows, _received, _batch),
}
