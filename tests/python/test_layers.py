"""The rules of the source tree."""

import re

import pytest

from harness import ROOT

# The manual's table gives the order. The public headers stand alone, and the layers after them
# implement them.
LAYERS = re.findall(r"(?m)^\| `([a-z]+)/` \|", (ROOT / "docs/architecture.md").read_text())
CORE = LAYERS[: LAYERS.index("include")]

OF_TORCH = re.compile(r"(torch|ATen|c10|c10d|caffe2)/")
OF_PYTHON = re.compile(
    r"pybind11/|Python\.h|torch/(python|extension)\.h|torch/csrc/.*(pybind|python)"
)


def breaches(layer, source):
    """What a file of that layer must not include."""
    for delimiter, path in re.findall(r'(?m)^\s*#\s*include\s*(["<])([^">]+)', source):
        folder, is_ours = path.partition("/")[0], (ROOT / "csrc" / path).exists()
        if ".." in path:
            allowed = False
        elif layer == "include":
            allowed = not is_ours
        elif is_ours or delimiter == '"':
            allowed = is_ours and folder in LAYERS[: LAYERS.index(layer) + 1]
        elif OF_PYTHON.match(path):
            allowed = layer == "python"
        else:
            allowed = layer not in CORE or not OF_TORCH.match(path)
        if not allowed:
            yield path


def test_a_layer_includes_only_those_before_it_and_torch_stays_at_the_edge():
    assert {path.name for path in (ROOT / "csrc").iterdir()} == set(LAYERS)
    for layer in LAYERS:
        files = [path for path in (ROOT / "csrc" / layer).rglob("*") if path.is_file()]
        assert files
        for path in files:
            assert list(breaches(layer, path.read_text())) == [], path


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("base", '#include "world/world.h"'),
        ("base", "#  include <world/world.h>"),
        ("base", '#include "base/../world/world.h"'),
        ("base", '#include "../world/world.h"'),
        ("base", '#include "error.h"'),
        ("world", '#include "include/multiworld/errors.h"'),
        ("world", "#include <c10/util/Exception.h>"),
        ("world", '#include "c10/util/Exception.h"'),
        ("world", "#include <Python.h>"),
        ("torch", "#include <torch/csrc/utils/pybind.h>"),
        ("include", '#include "base/error.h"'),
        ("net", '#include "control/session.h"'),
        ("engine", '#include "host/engine.h"'),
    ],
)
def test_a_planted_breach_is_found(layer, line):
    assert len(list(breaches(layer, line))) == 1
