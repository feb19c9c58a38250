from multiworld import _doctor


def findings(capsys):
    return [(line[:15].strip(), line[15:]) for line in capsys.readouterr().out.splitlines()]


def test_a_healthy_machine_with_a_risky_setting(capsys, monkeypatch):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    assert _doctor.main() == 0
    report = findings(capsys)
    assert {"torch", "CUDA", "NCCL", "shared memory"} <= dict(report).keys()
    assert dict(report)["address"].startswith("127.0.0.1, from MULTIWORLD_SOCKET_IFNAME=lo")
    assert any(text.startswith("NCCL_LAUNCH_ORDER_IMPLICIT=1: ") for _, text in report)
    assert ("self-test", "passed: cpu tensors summed over shm, and a death was reported") in report


def test_each_problem_is_named_and_hides_no_other(capsys, monkeypatch):
    monkeypatch.setenv("MULTIWORLD_NCCL_LIBRARY", "/no/such.so")
    monkeypatch.setenv("MULTIWORLD_SOCKET_IFNAME", "nonesuch")
    monkeypatch.setattr(_doctor, "_SELF_TEST_PATIENCE", 0.0)
    assert _doctor.main() == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") >= 3
    for words in ("/no/such.so", "nonesuch", "no result after"):
        assert words in output
