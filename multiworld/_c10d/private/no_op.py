"""Torch's no-op backend. Benchmarks use it to measure torch's own overhead."""

import importlib


def register() -> None:
    """Registers the backend under the name "fake"."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
