"""Downloads the headers and libraries of the torch releases that the wheel serves."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1")

# The extension links against these. They are torch's to provide, so the wheel holds no copies.
LIBRARIES = ("libc10.so", "libshm.so", "libtorch_cpu.so", "libtorch_python.so")

_NEEDED = ("torch/include/", "torch/version.py", *(f"torch/lib/{name}" for name in LIBRARIES))


def fetch_torch(release: str, work: Path) -> Path:
    """Returns a folder with as much of that release as a build needs. It is downloaded once."""
    folder = work / f"torch-{release}-{sys.implementation.cache_tag}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            download = ["download", "--quiet", "--no-deps", "--dest", scratch, f"torch=={release}"]
            if subprocess.run([sys.executable, "-m", "pip", *download]).returncode != 0:
                raise SystemExit(
                    f"Cannot download torch {release} for this Python. TORCHES chooses releases."
                )
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(_NEEDED)])
            Path(scratch, "torch").rename(folder)
    return folder
