"""The store behind an "etcd://" address. `_core.store` loads this package by name, on demand."""

import torch.distributed as dist

from multiworld._etcd.address import Address, Credentials
from multiworld._extras import require_extra

# Torch's C++ does not keep a store's Python object alive, and goes on calling the store after the
# program has dropped it, for example through a PrefixStore. So no store is ever freed.
_stores: dict[tuple[Address, Credentials], dist.Store] = {}


def open_store(location: str) -> dist.Store:
    """Returns this process's one store for what follows "etcd://". It sends nothing."""
    key = Address.parse(location), Credentials.from_environment()
    if key not in _stores:
        require_extra("etcd", "etcd3gw", needed_by='an "etcd://" store')
        from multiworld._etcd.store import EtcdStore

        key[1].check_files()
        _stores.setdefault(key, EtcdStore(*key))
    return _stores[key]
