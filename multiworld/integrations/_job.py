"""What every integration needs: a world, repeatable steps, and work between them."""

import contextlib
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import multiworld as mw
from multiworld._c10d.private.training.rollback import BufferSnapshot
from multiworld.integrations._data_probe import Probe, is_outvoted, probe
from multiworld.integrations._micro_batches import (
    IndexedSource,
    Layout,
    MicroBatch,
    Order,
    Place,
    Source,
    StreamSource,
    default_order,
    is_stream,
    loader_like,
    stream_loader,
)
from multiworld.training import Replicas
from multiworld.training._driver import Driver
from multiworld.training._tasks import decode, encode

KEYWORDS = tuple(inspect.signature(Replicas).parameters)[2:]

_WORLD_NAME = "training"
_ATTACHMENT = "runs"
# An evaluation has this many parts for each initial replica, so that it divides evenly among any.
_PARTS_PER_REPLICA = 8

_Result = TypeVar("_Result")


class Share(NamedTuple):
    """This replica's micro-batches in an attempt."""

    batches: list[MicroBatch]
    rounds: int  # Of gradient accumulation. An epoch's last step may have fewer than the others.
    prepare: Callable[[MicroBatch], None]

    def backward_passes(self, ddp: DistributedDataParallel) -> Iterator[MicroBatch]:
        """Yields each micro-batch for one forward and one backward, and weights its gradient.

        As in the stock run, each device starts from the same buffers, and those of device 0 stay.
        """
        batches = sorted(self.batches, key=lambda each: -each.device)
        buffers = BufferSnapshot([ddp.module] if batches[0].device != batches[-1].device else [])
        buffers.take()
        for previous, batch in itertools.pairwise([batches[0], *batches]):
            if batch.device != previous.device:
                buffers.restore()
            self.prepare(batch)
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                yield batch


