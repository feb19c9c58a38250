"""What keeps the wheel portable. Building it takes minutes, so only its parts are tried here."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from multiworld._build.target import extension_path, portable_extension_path
from multiworld._extension import C

from harness import ROOT

sys.path.append(str(ROOT / ".ci"))
from release import audit, toolchain, torches

TORCH = Path(torch.__file__).parent

# Newer headers turn old calls into these, and the headers of glibc 2.28 do not.
CHOSEN_BY_HEADERS = re.compile(
    r"[fl]?stat(at)?(64)?|__isoc23_\w+|__libc_single_threaded|pthread_cond_clockwait"
)

TIMED_WAIT = """
#include <chrono>
#include <condition_variable>
#include <cstdio>

int main() {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable condition;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(20);
  const bool timedOut = condition.wait_until(lock, deadline) == std::cv_status::timeout;
  std::printf("%d %d", timedOut, multiworldGlibcClockWait != nullptr);
}
"""


def versioned_symbols(path, which):
    listing = subprocess.check_output(["nm", "--dynamic", which, path], text=True)
    found = re.findall(r"(\w+)@+GLIBC_([\d.]+)", listing)
    return [(name, tuple(map(int, version.split(".")))) for name, version in found]


def loaded(name):
    ctypes.CDLL(name)
    return re.search(rf"/\S+/{name.split('.')[0]}[-.]\S*", Path("/proc/self/maps").read_text())[0]


def fake_torch(folder, version, commit="0123456789"):
    (folder / "version.py").write_text(f"__version__ = {version!r}\ngit_version = {commit!r}\n")
    return folder


def test_the_extension_calls_nothing_that_the_oldest_glibc_lacks():
    exported = [
        symbol
        for name in ("libc.so.6", "libm.so.6")
        for symbol in versioned_symbols(loaded(name), "--defined-only")
    ]
    # glibc gives a function a second version when it moves or changes, and keeps the first.
    old = {name for name, version in exported if version <= (2, 28)}
    called = versioned_symbols(C.__file__, "--undefined-only")
    assert len(called) > 50
    new = {name for name, version in called if version > (2, 28) and name not in old}
    assert not {name for name in new if not CHOSEN_BY_HEADERS.fullmatch(name)}


def test_only_pytorchs_cpu_and_cuda_builds_of_one_commit_share_a_binary(tmp_path):
    def path(*release):
        return portable_extension_path(fake_torch(tmp_path, *release))

    assert path("2.13.0+cpu") == path("2.13.0+cu130") == path("2.13.0+cu126") is not None
    assert path("2.13.0+cpu") != extension_path(tmp_path)
    assert path("2.13.0+cpu") not in (path("2.13.1+cpu"), path("2.13.0+cpu", "abcdef0123"))
    for other in ("2.13.0", "2.13.0+rocm7.1", "2.13.0+xpu", "2.13.0a0+git0123", "2.13.0+cu130.own"):
        assert path(other) is None


def test_the_wheel_serves_every_tested_release():
    source = (ROOT / "multiworld/_c10d/private/versions.py").read_text()
    oldest, newest = map(int, re.search(r'_TESTED = "2\.(\d+)", "2\.(\d+)"', source).groups())
    served = {int(release.split(".")[1]) for release in torches.RELEASES}
    assert served == set(range(oldest, newest + 1))
    workflow = (ROOT / ".github/workflows/release.yml").read_text()
    assert f"torch: {list(torches.RELEASES)}".replace("'", '"') in workflow


def test_a_binary_that_needs_more_than_torch_is_refused():
    small, large = TORCH / "lib/libc10.so", TORCH / "lib/libtorch_cpu.so"
    assert audit.required_versions([small, large])["GLIBC"] <= (2, 28)
    audit.check_needs_no_more(small, [small, large])
    with pytest.raises(SystemExit, match=r"libtorch_cpu.so needs .*GLIBC_2\.2\d"):
        audit.check_needs_no_more(large, [small])


def test_a_private_copy_of_the_standard_librarys_state_is_refused():
    def link_map(*sections):
        lines = [
            f" {name}\n   0x0000 {size} /lib/libstdc++_additions.a({member}.o)"
            for name, size, member in sections
        ]
        return "\n".join(["Linker script and memory map", *lines])

    harmless = [
        (".text.f", "0x10", "eh_ptr"),
        (".bss", "0x0", "eh_ptr"),
        (".bss.flag", "0x1", "futex"),
    ]
    toolchain.check_no_private_state(link_map(*harmless, (".data.rel.ro.vtable", "0x28", "fs_dir")))
    stateful = [(".data.rel.handler", "0x8", "eh_term_handler"), (".tbss.x", "0x10", "eh_globals")]
    with pytest.raises(SystemExit, match="state in eh_globals, eh_term_handler, which"):
        toolchain.check_no_private_state(link_map(*harmless, *stateful))


@pytest.mark.parametrize("function", ["pthread_cond_clockwait", "a_function_that_glibc_lacks"])
def test_timed_waits_end_on_time_with_and_without_glibcs_function(tmp_path, function):
    header = (ROOT / ".ci/release/monotonic_waits.h").read_text()
    header = header.replace("!__GLIBC_PREREQ(2, 30)", "1").replace("#pragma once", "")
    (tmp_path / "wait.cc").write_text(
        header.replace('asm("pthread_cond_clockwait")', f'asm("{function}")') + TIMED_WAIT
    )
    subprocess.run(["c++", "-fPIC", "-pthread", "wait.cc"], cwd=tmp_path, check=True)
    exists = hasattr(ctypes.CDLL(None), function)
    assert subprocess.check_output(tmp_path / "a.out", text=True, timeout=60) == f"1 {exists:d}"
