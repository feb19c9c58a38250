import pytest

from multiworld._cli.live import answers, diagnosis

from monitoring.command import Status


@pytest.fixture
def status(cluster, tmp_path, monkeypatch):
    """With these short limits a stalled process may be misjudged, so tests ask until it is not."""
    monkeypatch.setattr(diagnosis, "STUCK_AFTER", 0.2)
    monkeypatch.setattr(answers, "TIMEOUT", 0.5)
    (tmp_path / "store").touch()
    return Status(cluster, f"file://{tmp_path}/store")
