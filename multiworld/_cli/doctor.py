"""`multiworld doctor`: reports this machine's set-up, and tests a two-process world on it."""

import functools
import ipaddress
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import torch

import multiworld
from multiworld._core.store import join_address
from multiworld._extension import C
from multiworld._network_settings import NetworkSettings
from multiworld._options import VARIABLES, Options
from multiworld._subprocesses import module_command

_SELF_TEST_TIMEOUT = 120.0
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"

# Each entry is an environment variable, its harmful values, and their effect.
_HAZARDS = [
    ("NCCL_LAUNCH_ORDER_IMPLICIT", {"1"}, "a stuck world holds up the kernels of all the others"),
    ("CUDA_LAUNCH_BLOCKING", {"1"}, "a call blocks until its peers have made theirs"),
    (_CONNECTIONS, {"1", "2", "3", "4"}, "worlds queue behind a stuck one; set it to 32"),
    ("NCCL_CUMEM_HOST_ENABLE", {"0"}, "a frozen member on this host can stall a teardown"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", {"1"}, "freeing any tensor waits for every world's kernels"),
]


def main() -> int:
    """Prints the report. Returns 1 if a check failed. Warnings do not count as failures."""
    healthy = True
    for subject, check in _checks():
        try:
            result = check()
        except (OSError, RuntimeError, ValueError) as error:
            healthy, result = False, f"FAILED: {error}"
        print(f"{subject:<15}{result}", flush=True)
    return 0 if healthy else 1


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    yield "multiworld", lambda: multiworld.__version__
    yield "torch", lambda: f"{torch.__version__}, Python {sys.version.split()[0]}"
    yield "CUDA", _cuda
    yield "NCCL", _nccl
    yield "shared memory", _shared_memory
    yield "address", _address
    yield "settings", _settings
    for text in _warnings():
        yield "warning", functools.partial(str, text)
    for kind in _self_tests():
        yield "self-test", functools.partial(_self_test, kind)


def _cuda() -> str:
    if torch.version.cuda is None:
        return "none: this torch is built without it, so worlds move CPU tensors only"
    count = torch.cuda.device_count()
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(count))
    return f"{torch.version.cuda} from {C.load_cuda('')}; GPUs: {names or 'none'}"


def _nccl() -> str:
    if torch.version.cuda is None and not os.environ.get("MULTIWORLD_NCCL_LIBRARY"):
        return "none, and none is needed without CUDA"
    path, version = C.load_nccl()
    return f"{version} from {path}"


def _shared_memory() -> str:
    memfd = "memfd works"
    if problem := C.shared_memory_problem():
        memfd = f"memfd is refused ({problem}), so members on one host use TCP"
    if not os.path.isdir("/dev/shm"):
        return f"{memfd}; /dev/shm, which NCCL needs, is missing"
    free = shutil.disk_usage("/dev/shm").free >> 20
    return f"{memfd}; /dev/shm, which only NCCL uses, has {free} MiB free"


def _address() -> str:
    network = NetworkSettings.from_environment()
    host = os.environ.get("MASTER_ADDR", "").strip().strip("[]")
    try:
        ip, source, advertised = C.choose_address(network, [host] if host else [])
    except multiworld.JoinError as error:  # Doctor does not wait for what may come late.
        raise ValueError(str(error).removeprefix("the join timed out; ")) from None
    clauses = [f"{ip}, from {source}"]
    if not host and "=" not in source and not network.advertise[0]:
        clauses.append("with a TCP store, from the route to it")
    if (first := network.ports[0]) != 0:
        clauses.append(f"the first free port of {first} to {network.ports[1]}")
    if network.advertise[0]:
        port = network.advertise[1]
        clauses.append(f"peers are given {join_address(advertised, port) if port else advertised}")
    if ipaddress.ip_address(advertised).is_loopback:
        clauses.append("other hosts cannot reach it")
    return "; ".join(clauses)


def _settings() -> str:
    Options()  # Raises if an environment variable has an invalid value.
    given = {name: text for name in VARIABLES if (text := os.environ.get(name, "").strip())}
    if "MULTIWORLD_SECRET" in given:
        given["MULTIWORLD_SECRET"] = "(hidden)"
    return ", ".join(f"{name}={text}" for name, text in given.items()) or "the defaults"


def unknown_variables() -> Iterator[str]:
    for name in sorted(os.environ):
        if name.upper().startswith("MULTIWORLD_") and name not in VARIABLES:
            yield f"{name!r} has no effect; the valid ones are {', '.join(VARIABLES)}"


def _warnings() -> Iterator[str]:
    yield from unknown_variables()
    for variable, harmful, effect in _HAZARDS:
        if (value := os.environ.get(variable, "").strip()) in harmful:
            yield f"{variable}={value}: {effect}"
    if torch.cuda.device_count() == 0:
        return
    if _CONNECTIONS not in os.environ:
        yield f"{_CONNECTIONS} is not set: with 8 queues, worlds may share one; set it to 32"
    if os.environ.get("CUDA_MODULE_LOADING") != "EAGER":
        yield (
            "CUDA_MODULE_LOADING is not EAGER: the first use of a kernel can wait for another"
            " world's pending receive; warm up first, or set it"
        )
    if torch.cuda.device_count() > 2 and os.environ.get("NCCL_NVLS_ENABLE", "").strip() != "0":
        yield (
            "NCCL_NVLS_ENABLE is not 0: with NVSwitch each world takes some of 128 multicast slots,"
            " and once they run out a new one fails or hangs; set it to 0 if you use many worlds"
        )


def _self_tests() -> list[str]:
    gpus = torch.cuda.device_count()
    return ["cpu"] if gpus == 0 else ["cpu", "host" if gpus == 1 else "nccl"]


def _self_test(kind: str) -> str:
    # The user's MULTIWORLD_* settings are dropped, since they may name other machines.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "MULTIWORLD_NCCL_LIBRARY" or not name.startswith("MULTIWORLD_")
    } | {"MULTIWORLD_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        store = f"file://{folder}/store"
        command = [*module_command("multiworld._cli.self_test"), kind, store]
        survivor, victim = (
            subprocess.Popen(
                [*command, rank], env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
            )
            for rank in "01"
        )
        with survivor, victim:
            try:
                report = survivor.communicate(timeout=_SELF_TEST_TIMEOUT)[0]
            except subprocess.TimeoutExpired:
                report = ""
                errors.write(f"no result after {_SELF_TEST_TIMEOUT:.0f} s")
            finally:
                survivor.kill()
                victim.kill()
        if survivor.returncode != 0 or not report:
            errors.seek(0)
            raise RuntimeError(f"{kind}:\n{errors.read()[-2000:]}")
    return report.splitlines()[-1]