class Job:
    """One replica's part in a framework's run. The calls go: `join`, `start`, steps, `finish`.

    Args:
        world: The default is the one that `multiworld run` describes.
        **options: The keywords of `Replicas`.
    """

    def __init__(self, world: mw.World | None = None, **options: Any) -> None:
        if not isinstance(world, mw.World | None):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if unknown := sorted(options.keys() - set(KEYWORDS)):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        if (replica := options.get("replica")) is not None and getattr(replica, "size", 1) > 1:
            raise ValueError("replica= must have one process, since the model is not sharded")
        if world is None:
            _require_launcher()
        self._given, self._options = world, options
        self._driver: Driver | None = None
        self._peeked: Share | None = None  # The share of the open attempt, if it has been loaded.
        # Whether this process has been admitted to a running world, and has not trained in it.
        self.is_newcomer = False
        # Of replicas with different data, those with the lowest number are taken to be right.
        self._arrival = 0

    @property
    def planned_size(self) -> int:
        """The initial number of replicas, which is known before this process has joined."""
        if (world := getattr(self, "world", self._given)) is None:
            return int(os.environ.get("MULTIWORLD_INITIAL_SIZE", "1"))
        _, size = world._state.attachments.get(_ATTACHMENT) or (0, _initial_size(world))
        return int(size)

    def connect(self) -> mw.World:
        """Becomes a member, for a framework that needs its rank before it has built its state."""
        joined = (each for each in mw.worlds() if each.name == _WORLD_NAME)
        self.world: mw.World = self._given or next(joined, None) or mw.join_world(_WORLD_NAME)
        self.is_newcomer = self.world.epoch > 0 and _ATTACHMENT not in self.world._state.attachments
        return self.world

    def gather_founders(self, value: _Result) -> list[_Result] | None:
        """Returns the values of the members that start the run together. Call it before `start`.

        A newcomer gets None, and so may the others once a member has failed.
        """
        if self.is_newcomer or not hasattr(self, "world"):
            return None
        values = [value] * self.world.size
        try:
            dist.all_gather_object(values, value, self.world.group)
        except mw.BrokenWorldError:  # The first step regroups.
            return None
        return values

    def join(self, state: MutableMapping[str, Any]) -> Replicas:
        """Joins the world if need be, and makes the `Replicas`.

        Call it as late as possible, since the others wait from a newcomer's admission until its
        `start`.
        """
        attachments, self._driver = self.connect()._state.attachments, None
        runs, size = attachments.get(_ATTACHMENT) or (0, _initial_size(self.world))
        attachments[_ATTACHMENT] = runs + 1, size
        self.initial_size: int = size
        self._is_first_run = not runs
        self.replicas = Replicas(self.world, state, **self._options)
        # A script may train several times in one world. After a restart it begins with its first
        # run, and must not receive the state of a later one.
        self.replicas._state.settings["the number of earlier runs in this world"] = str(runs)
        return self.replicas

    @property
    def has_started(self) -> bool:
        return self._driver is not None

    @property
    def rank(self) -> int:
        """This replica's rank, which may change in any call that communicates. Rank 0 logs."""
        return self.replicas.rank if self._driver else 0

    def start(
        self,
        loader: "data.DataLoader[Any]",
        *,
        accumulation: int = 1,
        seed: int = 0,
        step: int = 0,
        order: Order | None = None,
        settings: Mapping[str, object] = {},
    ) -> None:
        """Returns once this replica holds the run's state, copied from a live one if any.

        Args:
            loader: A loader over all the data, with the batch size of one device.
            step: The step of the checkpoint that the framework has loaded.
            order: Replaces the loader's sampler.
            settings: What must be equal on all replicas, by name. One that differs leaves.
        """
        replicas = self.replicas
        has_buffers = any(list(each.buffers()) for each in replicas._state.modules())
        self._layout = layout = Layout(self.initial_size, accumulation, seed, has_buffers)
        replicas.load_state_dict(replicas.state_dict() | {"step": step})
        replicas._state.settings |= {
            "the initial number of replicas": str(layout.devices),
            "the number of accumulated batches": str(accumulation),
            "the seed": str(seed),
            "the loader's batch size": str(loader.batch_size),
        } | {name: str(value) for name, value in settings.items()}
        self._probe: Probe | None = None  # A stream needs none: each step compares its samples.
        self._compared_epoch = -1
        if is_stream(loader):
            driver = Driver(replicas, stream_loader(loader, layout))
            stream = replicas._state.stream
            source = StreamSource(loader, layout, lambda: driver.batch, lambda: stream.latest)
            self._source: Source = source
        else:
            driver = Driver(replicas)
            self._source = indexed = IndexedSource(loader, layout, order, driver.compare)
            replicas._state.settings["the number of steps per epoch"] = str(indexed.steps_per_epoch)
            self._probe = probe(loader, indexed.indices)
        if not self._is_first_run:  # Some replicas may still be at a task of the previous run.
            driver.share_out("start", None, lambda _: [None])
        if self._probe:
            # Parts of unequal length would otherwise leave one replica to train on its own part.
            self._require_same("training", self._probe, self.gather_founders)
        self._driver = driver
        self.prepare()
        self._arrival = replicas.step + 1 if self.is_newcomer else 0

    def require_same_data(self, loader: "data.DataLoader[Any]") -> None:
        """Raises if this replica's evaluation data are not those of the others."""
        gather = functools.partial(self.gather, "data") if self._driver else self.gather_founders
        self._require_same("evaluation", probe(loader), gather)

    def prepare(self) -> bool:
        """Regroups and heals before a step. Returns False if another replica has ended the run."""
        with self._driving() as driver:
            return driver.prepare()

    def peek(self) -> Share:
        """Returns the share of the attempt that `prepare` has opened."""
        assert self._driver
        self._peeked = self._peeked or self._share(self._driver, self.replicas.step)
        return self._peeked

    def run(self, step: int, attempt: Callable[[Share], _Result]) -> _Result | None:
        """Repeats `attempt` until the step commits. Returns None if it is skipped instead."""

        def attempt_share() -> _Result:
            share, self._peeked = self.peek(), None
            if self._probe and (epoch := self.world.epoch) != self._compared_epoch:
                self._require_same("training", self._probe, self.exchange)
                self._compared_epoch = epoch
            return attempt(share)

        with self._driving() as driver:
            result = driver.run(step, attempt_share)
        self._seed("after", step)  # The replicas agree again, whichever micro-batches they had.
        return result

    def place(self, step: int) -> Place:
        """Returns the place in the data of `step`, which must be the last one prepared or run."""
        return self._source.place(step)

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Adds up the numbers of all replicas, inside an attempt."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        self.world.all_reduce(tensor)
        return tensor.tolist()

    def exchange(self, value: _Result) -> list[_Result]:
        """Returns the values of all replicas, inside an attempt: plain data and CPU tensors."""
        world, own = self.world, torch.frombuffer(encode(value), dtype=torch.uint8)
        sizes = self.sum([len(own) * (rank == world.rank) for rank in range(world.size)])
        joined = bytearray(int(sum(sizes)))
        ends = [0, *itertools.accumulate(map(int, sizes))]
        tensor = torch.frombuffer(joined, dtype=torch.uint8)
        tensor[ends[world.rank] : ends[world.rank + 1]] = own
        world.all_reduce(tensor)
        parts = enumerate(itertools.pairwise(ends))
        return [value if rank == world.rank else decode(joined[a:b]) for rank, (a, b) in parts]

    def finish(self) -> None:
        self._peeked = None
        with self._driving() as driver:
            driver.finish()

    def abandon(self) -> None:
        """Leaves the world after an error, so that the others do not wait for this replica."""
        if self._driver:
            self._driver.close()
        self._driver = None
        if hasattr(self, "world"):
            self.world.destroy()

    def once(self, name: str, function: Callable[[], _Result]) -> _Result:
        """The first live replica calls `function`, or the next if it dies. All get the result."""
        result: _Result = self._share_out(name, 1, lambda _: [_on_cpu(function())])[0]
        return result

    def gather(self, name: str, value: _Result) -> list[_Result]:
        """Returns the values of the live replicas. All get the same list."""
        return self._share_out(name, None, lambda _: [_on_cpu(value)])

    def evaluate(
        self,
        loader: "data.DataLoader[Any]",
        function: Callable[[Any], _Result],
        name: str | None = "",
    ) -> list[_Result]:
        """Returns `function(batch)` for all batches, in order, with tensors on the CPU.

        The replicas that pass the same `name` share the work. With None, this one does it all.
        """
        if name is None:
            return [_on_cpu(function(batch)) for _, batch in numbered_batches(loader)]
        return self.evaluate_numbered(loader, lambda _, batch: function(batch), name=name)

    def evaluate_numbered(
        self,
        loader: "data.DataLoader[Any]",
        function: Callable[[int, Any], _Result],
        limit: int | None = None,
        name: str = "",
    ) -> list[_Result]:
        """Like `evaluate`, but passes each batch's number too, and ends after `limit` batches."""
        count = _PARTS_PER_REPLICA * self.initial_size if self._driver else 1

        def work(parts: Sequence[int]) -> list[list[tuple[int, Any]]]:
            results: dict[int, list[tuple[int, Any]]] = {part: [] for part in parts}
            for number, batch in numbered_batches(loader, limit, lambda n: n % count in results):
                results[number % count].append((number, _on_cpu(function(number, batch))))
            return list(results.values())

        shared = self._share_out(f"evaluate {name}", count, work)
        results = dict(pair for part in shared for pair in part)
        if results.keys() != set(range(len(results))):
            raise ValueError("the replicas have evaluation data of different lengths")
        return [results[number] for number in range(len(results))]

    def _require_same(
        self, purpose: str, own: Probe, gather: Callable[[Any], list[Any] | None]
    ) -> None:
        """Raises on the replicas whose data differ from those of most, or on all if none agree."""
        if not (reports := gather((self._arrival, *own))):
            return
        earliest = min(arrival for arrival, *_ in reports)
        voters = [Probe(*fields) for arrival, *fields in reports if arrival == earliest]
        if all(is_outvoted(each, voters) for each in voters):
            # One that missed the reports, because another had left already, would go on alone.
            with contextlib.suppress(mw.BrokenWorldError):
                gather(None)
        elif not is_outvoted(own, voters):
            return
        raise ValueError(
            f"this replica has other {purpose} data than the others. Give every replica the same"
            " samples in the same order, and do not split them by rank: the replicas share them out"
        )

    def _share_out(
        self, name: str, parts: int | None, work: Callable[[Sequence[int]], Sequence[Any]]
    ) -> list[Any]:
        """Before `start`, this process does all the work: the others may be training already."""
        if self._driver is None:
            return list(work(range(parts or 1)))
        self._peeked = None  # A task ends the attempt.
        return self._driver.share_out(name, parts, work)

    @contextlib.contextmanager
    def _driving(self) -> Iterator[Driver]:
        assert self._driver
        yield self._driver
        if self.replicas._drain.has_left:
            # The rest of the script would take the model for finished, and save it.
            raise SystemExit(0)

    def _share(self, driver: Driver, step: int) -> Share:
        size = self.replicas.size
        batches, count = self._source.load(step, self.replicas.rank, size)

        def prepare(batch: MicroBatch) -> None:
            driver.weigh(round(batch.fraction * size, 12))  # A weight of exactly 1 costs nothing.
            self._seed("forward", step, batch.number)

        return Share(batches, math.ceil(count / self.initial_size), prepare)

    def _seed(self, *key: object) -> None:
        """Makes dropout depend on the micro-batch, and not on the replica that runs it."""
        seed = self._layout.seed_for(*key)
        torch.default_generator.manual_seed(seed)
        if (device := self.world.device) is not None and device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)


