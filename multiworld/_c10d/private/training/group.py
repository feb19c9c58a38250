"""A process group written in Python that DDP's reducer, FSDP2 and torch.compile can call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as _native

from multiworld._c10d.private.backends import BACKEND, backend_for
from multiworld._extension import C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, but does not import the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))


def start_nccl(group: dist.ProcessGroup, device: torch.device) -> None:
    """Binds a world's group to `device`, and creates its NCCL communicator in the background."""
    backend = backend_for(group, device)
    if isinstance(backend, C.ProcessGroupMultiWorld):
        backend.bind(device.index)
        backend.connect(False)


class PythonGroup(dist.ProcessGroup):
    """Forwards all_reduce and broadcast to blocking methods that a subclass implements."""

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
        return _completed_work(tensors)

    @never_compiled
    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            self.broadcast_now(tensor, opts.rootRank)
        return _completed_work(tensors)

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def register(self, name: Any) -> None:
        """Lets functional collectives find this group by `name` for as long as the group lives."""
        self._name = name
        _native._register_process_group(name, self)


def _completed_work(tensors: list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    work: dist.Work = _native._create_work_from_future(future)  # type: ignore[attr-defined, unused-ignore]
    return work
