"""Finds out from a few samples whether replicas hold the same data."""

import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import data

from multiworld.integrations._micro_batches import default_order, is_stream, loader_like
from multiworld.training._digest import samples_digest

# Random changes that follow no global seed could make a few samples differ, but hardly five of
# eight that each read the same twice.
_SAMPLES = 8
_MAX_DEPTH = 6  # Of the attributes that are followed in a sample of the program's own class.


class Probe(NamedTuple):
    outline: str  # The number of samples, and the indices of those that were read.
    digests: list[str]  # It is empty if the samples are random, or cannot be compared.

    def agrees_with(self, other: "Probe") -> bool:
        differences = sum(a != b for a, b in zip(self.digests, other.digests, strict=False))
        return self.outline == other.outline and 2 * differences <= _SAMPLES


def probe(loader: "data.DataLoader[Any]", batches: Sequence[Sequence[Any]] | None = None) -> Probe:
    """Reads the start of a stream, or samples from all over `batches` or the loader's own."""
    outline, picked, options = "a stream", None, dict[str, Any]()
    if not is_stream(loader):
        if batches is None:
            is_batched = loader.batch_sampler is not None
            batches = default_order(loader, 0)(0) if is_batched else [range(len(loader))]
        indices = [index for batch in batches for index in batch]
        picked = [indices[len(indices) * n // _SAMPLES] for n in range(_SAMPLES) if indices]
        outline, options = repr((len(indices), picked)), {"batch_sampler": [picked[:1]]}
    try:
        if not loader.num_workers:
            return Probe(outline, _stable_digests(loader.dataset, picked))
        # A dataset may open files when it is first read, and workers must not inherit those.
        options |= {"num_workers": 1, "prefetch_factor": 1, "generator": torch.Generator()}
        read = functools.partial(_digests_in_worker, picked)
        worker = loader_like(loader, collate_fn=read, pin_memory=False, **options)
        return Probe(outline, next(iter(worker)))
    except Exception:  # A bad sample must fail the one replica that needs it, and not all.
        return Probe(outline, [])


def is_outvoted(own: Probe, voters: Sequence[Probe]) -> bool:
    return 2 * sum(map(own.agrees_with, voters)) <= len(voters)


def digest_of(value: Any, depth: int = _MAX_DEPTH) -> str:
    """Returns a digest that is equal in every process. Raises `TypeError` if there is none."""
    try:
        return samples_digest([value])
    except TypeError:
        if not depth:
            raise
    if not isinstance(value, list | tuple):
        fields = value if isinstance(value, Mapping) else vars(value)
        value = [fields[key] for key in sorted(fields, key=str)]
    return samples_digest([digest_of(each, depth - 1) for each in value])


def _digests_in_worker(indices: Sequence[Any] | None, _: object) -> list[str]:
    info = data.get_worker_info()
    assert info
    return _stable_digests(info.dataset, indices)


def _stable_digests(dataset: Any, indices: Sequence[Any] | None) -> list[str]:
    def read() -> list[str]:
        with _fixed_seeds():
            if indices is None:
                first = list(map(digest_of, itertools.islice(dataset, _SAMPLES)))
                return list(itertools.islice(itertools.cycle(first), _SAMPLES))
            return [digest_of(dataset[index]) for index in indices]

    digests = read()
    return digests if digests == read() else []


@contextlib.contextmanager
def _fixed_seeds() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
        torch.default_generator.manual_seed(0)
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        yield
