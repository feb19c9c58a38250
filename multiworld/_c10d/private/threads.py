"""Works around a crash of torch 2.11 after a thread that used DTensor has ended."""

import sys
import threading

import torch


def prepare_for_dtensors() -> None:
    """Call it on the main thread before starting other threads that may use DTensor.

    On a CUDA build with no GPU, DTensor makes torch install a no-op CUDA device guard. Torch 2.11
    stores that guard in the first thread that needs it, and crashes in a backward pass once that
    thread has ended. The main thread outlives the others, so it installs the guard.
    """
    affected = torch.__version__ < "2.13" and "torch.distributed.tensor" in sys.modules
    if affected and threading.current_thread() is threading.main_thread():
        torch._C._ensureCUDADeviceGuardSet()
