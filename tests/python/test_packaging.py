"""Installs the package as users do: offline, outside the checkout, beside the torch they have."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import multiworld as mw
from multiworld._build.target import portable_extension_path, stamp
from multiworld._extension import C

from harness import ROOT, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PORTABLE = portable_extension_path(Path(torch.__file__).parent)

RANK = """
import sys, torch, torch.distributed as dist
store = "tcp://127.0.0.1:" + sys.argv[2]
dist.init_process_group("multiworld", store, rank=int(sys.argv[1]), world_size=3)
dist.all_reduce(tensor := torch.ones(1))
print(tensor.item(), sys.modules["multiworld._C"].__file__)
"""


class Environment:
    """A virtual environment that shares this one's packages, except multiworld."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder, self.python = folder, folder / "bin/python"
        self.site = next(folder.glob("lib/*/site-packages"))
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.variables |= {"PIP_NO_INDEX": "1", "TORCH_EXTENSIONS_DIR": str(folder / "cache")}
        # pip builds below TMPDIR. With paths relative to it, every unit is a ccache hit.
        self.variables |= dict.fromkeys(("TMPDIR", "CCACHE_BASEDIR"), str(folder.parent))
        self.variables["PIP_NO_CACHE_DIR"] = "1"

    def share(self, *patterns):
        for pattern in patterns:
            for path in Path(sysconfig.get_path("purelib")).glob(pattern):
                ours = "multiworld" in path.name or path.name.startswith(("pip", "__pycache__"))
                if not ours and not (self.site / path.name).exists():
                    (self.site / path.name).symlink_to(path)

    def share_setuptools(self):
        for old in [*self.site.glob("setuptools*"), *self.site.glob("_distutils_hack")]:
            shutil.rmtree(old)
        self.share("setuptools*", "_distutils_hack", "cmake*", "ninja*")

    def start(self, *arguments, cwd=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [self.python, *map(str, arguments)]
        return subprocess.Popen(command, cwd=cwd or self.folder, env=self.variables, **pipes)

    def run(self, *arguments, cwd=None):
        process = self.start(*arguments, cwd=cwd)
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output

    def run_a_job(self, cwd=None):
        """Runs three ranks. Returns the path of the extension that they loaded, and stderr."""
        port = free_port()
        ranks = [self.start("-c", RANK, rank, port, cwd=cwd) for rank in range(3)]
        outputs, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
        assert len(set(outputs)) == 1, errors
        assert outputs[0].startswith("3.0 "), errors
        return Path(outputs[0].split()[1]), "".join(errors)


@pytest.fixture
def environment(tmp_path):
    made = Environment(tmp_path / "venv")
    made.share_setuptools()
    return made


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "_native", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


def test_a_git_url_builds_for_the_torch_that_is_there(environment, checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], check=True)
    environment.share("*")
    environment.run("-m", "pip", "install", f"git+file://{checkout}")
    environment.run("-m", "pip", "install", "multiworld>=0.2.2")  # Satisfied, with no index.

    extension, errors = environment.run_a_job()
    fitting = stamp(Path(torch.__file__).parent)
    assert extension.parent == environment.site / "multiworld/_native" / fitting
    assert "building" not in errors


def test_after_installing_from_a_checkout_programs_run_inside_it_too(environment, checkout):
    environment.share("*")
    environment.run("-m", "pip", "install", ".", cwd=checkout)
    extension, errors = environment.run_a_job(cwd=checkout)
    assert extension.is_relative_to(checkout)
    assert "building" not in errors


def test_a_wheel_made_without_torch_builds_the_rest_on_first_use(environment, checkout, tmp_path):
    build = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, checkout]
    subprocess.run(build, env=environment.variables, check=True, capture_output=True)
    sdist = tmp_path / f"multiworld-{mw.__version__}.tar.gz"
    environment.run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, sdist)
    environment.share("*")
    environment.run(
        "-m", "pip", "install", next(tmp_path.glob(f"multiworld-{mw.__version__}-*.whl"))
    )

    environment.variables["CXX"] = "no-such-compiler"
    refused = environment.start("-m", "multiworld", "doctor").communicate()[1]
    assert "install a C++20 compiler" in refused
    assert "Traceback" not in refused

    # Optimizing would take most of the test's time.
    environment.variables["CXX"] = """sh -c 'exec c++ "$@" -O0' c++"""
    extension, errors = environment.run_a_job()
    assert extension.is_relative_to(environment.folder / "cache")
    assert errors.count("multiworld: building for torch") == 1
    assert "building" not in environment.run_a_job()[1]


def wheel_of_this_build(environment, checkout, folder):
    """Packages the running extension as `make wheel` does its own, which saves compiling."""
    native = shutil.copytree(
        ROOT / "multiworld/_native", folder / "native", ignore=shutil.ignore_patterns("torch-*")
    )
    (native / PORTABLE).parent.mkdir()
    shutil.copy(C.__file__, native / PORTABLE)
    environment.variables["MULTIWORLD_PREBUILT"] = str(native)
    environment.run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, checkout)
    return next(folder.glob("*.whl"))


@pytest.mark.skipif(PORTABLE is None, reason="wheels serve only PyTorch's own builds")
def test_a_wheel_runs_without_a_compiler(environment, checkout, tmp_path):
    """With WHEEL=dist/NAME.whl this tries the real wheel, and runs the demo too."""
    real = os.environ.get("WHEEL")
    wheel = Path(real).resolve() if real else wheel_of_this_build(environment, checkout, tmp_path)
    environment.share("*")
    environment.variables["PATH"] = str(environment.folder / "bin")
    environment.variables.pop("CXX", None)
    environment.run("-m", "pip", "install", wheel)

    extension, errors = environment.run_a_job()
    assert extension == environment.site / "multiworld/_native" / PORTABLE
    assert "building" not in errors
    # The unbuilt sources in the working directory must not reach the doctor's child processes.
    assert "self-test" in environment.run(
        environment.folder / "bin/multiworld", "doctor", cwd=checkout
    )
    if real:
        assert "rank 1 has been silent" in environment.run(checkout / "examples/demo.py")

    def link(output, source, *options):
        (tmp_path / "source.c").write_text(source)
        command = ["cc", "-shared", "-fPIC", "source.c", *options, "-o", output]
        subprocess.run(command, check=True, cwd=tmp_path)

    def error_of_loading():
        return environment.start("-c", "import multiworld._extension").communicate()[1]

    # A binary that does not fit this torch after all gives way to the build on first use.
    link(extension, "extern int missing; int* address = &missing;")
    assert "install a C++20 compiler" in error_of_loading()

    # This binary is linked against a newer library than the one that it finds when it is loaded.
    library = tmp_path / "library.so"
    for name in ("GLIBCXX_3.4.99", "GLIBCXX_3.4"):
        (tmp_path / name).write_text(name + " { f; };")
    link(library, "void f(void) {}", "-Wl,--version-script=GLIBCXX_3.4.99")
    link(extension, "void f(void); void g(void) { f(); }", library)
    link(library, "void f(void) {}", "-Wl,--version-script=GLIBCXX_3.4")
    assert "compiled for a newer glibc or libstdc++" in error_of_loading()
