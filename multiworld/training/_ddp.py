"""Torch's DDP, on a world whose members change."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.futures import Future
from torch.utils.hooks import RemovableHandle

import multiworld as mw
from multiworld._c10d.private.training import RenewableDDP, never_compiled, plain_name
from multiworld.training._attempt import Attempt, remove_hooks
from multiworld.training._configuration import Entries, NameOf
from multiworld.training._world_group import WorldGroup

# These communicate behind the comm hook's back, or choose what the world decides.
_REFUSED = {
    "delay_all_reduce_named_params",
    "device_mesh",
    "init_sync",
    "mixed_precision",
    "param_to_hook_all_reduce",
    "process_group",
    "skip_all_reduce_unused_params",
}


class _ReducerGroup(WorldGroup):
    """Carries the reducer's own bookkeeping. Gradients go through the comm hook."""

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        """Which parameters were used, at the end of backward."""
        with self._attempt.tolerating_failure():
            dist.all_reduce(tensor, op, self._world.group)

    def broadcast_now(self, tensor: torch.Tensor, source: int) -> None:
        """The order of the buckets, in forward. An aborted kernel's garbage would crash it."""
        dist.broadcast(tensor, group=self._world.group, group_src=source)
        self._world.synchronize()


class ElasticDDP(RenewableDDP):
    """Every epoch gets a new reducer, on all members.

    A reducer rebuilds its buckets once, with a broadcast, so a newcomer's could not work with those
    that have run. One whose backward has failed also keeps the old size as its divisor.

    A reducer leaves out frozen parameters, so unfreezing one of those brings a new reducer too.
    """

    def __init__(self, module: nn.Module, world: mw.World, attempt: Attempt, **options: Any):
        if refused := sorted(_REFUSED.intersection(options)):
            raise ValueError(f"replicas.ddp() cannot take {', '.join(refused)}")
        super().__init__(module, world.group, **options)
        self._world, self._attempt = world, attempt
        self._users_hook: Callable[[dist.GradBucket], Future[torch.Tensor]] | None = None
        self._hook_name = "none"
        self._index = len(attempt.averagers)
        self._has_averaged = False  # In this attempt.
        self._accumulated: set[int] = set()  # Ids of parameters, since they were last averaged.
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._handles)
        self._renew()
        self._epoch = -1  # Healing may yet change which parameters require a gradient.

    @never_compiled
    def _renew(self) -> None:
        self._epoch = self._world.epoch
        self._pending: list[tuple[Callable[[], object], torch.Tensor, Future[torch.Tensor]]] = []
        self._is_accumulating = False
        ddp = weakref.proxy(self)  # The garbage collector cannot see into the reducer.
        group = _ReducerGroup(self._world, self._attempt)
        note = self._accumulated.add
        remove_hooks(self._handles)
        with self._with_a_trained_parameter():
            self._renew_reducer(group, lambda _, bucket: ddp._average(bucket))
            self._left_out = [each for each in self.parameters() if not each.requires_grad]
            self._handles += (
                each.register_post_accumulate_grad_hook(lambda parameter: note(id(parameter)))
                for each in self._reduced_parameters
            )

    @contextlib.contextmanager
    def _with_a_trained_parameter(self) -> Iterator[None]:
        """A reducer needs one, but a program may keep the whole model frozen between its uses."""
        if any(each.requires_grad for each in self.parameters()):
            yield
            return
        placeholder = self._reduced_parameters[0].requires_grad_(True)
        try:
            yield
        finally:
            placeholder.requires_grad_(False)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            if any(each.requires_grad for each in self._left_out):
                self._renew()
            self._is_accumulating |= not self.require_backward_grad_sync
        try:
            return super().forward(*inputs, **keywords)
        except mw.BrokenWorldError:
            if not self._attempt.is_open:
                raise
        self._renew()  # It was rebuilding its buckets, which a new one does not do at first.
        return super().forward(*inputs, **keywords)

    def register_comm_hook(self, state: object, hook: Callable[..., Future[torch.Tensor]]) -> None:
        """As in torch. The hook gets weighted gradients, and must average them."""
        if isinstance(state, PowerSGDState | PostLocalSGDState):
            raise ValueError(
                f"a {type(state).__name__} differs between replicas and is not healed, so the run"
                " would end at the first change of members"
            )
        if self._users_hook is not None:
            raise RuntimeError("a comm hook has been registered already")
        self._users_hook = lambda bucket: hook(state, bucket)
        self._hook_name = getattr(hook, "__name__", type(hook).__name__)

    def _average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Starts the bucket's all_reduce. The last call waits for all, as DDP is about to.

        That needs no callback, so no other thread has to wake and take the GIL.
        """
        gradients = bucket.buffer()
        self._attempt.weigh(gradients)
        self._attempt.reductions += 1
        self._attempt.record(self._index, bucket.index())
        result: Future[torch.Tensor] = Future(
            devices=[] if gradients.is_cpu else [gradients.device]
        )
        self._pending.append((self._start(bucket), gradients, result))
        if bucket.is_last():
            pending, self._pending, self._is_accumulating = self._pending, [], False
            self._has_averaged = True
            self._accumulated.clear()
            for wait, gradients, future in pending:
                with self._attempt.tolerating_failure():
                    wait()
                future.set_result(gradients)
        return result

    def _start(self, bucket: dist.GradBucket) -> Callable[[], object]:
        gradients = bucket.buffer()
        with self._attempt.tolerating_failure():
            if self._users_hook is None:
                work = dist.all_reduce(gradients, dist.ReduceOp.AVG, self._world.group, True)
                return work.wait  # type: ignore[no-any-return, union-attr, unused-ignore]
            future = self._users_hook(bucket)
            return lambda: gradients.copy_(future.wait())
        return lambda: None

    def _describe(self, name_of: NameOf) -> Entries:
        title, ignored = f"DDP {self._index}", self.parameters_to_ignore
        yield f"the comm hook of {title}", self._hook_name
        for index, (name, each) in enumerate(self.module.named_parameters()):
            # A bucket holds a gradient in the order of its parameter's memory.
            strides = [
                step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1
            ]
            manner = "ignored" if name in ignored else f"with strides {strides}"
            yield f"parameter {index} of {title}", f"{name_of(each)} {manner}"
        buffers = self.module.named_buffers() if self._wants_buffers_broadcast() else ()
        for index, (name, buffer) in enumerate(pair for pair in buffers if pair[0] not in ignored):
            yield f"buffer {index} of {title}", f"{plain_name(name)} of {buffer.dtype}"

    def _begin_attempt(self) -> None:
        self._has_averaged = False
        self._accumulated.clear()
        if self._epoch != self._world.epoch:
            self._renew()

    def _finish_attempt(self) -> None:
        """Torch does this before the next forward. Here it makes all replicas equal donors."""
        self._broadcast_buffers_now()

    def _forget_attempt(self) -> None:
        """The next epoch's reducer has nothing to forget."""

    def _unreduced_gradients(self) -> list[torch.Tensor]:
        parameters = self.parameters() if self._is_accumulating else ()
        return [each.grad for each in parameters if each.grad is not None]

    def _accumulating_parameters(self) -> Iterator[torch.Tensor]:
        return self.parameters()

    def _averaged_parameters(self) -> set[int]:
        averaged = self._reduced_parameters if self._has_averaged else ()
        return set(map(id, averaged)) - self._accumulated

    def _is_bypassed(self) -> bool:
        return bool(self._accumulated)
