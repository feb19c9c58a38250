"""What a user is told when an optional library is missing."""

import re

import pytest

from multiworld._extras import require_extra

from harness import ROOT


def test_the_error_names_the_first_missing_module_and_installs_from_a_path():
    with pytest.raises(ImportError) as caught:
        require_extra("things", "json", "no_such_module", "nor_this", needed_by="a Thing")
    assert caught.value.name == "no_such_module"
    assert str(caught.value) == (
        'a Thing needs no_such_module: run `pip install ".[things]"` in a checkout of multiworld'
    )


def test_every_extra_that_the_package_asks_for_exists():
    declared = (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1]
    extras = re.findall(r"^([\w-]+) = ", declared.split("\n[")[0], re.MULTILINE)
    source = "".join(path.read_text() for path in ROOT.glob("multiworld/**/*.py"))
    asked = re.findall(r'require_extra\(\s*"([\w-]+)"', source)
    assert {"etcd", "metrics"} <= set(asked) <= set(extras)


def test_nothing_tells_users_to_install_the_name_from_pypi():
    patterns = "README.md", "docs/*.md", "multiworld/**/*.py", "examples/**/*.py"
    for path in [path for pattern in patterns for path in ROOT.glob(pattern)]:
        found = re.search(r"""pip install (-\S+ )*["']?multiworld\b(?!\S* @)""", path.read_text())
        assert not found, f"{path} installs another project"
