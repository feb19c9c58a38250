"""Creates the world behind a group of `init_process_group` or `new_group`."""

import dataclasses
import uuid
from typing import Any

import torch.distributed as dist

from multiworld._c10d.groups import Backend, TorchGroup, is_default_overridden
from multiworld._c10d.private import tables
from multiworld._core import hooks, registry  # noqa: F401 (importing hooks installs them)
from multiworld._core.creation import create
from multiworld._nccl_settings import is_nccl_options
from multiworld._options import Options, Settings, is_given, keywords_of

_DEFAULT_WORLD = "default_pg"


def create_backend(group: Any, options: object) -> Backend:
    """`group` is torch's description of the group that it is making."""
    if options is not None and type(options).__module__ == "builtins":
        raise TypeError(
            "pg_options must be a multiworld.Options, or another backend's options, not"
            f" {type(options).__name__}"
        )
    if not (isinstance(options, Options) or is_nccl_options(options)):
        options = None  # Torch passes one object to all of a group's backends: this is another's.
    if is_default_overridden():
        raise ValueError(tables.NO_SUBGROUPS)
    name = f"pg:{group.group_id}" if dist.is_initialized() else _DEFAULT_WORLD
    given = keywords_of(options) if isinstance(options, Options) else {"nccl": options}
    settings = dataclasses.replace(Settings.of(given, group.timeout), drop_in=True)
    if parent := registry.find(_DEFAULT_WORLD):
        settings = _subgroup_settings(parent.settings, settings, options)
    rank, size, store = group.group_rank, group.group_size, group.store
    is_reconfigurable = getattr(group, "enable_reconfigure", False)
    if is_reconfigurable:  # Each member starts alone, until `reconfigure` names its peers.
        rank, size, store = 0, 1, dist.PrefixStore(uuid.uuid4().hex, store)
        settings = dataclasses.replace(settings, min_size=1)
    world = create(
        name,
        rank,
        size,
        store,
        settings,
        make_group=lambda backend: TorchGroup(backend, group.group_id),
        global_ranks=group.global_ranks_in_group,
    )
    if is_reconfigurable:
        world.core.abort(b"the group has no members until it is reconfigured")
    return world.group.backend


def _subgroup_settings(parent: Settings, own: Settings, options: object) -> Settings:
    """A subgroup inherits from the default group. With options, only the secret and the label."""
    if not isinstance(options, Options):
        nccl = parent.nccl if options is None else own.nccl
        return dataclasses.replace(
            parent, timeout=own.timeout, join_timeout=own.join_timeout, min_size=1, nccl=nccl
        )
    if not is_given(options.min_size):  # MULTIWORLD_MIN_SIZE is meant for the default group.
        own = dataclasses.replace(own, min_size=1)
    if options.label is None and parent.label:
        own = dataclasses.replace(own, label=parent.label)
    if options.secret is None and parent.secret:
        return dataclasses.replace(own, secret=parent.secret)
    return own
