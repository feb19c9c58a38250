"""The rules of the source tree."""

import re

from harness import ROOT

LAYERS = [
    "base",
    "io",
    "membership",
    "control",
    "transport",
    "collectives",
    "host",
    "nccl",
    "world",
    "torch",
    "python",
]


def test_a_layer_includes_only_those_before_it_and_torch_stays_at_the_edge():
    files = [path for path in (ROOT / "csrc").glob("*/*") if path.parent.name in LAYERS]
    assert len(files) > 100
    for path in files:
        allowed = LAYERS[: LAYERS.index(path.parent.name) + 1]
        for delimiter, folder in re.findall(r'#include (["<])(\w+)/', path.read_text()):
            if delimiter == '"':
                assert folder in allowed or folder not in LAYERS, f"{path} includes {folder}/"
            elif folder in ("torch", "ATen", "c10", "pybind11"):
                assert "torch" in allowed, f"{path} includes <{folder}/...>"
