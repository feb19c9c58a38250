"""Makes torch safe to use from threads that end."""

import sys
import threading

import torch


def prepare_for_dtensors() -> None:
    """On a CUDA build with no GPU, DTensor has torch install a stand-in for the device.

    Torch 2.11 keeps it in the thread that asked first, and the process crashes in a backward pass
    once that thread has ended. So the main thread asks first.
    """
    affected = torch.__version__ < "2.13" and "torch.distributed.tensor" in sys.modules
    if affected and threading.current_thread() is threading.main_thread():
        torch._C._ensureCUDADeviceGuardSet()
