"""Warns about a torch release that has not been tested, and avoids a crash of torch 2.11."""

import sys
import threading
import warnings

import torch
from torch.torch_version import TorchVersion

_OLDEST_TESTED, _NEWEST_TESTED = "2.11", "2.14"

_checked = threading.Lock()  # The first check acquires it, and nothing releases it.


def warn_if_untested() -> None:
    """Warns at most once per process. A patch release or nightly counts as its minor release."""
    if not _checked.acquire(blocking=False):
        return
    release = TorchVersion(".".join(torch.__version__.split(".")[:2]))
    if not _OLDEST_TESTED <= release <= _NEWEST_TESTED:
        warnings.warn(
            f"multiworld is tested with torch {_OLDEST_TESTED} to {_NEWEST_TESTED}, not with"
            f" {torch.__version__}. Its groups, meshes, checkpoints and elastic training rely on"
            " torch's internals, which may have changed. Use a tested torch, upgrade multiworld,"
            " or check this torch with `pytest tests/python/test_torch_canaries.py` in"
            " multiworld's source tree.",
            stacklevel=1,
        )


def prepare_for_dtensors() -> None:
    """Call it on the main thread before starting other threads that may use DTensor.

    On a CUDA build with no GPU, DTensor makes torch install a no-op CUDA device guard. Torch 2.11
    stores that guard in the first thread that needs it, and crashes in a backward pass once that
    thread has ended. The main thread outlives the others, so it installs the guard.
    """
    affected = torch.__version__ < "2.13" and "torch.distributed.tensor" in sys.modules
    if affected and threading.current_thread() is threading.main_thread():
        torch._C._ensureCUDADeviceGuardSet()
