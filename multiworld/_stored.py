"""How meshes are pickled. Every release must keep this module's name, and read earlier formats.

`import torch` loads this module to allow `mesh` in `torch.load`, so its imports are deferred.
"""

from typing import Any

MESH_FORMAT = 1


def mesh(version: int, record: dict[str, Any]) -> Any:
    """The mesh that `record` describes, in this process's world of the same name.

    The record has the world's name and size as `world` and `size`, and the root mesh's
    `device_type`, `shape` and `names`. `flattened` maps the name of each flattened dimension to its
    axis. `view` is None for the root, or else this mesh's axes and names. An axis is a tuple of
    (size, stride) pairs over the world's ranks, outermost first.
    """
    if version != MESH_FORMAT:
        raise ValueError(
            f"this mesh was stored in format {version!r}, but this release of multiworld reads"
            f" format {MESH_FORMAT}: upgrade it"
        )
    from multiworld._mesh import restore

    return restore(record, reduce_mesh)


def reduce_mesh(record: dict[str, Any]) -> tuple[Any, ...]:
    """The value of `__reduce__` for the mesh that `record` describes."""
    return mesh, (MESH_FORMAT, record)
