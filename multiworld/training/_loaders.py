"""Makes loaders that are like the program's own."""

from typing import Any

from torch.utils import data

from multiworld.training._sampler import Sampler


def stateful_class(loader: "data.DataLoader[Any]") -> "type[data.DataLoader[Any]] | None":
    """Returns torchdata's `StatefulDataLoader` if this is one, without importing torchdata."""
    return next((c for c in type(loader).__mro__ if c.__name__ == "StatefulDataLoader"), None)


def seed_of(loader: "data.DataLoader[Any]") -> int:
    return 0 if loader.generator is None else loader.generator.initial_seed() % 2**62


def worker_options(loader: "data.DataLoader[Any]") -> dict[str, Any]:
    names = "num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
    return {name: getattr(loader, name) for name in names}


def with_sampler(loader: "data.DataLoader[Any]") -> "data.DataLoader[Any]":
    """Gives a `StatefulDataLoader` with a batch size a `Sampler`, which needs no position."""
    if stateful_class(loader) is None or loader.batch_size is None:
        return loader
    order: Any = loader.sampler
    dataset: Any = loader.dataset
    # torchdata has a `RandomSampler` of its own, which is not derived from torch's.
    shuffle = type(order).__name__ == "RandomSampler" and not order.replacement
    if not (shuffle or type(order) is data.SequentialSampler) or len(order) != len(dataset):
        raise TypeError(
            f"the loader's {type(order).__name__} cannot be shared out: pass shuffle= and no"
            " sampler, or a multiworld.training.Sampler as the batch_sampler"
        )
    sampler = Sampler(
        dataset,
        loader.batch_size,
        shuffle=shuffle,
        seed=seed_of(loader),
        drop_last=loader.drop_last,
    )
    return data.DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
        **worker_options(loader),
    )
