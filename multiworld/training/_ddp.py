"""Adapts torch's DDP to a world whose members change."""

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
from multiworld._c10d.private.training.ddp import ReplaceableReducerDDP, unwrapped_name
from multiworld._c10d.private.training.group import never_compiled
from multiworld.training._attempt import Attempt, AttemptGroup, remove_hooks
from multiworld.training._configuration import Entries, NameOf

# These options either communicate outside the comm hook or set something that the world decides.
_UNSUPPORTED_OPTIONS = {
    "delay_all_reduce_named_params",
    "device_mesh",
    "init_sync",
    "mixed_precision",
    "param_to_hook_all_reduce",
    "process_group",
    "skip_all_reduce_unused_params",
}


class _ReducerGroup(AttemptGroup):
    """Carries the reducer's own collectives, while the gradients go through the comm hook.

    The reducer broadcasts the bucket order in forward, and reduces its used-parameter map last.
    """

    def broadcast_now(self, tensor: torch.Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self._world.group, group_src=source)
        self._world.synchronize()  # The garbage from an aborted kernel would crash the reducer.


class ElasticDDP(ReplaceableReducerDDP):
    """A DDP that replaces its reducer on all members in every epoch.

    A reducer rebuilds its buckets once, with a broadcast, so a newcomer's reducer cannot work with
    reducers that have run. After a failed backward, a reducer also keeps dividing by the old size.
    A reducer leaves out frozen parameters, so it is also replaced when one of them is unfrozen.
    """

    def __init__(self, module: nn.Module, attempt: Attempt, **options: Any):
        if refused := sorted(_UNSUPPORTED_OPTIONS.intersection(options)):
            raise ValueError(f"replicas.ddp() cannot take {', '.join(refused)}")
        super().__init__(module, attempt.world.group, **options)
        self._world, self._attempt = attempt.world, attempt
        self._user_hook: Callable[[dist.GradBucket], Future[torch.Tensor]] | None = None
        self._hook_name = "none"
        self._index = len(attempt.averagers)
        self._has_averaged = False  # Whether the current attempt has averaged the gradients.
        self._accumulated: set[int] = set()  # Ids of parameters with gradients added since then.
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._handles)
        self._renew()
        self._epoch = -1  # Renew again at the first attempt: healing may change `requires_grad`.

    @never_compiled
    def _renew(self) -> None:
        self._epoch = self._world.epoch
        self._pending: list[tuple[Callable[[], object], torch.Tensor, Future[torch.Tensor]]] = []
        self._is_accumulating = False
        ddp = weakref.proxy(self)  # A cycle through the C++ reducer would never be collected.
        group = _ReducerGroup(self._attempt)
        mark = self._accumulated.add
        remove_hooks(self._handles)
        with self._with_a_trained_parameter():
            self._replace_reducer(group, lambda _, bucket: ddp._average(bucket))
            self._frozen = [each for each in self.parameters() if not each.requires_grad]
            self._handles += (
                each.register_post_accumulate_grad_hook(lambda parameter: mark(id(parameter)))
                for each in self._reduced_parameters
            )

    @contextlib.contextmanager
    def _with_a_trained_parameter(self) -> Iterator[None]:
        """Unfreezes one parameter if all are frozen, since a reducer cannot be built without."""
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
            if any(each.requires_grad for each in self._frozen):
                self._renew()
            self._is_accumulating |= not self.require_backward_grad_sync
        try:
            return super().forward(*inputs, **keywords)
        except mw.BrokenWorldError:
            if not self._attempt.is_open:
                raise
        self._renew()  # The bucket rebuild failed. A new reducer skips it in its first forward.
        return super().forward(*inputs, **keywords)

    def register_comm_hook(self, state: object, hook: Callable[..., Future[torch.Tensor]]) -> None:
        """Registers a hook as in torch. The hook gets weighted gradients, and must average them."""
        if isinstance(state, PowerSGDState | PostLocalSGDState):
            raise ValueError(
                f"a {type(state).__name__} differs between replicas and is not healed, so the run"
                " would end at the first change of members"
            )
        if self._user_hook is not None:
            raise RuntimeError("a comm hook has been registered already")
        self._user_hook = lambda bucket: hook(state, bucket)
        self._hook_name = getattr(hook, "__name__", type(hook).__name__)

    def _average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """The comm hook. Starts a bucket's all_reduce, and after the last bucket waits for all.

        DDP would wait then anyway. Unlike a callback, this needs no other thread to take the GIL.
        """
        gradients = bucket.buffer()
        self._attempt.apply_weight(gradients)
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
        """Starts to average the bucket, and returns a function that waits for the result."""
        gradients = bucket.buffer()
        with self._attempt.tolerating_failure():
            if self._user_hook is None:
                work = dist.all_reduce(gradients, dist.ReduceOp.AVG, self._world.group, True)
                return work.wait  # type: ignore[no-any-return, union-attr, unused-ignore]
            future = self._user_hook(bucket)
            return lambda: gradients.copy_(future.wait())
        return lambda: None

    def _describe(self, name_of: NameOf) -> Entries:
        label, ignored = f"DDP {self._index}", self.parameters_to_ignore
        yield f"the comm hook of {label}", self._hook_name
        for index, (name, each) in enumerate(self.module.named_parameters()):
            # Strides matter because a bucket stores a gradient in its parameter's memory order.
            strides = [
                step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1
            ]
            usage = "ignored" if name in ignored else f"with strides {strides}"
            yield f"parameter {index} of {label}", f"{name_of(each)} {usage}"
        buffers = self.module.named_buffers() if self._wants_buffers_broadcast() else ()
        for index, (name, buffer) in enumerate(pair for pair in buffers if pair[0] not in ignored):
            yield f"buffer {index} of {label}", f"{unwrapped_name(name)} of {buffer.dtype}"

    def _begin_attempt(self) -> None:
        self._has_averaged = False
        self._accumulated.clear()
        if self._epoch != self._world.epoch:
            self._renew()

    def _finish_attempt(self) -> None:
        """Broadcasts the buffers now and not in the next forward, so any replica can be a donor."""
        self._broadcast_buffers_now()

    def _discard_attempt(self) -> None:
        """Has the next attempt start with a new reducer, even if a skip has kept the epoch."""
        self._epoch = -1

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
