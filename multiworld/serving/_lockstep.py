"""A replica of several ranks. Rank 0 has the connections, and every rank runs every action.

Rank 0 broadcasts an action with its payloads. After it, the ranks gather a report from each, so a
result is sent only if all of them succeeded. Rank 0 also broadcasts while it is idle. So no rank
waits for long enough to meet the world's `timeout`, and any rank can ask for a drain.
"""

import contextlib
import enum
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import TensorSpec, decode, encode
from multiworld._codec.tensors import CPU
from multiworld.serving._connection import Item
from multiworld.serving._function import Action, Failure, Outcome, StageFunction, Target, as_bytes
from multiworld.serving._loop_thread import ThreadSafeEvent

# How long a rank whose function has raised waits for the others. They may never come, since they
# may be waiting for it in a collective that it has skipped.
_FAILURE_TIMEOUT = 10.0

# Every report begins with these bytes, which distinguish it from one of the function's own
# collectives with the same signature.
_REPORT_MARK = list(b"replica")


class _Code(enum.IntEnum):
    DONE = 0
    YIELDED = 1
    FAILED = 2


class Lockstep:
    """Runs a `StageFunction` on all members of `world`. `drain` is set on all if it is on any."""

    def __init__(self, world: mw.World, function: StageFunction, drain: ThreadSafeEvent) -> None:
        self._world = world
        self._epoch = world.epoch
        self._function = function
        self._drain = drain

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        """Raises on every rank unless all have the same."""
        by_rank = [self._broadcast(arguments, rank) for rank in range(self._world.size)]
        for rank, others in enumerate(by_rank):
            for key, value in by_rank[0].items():
                if others[key] != value:
                    raise ValueError(
                        self._world._core.epoch.with_labels(
                            f"the members of world {self._world.name!r} must call serve alike, but"
                            f" rank 0 has {key}={value!r} and rank {rank} has {key}={others[key]!r}"
                        )
                    )

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._world.abort(f"its call of serve ended with {error!r:.1000}")
            raise

    def run(self, action: Action, targets: list[Target], payloads: list[Any]) -> list[Outcome]:
        """As `StageFunction.run`. Rank 0 calls it, while the others are in `follow`."""
        self._broadcast((action, targets, len(payloads)), 0)
        for index in range(len(payloads)):
            self._broadcast(payloads[index], 0)
        return self._run_together(action, targets, payloads)

    def follow(self) -> None:
        action = None
        while action != Action.STOP:
            action, targets, count = self._broadcast(None, 0)
            payloads = [self._broadcast(None, 0) for _ in range(count)]
            self._run_together(Action(action), [Target(*each) for each in targets], payloads)

    def _run_together(
        self, action: Action, targets: list[Target], payloads: list[Any]
    ) -> list[Outcome]:
        outcomes = self._function.run(action, targets, payloads)
        if action == Action.STOP:
            with contextlib.suppress(mw.BrokenWorldError):  # A finished rank may have exited.
                self._gather_codes(outcomes)
            return outcomes
        codes = self._gather_codes(outcomes)
        failures: dict[int, Failure] = {}  # By target, that of the lowest rank.
        for rank in reversed(range(len(codes))):
            if _Code.FAILED in codes[rank]:
                own = {i: each.text for i, each in enumerate(outcomes) if isinstance(each, Failure)}
                failures |= {i: Failure(text) for i, text in self._broadcast(own, rank).items()}
        if not failures and any(each != codes[0] for each in codes):
            ended = codes.index([_Code.DONE])
            yielded = codes.index([_Code.YIELDED])
            text = self._world._core.epoch.with_labels(
                f"stage {self._function.stage}'s generator ended on rank {ended}, but yielded"
                f" another item on rank {yielded}"
            )
            return [Failure(text)]
        return [failures.get(index, outcome) for index, outcome in enumerate(outcomes)]

    def _gather_codes(self, outcomes: list[Outcome]) -> list[list[int]]:
        """Returns the code of each outcome, by rank."""
        world = self._world
        if world.epoch != self._epoch:
            text = f"world {world.name!r} has regrouped, and a replica cannot change its members"
            raise mw.BrokenWorldError(text, world.name, self._epoch)
        report = [*_REPORT_MARK, self._drain.is_set(), *map(_code_of, outcomes)]
        failure = next((each for each in outcomes if isinstance(each, Failure)), None)
        reports = self._all_gather(report, failure)
        marks, drains = len(_REPORT_MARK), len(_REPORT_MARK) + 1
        if any(each[:marks] != _REPORT_MARK for each in reports):
            raise self._abort("its ranks did not make the same collectives", failure)
        if any(each[marks] for each in reports):
            self._drain.set()
        return [each[drains:] for each in reports]

    def _all_gather(self, report: list[int], failure: Failure | None) -> list[list[int]]:
        world, limit = self._world, None if failure is None else _FAILURE_TIMEOUT
        own = torch.tensor(report, dtype=torch.uint8, device=CPU)
        reports = own.new_empty(world.size, len(report))
        try:
            if world.device is not None and world.device.type == "cuda":
                world.synchronize(limit)  # Only then is it known that no kernel was aborted.
            work = dist.all_gather(list(reports), own, group=world.group, async_op=True)
            work.wait(timedelta(seconds=limit or 0))
        except TimeoutError:
            raise self._abort("the other ranks went on, or wait for it", failure) from None
        except mw.BrokenWorldError as error:
            if failure is None:
                raise
            raise error from RuntimeError(failure.text)  # That may be why the ranks mismatched.
        return reports.tolist()

    def _abort(self, reason: str, failure: Failure | None) -> mw.BrokenWorldError:
        if failure is not None:
            reason += ", after " + failure.text.partition("\n")[0][:1000]
        self._world.abort(reason)
        return self._world.error or mw.BrokenWorldError(reason, self._world.name, self._epoch)

    def _broadcast(self, payload: Any, source: int) -> Any:
        """Returns the payload of rank `source` on every rank. Its tensors must be contiguous."""
        if self._world.rank == source:
            metadata, tensors = encode(payload, MAX_BYTES)
            length = torch.tensor([len(metadata)], device=CPU)
            encoded = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
            self._broadcast_tensors([length, encoded, *tensors], source)
            return payload
        self._broadcast_tensors([length := torch.tensor([0], device=CPU)], source)
        received = bytearray(int(length))
        self._broadcast_tensors([torch.frombuffer(received, dtype=torch.uint8)], source)
        payload, tensors = decode(memoryview(received), MAX_BYTES, self._allocate)
        self._broadcast_tensors(tensors, source)
        return payload

    def _broadcast_tensors(self, tensors: list[torch.Tensor], source: int) -> None:
        for tensor in tensors:
            if tensor.numel() > 0:
                dist.broadcast(as_bytes(tensor), group=self._world.group, group_src=source)

    def _allocate(self, spec: TensorSpec) -> torch.Tensor:
        gpu = "cuda" if self._function.gpu is None else self._function.gpu
        device = gpu if spec.is_cuda else CPU
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)


def _code_of(outcome: Outcome) -> _Code:
    if isinstance(outcome, Failure):
        return _Code.FAILED
    return _Code.YIELDED if isinstance(outcome, Item) else _Code.DONE
