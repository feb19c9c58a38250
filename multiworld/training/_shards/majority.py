"""Compares the members' descriptions of their states, and decides which is the right one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def spec_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def most_common(values: Sequence[Any], are_senior: Sequence[bool] = ()) -> Any:
    """Only senior members count, if there are any, so that newcomers cannot outvote a run.

    In a tie, the first wins. The values are those that come out of JSON.
    """
    senior = [value for value, is_senior in zip(values, are_senior, strict=False) if is_senior]
    counts = Counter(json.dumps(each, sort_keys=True) for each in senior or values)
    return json.loads(counts.most_common(1)[0][0])


def describe_difference(own: Mapping[str, str], expected: Mapping[str, str]) -> str:
    """Names the first entry that differs. There must be one."""
    key = next(key for key in (*own, *expected) if own.get(key) != expected.get(key))
    return f"{key} is {own.get(key, 'missing')} here, but {expected.get(key, 'missing')} there"