def _require_launcher() -> None:
    if "MULTIWORLD_STORE" not in os.environ:
        raise ValueError(
            "there is no world to join: start the script with `multiworld run --replicas N`, or"
            " pass world="
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(
            "a replica must be one process, but WORLD_SIZE is above 1: leave out torchrun and"
            " --procs-per-replica, and use more replicas"
        )


def _initial_size(world: mw.World) -> int:
    if size := world._state.joined_with.initial_size:
        return size
    if world.epoch:
        raise ValueError(
            f"the global batch depends on the initial size of world {world.name!r}: pass"
            " initial_size to join_world"
        )
    return world.size


def numbered_batches(
    loader: "data.DataLoader[Any]",
    limit: int | None = None,
    is_wanted: Callable[[int], bool] = lambda _: True,
) -> Iterator[tuple[int, Any]]:
    """Yields some batches with their numbers. It loads only those, if the dataset has an index."""
    if not hasattr(loader, "dataset") or is_stream(loader) or loader.batch_sampler is None:
        return (pair for pair in enumerate(itertools.islice(loader, limit)) if is_wanted(pair[0]))
    wanted = {n: each for n, each in enumerate(default_order(loader, 0)(0)[:limit]) if is_wanted(n)}
    own = loader_like(loader, batch_sampler=list(wanted.values()), generator=torch.Generator())
    return zip(wanted, own, strict=True)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {key: _on_cpu(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_on_cpu, value))
    return value
