"""What training needs of DDP, FSDP2, modules and process groups that has no public name."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d as _native
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

_BROADCAST_BYTES = 32 << 20

# Before torch 2.15, a field of FSDP2's. Since then, another name for the unsharded `grad`.
_UPCAST_GRADIENT = "unsharded_accumulated_grad"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return cast(_Function, torch._disable_dynamo(function))


class PythonGroup(dist.ProcessGroup):
    """A group that torch's C++ can call, whose few collectives are blocking Python methods."""

    _name = ""

    def __init__(self) -> None:
        super().__init__(self.rank(), self.size())  # type: ignore[call-arg]

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        raise NotImplementedError

    def broadcast_now(self, tensor: torch.Tensor, source: int) -> None:
        raise NotImplementedError("this group has all_reduce only")

    @never_compiled
    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            self.reduce_now(tensor, opts.reduceOp)
        return _done(tensors)

    @never_compiled
    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            self.broadcast_now(tensor, opts.rootRank)
        return _done(tensors)

    def getBackendName(self) -> str:
        return "multiworld"

    def getGroupName(self) -> str:
        return self._name

    def register(self, name: Any) -> None:
        """Lets functional collectives find it, for as long as it lives."""
        self._name = name
        _native._register_process_group(name, self)


def _done(tensors: list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    work: dist.Work = _native._create_work_from_future(future)  # type: ignore[attr-defined, unused-ignore]
    return work


class RenewableDDP(DistributedDataParallel):
    """DDP that can start afresh in place, and whose forward broadcasts no buffers."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, **options: Any) -> None:
        super().__init__(module, process_group=group, init_sync=False, **options)
        if self._use_python_reducer:
            raise ValueError(
                "DDP's Python reducer bypasses comm hooks: choose another optimize_ddp"
            )

    def _renew_reducer(self, group: dist.ProcessGroup, hook: Callable[..., Any]) -> None:
        """Replaces the reducer with one that has never run and that communicates through these."""
        self._remove_autograd_hooks()
        del self.reducer, self.logger  # Or there would be two sets of buckets for a moment.
        self._reducer_group = group  # C++ does not keep a Python object alive.
        visible, self.process_group = self.process_group, group
        parameters, sparse = self._build_params_for_reducer()
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        self.process_group = visible
        self._has_rebuilt_buckets = False
        if self.static_graph:
            self.static_graph = False
            self._set_static_graph()
        dist._register_comm_hook(self.reducer, None, hook)

    def will_sync_module_buffers(self) -> bool:
        return False

    def _broadcast_buffers_now(self) -> None:
        wanted = getattr(self, "forward_sync_buffers", None)  # Its name since torch 2.13.
        if self.modules_buffers and (self.broadcast_buffers if wanted is None else wanted):
            self._assign_modules_buffers()
            with torch.no_grad():
                dist._broadcast_coalesced(
                    self.process_group, self.modules_buffers, _BROADCAST_BYTES, 0
                )


class BufferSnapshot:
    """The buffers of some modules, whether their forward changes them in place or replaces them."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = {id(module): module for root in roots for module in root.modules()}
        self._tables = [module._buffers for module in modules.values() if module._buffers]
        self._entries: list[dict[str, torch.Tensor | None]] = []
        self._tensors: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def take(self) -> None:
        if not self._tables:
            return
        self._entries = [dict(table) for table in self._tables]
        self._tensors = [t for entry in self._entries for t in entry.values() if t is not None]
        with torch.no_grad():
            if self._tensors and _forms(self._tensors) == _forms(self._copies):
                torch._foreach_copy_(self._copies, self._tensors)
            else:
                self._copies = [tensor.clone() for tensor in self._tensors]

    def restore(self) -> None:
        for table, entry in zip(self._tables, self._entries, strict=True):
            table.update(entry)
        with torch.no_grad():
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                if _is_writable(tensor):
                    (tensor if tensor.shape == copy.shape else tensor.resize_as_(copy)).copy_(copy)


def _is_writable(buffer: torch.Tensor) -> bool:
    """Torch refuses to change the others in place, so forward cannot have done so."""
    strides = buffer.stride() if _is_dense(buffer) else ()
    is_expanded = 0 in strides and 0 in buffer.squeeze().stride()
    return not (is_expanded or buffer.is_inference())


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def unsaved_buffers(root: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `state_dict` leaves out, if they can be sent and received."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in root.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set and _is_dense(buffer) and _is_writable(buffer)
    }


def _forms(tensors: list[torch.Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Or it would refuse to unscale the gradients of the next attempt."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


class _PreparedReduceScatter:
    def __init__(self, inner: Any, prepare: Callable[[torch.Tensor], None]) -> None:
        self._inner, self._prepare = inner, prepare
        self.allocate = inner.allocate

    def __call__(self, *, input_tensor: torch.Tensor, **arguments: Any) -> Any:
        self._prepare(input_tensor)
        return self._inner(input_tensor=input_tensor, **arguments)


class FsdpUnit:
    """The parameters that FSDP2 reduces together."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        self.parameters: list[nn.Parameter] = [each.sharded_param for each in unit.fsdp_params]
        self.shard_group: dist.ProcessGroup = unit.mesh_info.shard_process_group
        self.replicate_group: dist.ProcessGroup | None = getattr(
            unit.mesh_info, "replicate_process_group", None
        )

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

    def before_reduce_scatter(self, prepare: Callable[[torch.Tensor], None]) -> None:
        """FSDP2 has no reduce_scatter over a single shard."""
        unit = self._unit
        unit._reduce_scatter_comm = _PreparedReduceScatter(unit._reduce_scatter_comm, prepare)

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

    def unreduced_gradients(self) -> list[torch.Tensor]:
        """What has accumulated under `set_requires_gradient_sync(False)`."""
        held = [(vars(p).get(_UPCAST_GRADIENT), p.unsharded_param.grad) for p in self._unsharded()]
        return [gradient for pair in held for gradient in pair if gradient is not None]

    def forget_gradients(self) -> None:
        self._unit._partial_reduce_output = None
        getattr(self._unit, "_partial_reduce_output_layout", {}).clear()  # From torch 2.15.
        for each in self._unsharded():
            each.unsharded_param.grad = None
            if _UPCAST_GRADIENT in vars(each):
                setattr(each, _UPCAST_GRADIENT, None)
        for each in self._unit.fsdp_params:
            each.sharded_param.grad = None
