"""A transport is one folder of csrc/transport/ and one entry in the registry."""

import re

import pytest

from harness import ROOT

SOURCE = ROOT / "csrc"
REGISTRY = SOURCE / "transport/registry.cc"


@pytest.mark.parametrize("name", sorted(p.name for p in REGISTRY.parent.iterdir() if p.is_dir()))
def test_only_the_registry_names_a_transport(name):
    mention = re.compile(rf'#\s*include\s*["<]transport/{name}/|"{name}"')
    users = [
        path
        for path in SOURCE.rglob("*")
        if path.is_file()
        and REGISTRY.parent / name not in path.parents
        and mention.search(path.read_text())
    ]
    assert users == [REGISTRY]
