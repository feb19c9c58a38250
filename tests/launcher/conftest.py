import pytest

import multiworld._launcher.main  # noqa: F401 (loaded once here, not in every forked launcher)

from launcher.launchers import FOLDER, Launcher


@pytest.fixture
def launch(cluster, tmp_path):
    """Starts a launcher of puppets, or of `script`, which is then a list of words.

    Processes that use torch start far sooner with `forks`.
    """
    launchers = []

    def start(*flags, name="a", first="", script=None, stdout=None, forks=False, **environment):
        words = *flags, *(script or (FOLDER / "puppet.py", tmp_path, first))
        launchers.append(Launcher(cluster, tmp_path, name, words, environment, stdout, forks))
        return launchers[-1]

    yield start
    for launcher in launchers:  # Pytest shows it if the test has failed.
        print(launcher.stderr[-20_000:])


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("multiworld._launcher.restarts._MAX_BACKOFF", 0)
