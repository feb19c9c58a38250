"""Access to FSDP2's parameter groups and their gradient reductions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from multiworld._c10d.private.training.group import PythonGroup

# A field of FSDPParam before torch 2.15. From 2.15 it is only an alias of the unsharded `grad`.
_UPCAST_GRADIENT = "unsharded_accumulated_grad"


class _HookedReduceScatter:
    """Wraps the object that FSDP2 calls to allocate and to run a reduce-scatter."""

    def __init__(
        self, inner: Any, begin: Callable[[], None], prepare: Callable[[torch.Tensor], None]
    ) -> None:
        self._inner, self._begin, self._prepare = inner, begin, prepare

    def allocate(self, *arguments: Any, **keywords: Any) -> Any:
        self._begin()
        return self._inner.allocate(*arguments, **keywords)

    def __call__(self, *, input_tensor: torch.Tensor, **arguments: Any) -> Any:
        self._prepare(input_tensor)
        return self._inner(input_tensor=input_tensor, **arguments)


class FsdpUnit:
    """Wraps an FSDPParamGroup: the parameters whose gradients FSDP2 reduces together."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        self.shard_group: dist.ProcessGroup = unit.mesh_info.shard_process_group
        self.replicate_group: dist.ProcessGroup | None = getattr(
            unit.mesh_info, "replicate_process_group", None
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The sharded parameters. Loading a state dict or moving the model may replace them."""
        return [each.sharded_param for each in self._unit.fsdp_params]

    @staticmethod
    def all_of(model: nn.Module) -> list["FsdpUnit"]:
        units = {}
        for module in model.modules():
            if isinstance(module, FSDPModule):
                state: Any = module._get_fsdp_state()
                several = getattr(state, "_fsdp_param_groups", None)  # Torch 2.11 has only one.
                for unit in [state._fsdp_param_group] if several is None else several:
                    units[id(unit)] = unit
        return [FsdpUnit(unit) for unit in units.values() if unit is not None]

    def before_reduce_scatter(
        self, begin: Callable[[], None], prepare: Callable[[torch.Tensor], None]
    ) -> None:
        """Calls `begin()` before every reduction, and `prepare(input)` before its reduce-scatter.

        With a single shard, FSDP2 skips the reduce-scatter, so `prepare` is not called.
        """
        unit = self._unit
        inner = unit._reduce_scatter_comm
        unit._reduce_scatter_comm = _HookedReduceScatter(inner, begin, prepare)

    def arguments(self) -> dict[str, object]:
        """The FSDP2 settings that affect the value of a reduced gradient."""
        unit = self._unit
        return {
            "param_dtype": unit.mp_policy.param_dtype,
            "reduce_dtype": unit.mp_policy.reduce_dtype or unit.mp_policy.param_dtype,
            "the gradient divide factor": unit.gradient_divide_factor,
            "forcing sums": unit.force_sum_reduction_for_comms,
        }

    def replicate_over(self, group: PythonGroup) -> None:
        """Makes FSDP2 average each gradient shard over `group` after the reduce-scatter."""
        if self.replicate_group is not None:
            self._unit.mesh_info.replicate_process_group = group
        else:  # `set_all_reduce_hook` sets the same attribute.
            self._unit._all_reduce_hook = lambda shard: group.reduce_now(shard, dist.ReduceOp.AVG)

    @property
    def hooks(self) -> tuple[object, object]:
        """The objects that `set_all_reduce_hook` and `set_custom_reduce_scatter` replace."""
        return self._unit._all_reduce_hook, self._unit._reduce_scatter_comm

    def _unsharded(self) -> list[Any]:
        return [each for each in self._unit.fsdp_params if hasattr(each, "_unsharded_param")]

    def unsharded_parameters(self) -> list[nn.Parameter]:
        """The parameters that backward accumulates into. The objects outlive resharding."""
        return [each.unsharded_param for each in self._unsharded()]

    def unreduced_gradients(self) -> list[torch.Tensor]:
        """The gradients that have accumulated under `set_requires_gradient_sync(False)`."""
        held = [(vars(p).get(_UPCAST_GRADIENT), p.unsharded_param.grad) for p in self._unsharded()]
        return [gradient for pair in held for gradient in pair if gradient is not None]

    def holds_unaveraged_gradients(self) -> bool:
        """Whether gradients remain from a backward with gradient sync or all-reduce turned off."""
        return self._unit._partial_reduce_output is not None or bool(self.unreduced_gradients())

    def clear_gradients(self) -> None:
        self._unit._partial_reduce_output = None
        getattr(self._unit, "_partial_reduce_output_layout", {}).clear()  # From torch 2.15.
        for each in self._unsharded():
            each.unsharded_param.grad = None
            if _UPCAST_GRADIENT in vars(each):
                setattr(each, _UPCAST_GRADIENT, None)
        for each in self._unit.fsdp_params:
            each.sharded_param.grad = None

    def release(self) -> None:
        """Drops FSDP2's own references to the parameters' memory. The unit cannot run again."""
        self.clear_gradients()
        for each in self._unit.fsdp_params:
            each.to_sharded()
            each._sharded_param_data = each._sharded_param_data.new_empty(0)


def free_shards(root: nn.Module) -> None:
    """Frees the memory of the sharded parameters and their gradients, whoever refers to them."""
    for unit in FsdpUnit.all_of(root):
        unit.release()
    for parameter in root.parameters():
        if isinstance(parameter, DTensor):
            parameter.grad = None
            parameter._local_tensor = torch.empty_like(parameter._local_tensor, device="meta")


def stored_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    """All parameters by name. A tied parameter appears under each of its names.

    FSDP2's parameters are always the shards, even while the module holds the gathered ones.
    """
    shards = {
        id(each.unsharded_param): each.sharded_param
        for unit in FsdpUnit.all_of(root)
        for each in unit._unsharded()
    }
    named = root.named_parameters(remove_duplicate=False)
    return {name: shards.get(id(parameter), parameter) for name, parameter in named}
