"""Torch's backend that does nothing, which shows what torch's own layers cost."""

import importlib


def register() -> None:
    """Makes "fake" a backend name."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
