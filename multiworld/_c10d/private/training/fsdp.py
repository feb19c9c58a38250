"""FSDP2's units of parameters, and their reductions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from multiworld._c10d.private.training.group import PythonGroup

# Before torch 2.15, a field of FSDP2's. Since then, another name for the unsharded `grad`.
_UPCAST_GRADIENT = "unsharded_accumulated_grad"


class _PreparedReduceScatter:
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
    """The parameters that FSDP2 reduces together."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        self.shard_group: dist.ProcessGroup = unit.mesh_info.shard_process_group
        self.replicate_group: dist.ProcessGroup | None = getattr(
            unit.mesh_info, "replicate_process_group", None
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Loading a state or moving the model may replace them."""
        return [each.sharded_param for each in self._unit.fsdp_params]

    @staticmethod
    def all_of(model: nn.Module) -> list["FsdpUnit"]:
        units = {}
        for module in model.modules():
            if isinstance(module, FSDPModule):
                state: Any = module._get_fsdp_state()
                several = getattr(state, "_fsdp_param_groups", None)
                for unit in [state._fsdp_param_group] if several is None else several:
                    units[id(unit)] = unit
        return [FsdpUnit(unit) for unit in units.values() if unit is not None]

    def before_reduce_scatter(
        self, begin: Callable[[], None], prepare: Callable[[torch.Tensor], None]
    ) -> None:
        """`begin` precedes every reduction. `prepare` is not called if there is a single shard."""
        unit = self._unit
        inner = unit._reduce_scatter_comm
        unit._reduce_scatter_comm = _PreparedReduceScatter(inner, begin, prepare)

    def arguments(self) -> dict[str, object]:
        """Those that affect the value of a reduced gradient."""
        unit = self._unit
        return {
            "param_dtype": unit.mp_policy.param_dtype,
            "reduce_dtype": unit.mp_policy.reduce_dtype or unit.mp_policy.param_dtype,
            "the gradient divide factor": unit.gradient_divide_factor,
            "forcing sums": unit.force_sum_reduction_for_comms,
        }

    def replicate_over(self, group: PythonGroup) -> None:
        if self.replicate_group is not None:
            self._unit.mesh_info.replicate_process_group = group
        else:  # What `set_all_reduce_hook` sets.
            self._unit._all_reduce_hook = lambda shard: group.reduce_now(shard, dist.ReduceOp.AVG)

    @property
    def hooks(self) -> tuple[object, object]:
        """What `set_all_reduce_hook` and `set_custom_reduce_scatter` replace."""
        return self._unit._all_reduce_hook, self._unit._reduce_scatter_comm

    def _unsharded(self) -> list[Any]:
        return [each for each in self._unit.fsdp_params if hasattr(each, "_unsharded_param")]

    def unsharded_parameters(self) -> list[nn.Parameter]:
        """Those that backward reaches. They keep their identity while they are freed."""
        return [each.unsharded_param for each in self._unsharded()]

    def unreduced_gradients(self) -> list[torch.Tensor]:
        """What has accumulated under `set_requires_gradient_sync(False)`."""
        held = [(vars(p).get(_UPCAST_GRADIENT), p.unsharded_param.grad) for p in self._unsharded()]
        return [gradient for pair in held for gradient in pair if gradient is not None]

    def holds_unaveraged_gradients(self) -> bool:
        """Also true of what `set_requires_all_reduce(False)` has left."""
        return self._unit._partial_reduce_output is not None or bool(self.unreduced_gradients())

    def forget_gradients(self) -> None:
        self._unit._partial_reduce_output = None
        getattr(self._unit, "_partial_reduce_output_layout", {}).clear()  # From torch 2.15.
        for each in self._unsharded():
            each.unsharded_param.grad = None
            if _UPCAST_GRADIENT in vars(each):
                setattr(each, _UPCAST_GRADIENT, None)
        for each in self._unit.fsdp_params:
            each.sharded_param.grad = None


def stored_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    """All parameters, tied ones under each name, and FSDP2's shards even while it has gathered."""
    shards = {
        id(each.unsharded_param): each.sharded_param
        for unit in FsdpUnit.all_of(root)
        for each in unit._unsharded()
    }
    named = root.named_parameters(remove_duplicate=False)
    return {name: shards.get(id(parameter), parameter) for name, parameter in named}
