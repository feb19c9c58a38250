"""Our declarations of NCCL and CUDA, against NVIDIA's own headers and libraries."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch

from multiworld._extension import C

from harness import ROOT, run_program


@pytest.fixture(params=["cu12", "cu13"])
def wheels(request):
    folder = ROOT / "build" / "wheels" / request.param
    if not (folder / "pins").exists():
        pytest.skip(f"the {request.param} wheels are absent: run third_party/install_nccl.sh")
    return folder


def test_the_declarations_match_the_headers(wheels):
    includes = [f"-isystem{folder}" for folder in wheels.glob("nvidia/*/include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}"]
    source = Path(__file__).with_name("declarations.cc")
    done = run_program(*command, *includes, source)
    assert done.returncode == 0, done.stderr


def test_every_symbol_resolves_in_the_libraries_that_are_loaded(cluster, wheels):
    [nccl] = wheels.glob("nvidia/*/lib/libnccl.so.2")
    [cudart] = wheels.glob("nvidia/*/lib/libcudart.so.1?")
    [pinned] = re.findall(r"nccl-cu\d+==(.*)", (wheels / "pins").read_text())

    def main():
        if torch.version.cuda:  # Torch has loaded its own, which would be found first.
            os.environ["MULTIWORLD_NCCL_LIBRARY"] = str(nccl)
            return C.load_nccl(), C.load_cuda(str(cudart))
        with pytest.raises(RuntimeError, match=r"torch has not loaded libnccl.*nvidia-nccl-cu12"):
            C.load_nccl()
        ctypes.CDLL(nccl)
        ctypes.CDLL(cudart)
        return C.load_nccl(), C.load_cuda("")

    assert cluster.start(main).result() == ((str(nccl), pinned), str(cudart))
