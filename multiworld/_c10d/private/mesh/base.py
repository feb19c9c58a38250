"""The base of our meshes, and the conversion between axes and torch's mesh layouts."""

from typing import Any

import torch
from torch.distributed import _mesh_layout
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.private.mesh.layout import Axes

Names = tuple[str, ...] | None


def torch_layout_of(axes: Axes) -> Any:
    module: Any = _mesh_layout
    pairs = [tuple(zip(*axis or [(1, 1)], strict=True)) for axis in axes]
    if hasattr(module, "_FlatLayout"):
        return module._MeshLayout([module._FlatLayout(*pair) for pair in pairs])
    # Before 2.13, torch takes integers instead of tuples for a dimension that has one stride.
    sizes, strides = (
        [each[0] if len(each) == 1 else each for each in side] for side in zip(*pairs, strict=True)
    )
    return module._MeshLayout(tuple(sizes), tuple(strides))


def axes_of(torch_layout: Any) -> Axes:
    return tuple(tuple(torch_layout[i].sizes_and_strides) for i in range(len(torch_layout)))


class CustomMesh(DeviceMesh):
    """A DeviceMesh that creates no process groups, and that chooses which meshes it equals.

    Torch caches sharding decisions and compiled graphs by mesh equality, which ignores groups. It
    does compare `rank_ids` and `cache_key`, so those must distinguish meshes with different groups.
    FSDP2 concatenates only meshes with equal `rank_ids`.
    """

    def __init__(
        self,
        device_type: str,
        axes: Axes,
        names: Names,
        root: DeviceMesh | None,
        rank_map: torch.Tensor,
        rank_ids: tuple[int, ...],
        cache_key: Any,
    ) -> None:
        torch_layout = torch_layout_of(axes)
        self._axes = axes_of(torch_layout)
        super().__init__(
            device_type,
            mesh_dim_names=names,
            _init_backend=False,
            _rank=self.get_rank(),
            _layout=torch_layout,
            _rank_map=rank_map,
            _root_mesh=root,
        )
        self._flatten_rank_map, self._thread_id = rank_ids, cache_key

    def _dim_index(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"a mesh of {self.ndim} dimensions needs mesh_dim")
        return self._get_mesh_dim_by_name(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0

    def __deepcopy__(self, memo: object) -> DeviceMesh:
        return self
