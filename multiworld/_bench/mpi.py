"""Finds an MPI, and keeps it to this host. One process can load only one, so a run has one."""

import importlib
import re
import shutil
import sys
from pathlib import Path

# Intel MPI reads the first two, MPICH the third, and Open MPI the rest.
_ONE_HOST = {
    "I_MPI_FABRICS": "shm",
    "I_MPI_HYDRA_IFACE": "lo",
    "HYDRA_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpiexec(prefix: Path | None) -> str | None:
    """The launcher of the MPI that is installed under `prefix`, or else of this Python's."""
    if prefix is not None:
        return shutil.which("mpiexec", path=prefix / "bin")
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def environment(prefix: Path | None, inherited: dict[str, str]) -> dict[str, str]:
    """The variables for mpiexec. With a `prefix`, they make mpi4py load the MPI there."""
    if prefix is None:
        return _ONE_HOST | inherited
    chosen = {"MPI4PY_LIBMPI": str(prefix / "lib"), "I_MPI_ROOT": str(prefix)}
    return _ONE_HOST | inherited | chosen


def describe_library() -> str:
    """The name and version of the MPI that this process has loaded."""
    version: str = importlib.import_module("mpi4py.MPI").Get_library_version()
    return " ".join(re.split(r"[,\n\0]| for ", version)[0].split())
