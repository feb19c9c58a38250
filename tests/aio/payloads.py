"""Makes and compares payloads."""

import math

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint8]


def random_payload(rng, depth=0):
    kind = rng.randrange(7 if depth < 4 else 4)
    if kind == 0:
        shape = [rng.randrange(6) for _ in range(rng.randrange(4))]
        tensor = torch.arange(math.prod(shape)).add(rng.randrange(9)).reshape(shape)
        tensor = tensor.to(rng.choice(DTYPES))
        return tensor.transpose(0, -1) if rng.random() < 0.3 else tensor
    if kind == 1:
        return rng.choice([None, True, False, -0.5, math.inf, 2 + 3j, "", "é\0\ud800", b"\xff"])
    if kind == 2:
        return rng.choice([1, -1]) * 2 ** rng.choice([0, 62, 63, 64, 200]) - (depth & 1)
    if kind == 3:
        return rng.randbytes(rng.choice([1, 480, 500, 5000]))
    items = [random_payload(rng, depth + 1) for _ in range(rng.randrange(4))]
    return [items, tuple(items), dict(zip(["a", 7, (None, 1.5)], items, strict=False))][kind - 4]


def same(left, right):
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return left == right


def nested(levels):
    return [nested(levels - 1)] if levels else None
