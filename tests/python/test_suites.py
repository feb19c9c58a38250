"""The lists of tests/suites.py, which would silently lose a test that is renamed or moved."""

import pytest

from suites import FOLDER, GPU, QUICK, SUITES, VERSION_BOUND, belongs


@pytest.mark.parametrize("selection", [QUICK, GPU, VERSION_BOUND], ids=["quick", "gpu", "version"])
def test_every_entry_names_a_test(selection):
    for entry in selection.included + selection.excluded:
        path, _, function = entry.partition("::")
        assert (FOLDER / path).exists(), entry
        assert not function or f"\ndef {function}" in (FOLDER / path).read_text(), entry


@pytest.mark.parametrize("is_slow", [False, True])
def test_exactly_one_part_of_test_all_collects_each_file(is_slow):
    for file in FOLDER.rglob("test_*.py"):
        path = file.relative_to(FOLDER)
        name, steps = f"{path}::test_new", [str(path), *(f"{up}/" for up in path.parents[:-1])]
        suites = [suite for suite in ("quick", "long", "gpu") if belongs(suite, name, is_slow)]
        assert len(suites) == 1, name
        assert all(map(SUITES[suites[0]].reaches, steps)), name
