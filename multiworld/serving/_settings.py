"""Checks the arguments from which `serve` and `Client` name and configure their worlds."""

from typing import Any

from multiworld._discovery.settings import pair_settings, service_name
from multiworld._options import Settings


def pipeline_name(name: object) -> str:
    return service_name("a pipeline", name)


def connection_settings(options: dict[str, Any]) -> Settings:
    if "timeout" in options:
        raise TypeError("serve takes no timeout: a call's deadline is set by its Client")
    return pair_settings("a pipeline", options)
