"""What a world takes from torch's `ProcessGroupNCCL.Options` and from its NCCL variables."""

import dataclasses
import os
from typing import Any

import torch
import torch.distributed as dist

from multiworld._checks import choice, integer

UNSET = -(2**31)  # NCCL's marker for a field that keeps its default.

_TRUE = ("1", "y", "yes", "t", "true")
_FALSE = ("0", "n", "no", "f", "false")
_LIMITS = {"cga_cluster_size": (0, 8), "min_ctas": (1, 65536), "max_ctas": (1, 65536)}
_SUPPORTED = ("blocking", "net_name", *_LIMITS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NcclSettings:
    high_priority: bool
    blocking: bool
    cga_cluster_size: int
    min_ctas: int
    max_ctas: int
    net_name: str
    relays: bool  # Whether NCCL may send through a third rank's process (PXN).
    blocking_wait: bool
    timing: bool
    dump_on_break: bool
    ignored: tuple[str, ...]  # The user's settings that this backend does not support.

    @staticmethod
    def of(options: Any) -> "NcclSettings":
        """`options` is a `ProcessGroupNCCL.Options`, or None."""
        if options is not None and not is_nccl_options(options):
            raise TypeError(f"nccl must be a ProcessGroupNCCL.Options, not {options!r}")
        given = {} if options is None else _fields_set_in(options.config)
        tuning = {
            name: integer(f"config.{name}", given[name], lowest=lowest, highest=highest)
            if name in given
            else UNSET
            for name, (lowest, highest) in _LIMITS.items()
        }
        if "max_ctas" in given and tuning["min_ctas"] > tuning["max_ctas"]:
            raise ValueError(
                f"config.min_ctas must not exceed config.max_ctas, which is {given['max_ctas']}"
            )
        ignored = [f"config.{name}" for name in given if name not in _SUPPORTED]
        if _is_on("TORCH_NCCL_NAN_CHECK"):
            ignored.append("TORCH_NCCL_NAN_CHECK")
        return NcclSettings(
            high_priority=_is_on("TORCH_NCCL_HIGH_PRIORITY")
            or (options is not None and options.is_high_priority_stream),
            blocking=_is_blocking(given.get("blocking")),
            net_name=given.get("net_name", ""),
            relays=_text("NCCL_PXN_DISABLE") != "1" and _text("NCCL_P2P_PXN_LEVEL") != "0",
            blocking_wait=_is_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"),
            timing=_is_on("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"),
            dump_on_break=_is_on("TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_ON_TIMEOUT"),
            ignored=tuple(ignored),
            **tuning,
        )


def is_nccl_options(value: object) -> bool:
    return dist.is_nccl_available() and isinstance(value, dist.ProcessGroupNCCL.Options)


def _fields_set_in(config: Any) -> dict[str, Any]:
    """The fields are discovered, since they differ between torch releases."""
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, int | str) and value != UNSET
    }


def _is_blocking(configured: int | None) -> bool:
    if (forced := _text("NCCL_COMM_BLOCKING")) in ("0", "1"):  # NCCL lets it overrule any config.
        return forced == "1"
    if configured is None:
        return not _is_on("TORCH_NCCL_USE_COMM_NONBLOCKING")
    return bool(integer("config.blocking", configured, lowest=0, highest=1))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _is_on(*variables: str) -> bool:
    """The first variable that is set decides, as in torch. Without a GPU, all are ignored."""
    for variable in filter(_text, variables):
        if torch.cuda.device_count() > 0:
            return choice(variable, _text(variable), _TRUE + _FALSE) in _TRUE
    return False
