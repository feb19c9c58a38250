"""Replaces torch's CUDA kernels as soon as torch has been imported. Python runs this at start."""

import importlib.machinery
import importlib.util
import os
import sys


def _override_kernels(torch):
    import ctypes
    from pathlib import Path

    libraries = Path(os.environ["VIRTUAL_GPU_LIBRARIES"])
    expected = Path((libraries / "torch").read_text())
    if Path(torch.__file__).parent.resolve() == expected:
        ctypes.CDLL(str(libraries / "libvirtual_gpu_kernels.so")).virtualGpuOverrideKernels()
    elif torch.version.cuda:
        raise ImportError(
            f"the virtual GPU was built for the torch at {expected}, not for {torch.__file__}. "
            "Put this Python first on the path of tests/virtual_gpu/run."
        )


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_override(module):
                execute(module)
                _override_kernels(module)

            spec.loader.exec_module = execute_and_override
        return spec


def _run_hidden_sitecustomize():
    """This file hides the one that the installation may have."""
    here = os.path.dirname(__file__)
    others = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.origin and os.path.basename(spec.origin) == "sitecustomize.py":
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "VIRTUAL_GPU_LIBRARIES" in os.environ:
    sys.meta_path.insert(0, _TorchFinder)
# The hidden file may be this one from another checkout, which must not run this one in turn.
if sys.modules[__name__].__file__ == __file__:
    _run_hidden_sitecustomize()
