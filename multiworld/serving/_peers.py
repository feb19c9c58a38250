"""Keeps an edge to each member of the stages before and after this one."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

import torch.distributed as dist

import multiworld as mw
from multiworld._aio.join import found_async
from multiworld._options import Settings
from multiworld.serving._connection import Edge
from multiworld.serving._registry import CLIENT, Member, Roster, edge_name

# Uses an edge until it breaks, or is no longer wanted.
Attendant = Callable[[Edge], Awaitable[None]]

_log = logging.getLogger("multiworld.serving")


class Neighbours:
    """Both ends of an edge see each other in the roster, and so both ask for its world.

    An edge that fails to form, or breaks, is formed anew while its other end stays listed. Set
    `attend_caller` to None to form no more edges to the stage before.
    """

    def __init__(
        self,
        pipeline: str,
        store: str | dist.Store,
        me: Member,
        settings: Settings,
        *,
        attend_caller: Attendant | None = None,
        attend_replica: Attendant | None = None,
    ) -> None:
        self.attend_caller = attend_caller
        self._attend_replica = attend_replica
        self._pipeline = pipeline
        self._me = me
        self._settings = settings
        self._stages = me.stages  # A client learns it from the roster, and has 0 until then.
        self._roster = Roster(
            pipeline,
            store,
            me,
            settings.heartbeat_timeout,
            on_visit=functools.partial(self._from_roster, self._on_visit),
            on_refusal=functools.partial(self._from_roster, self._on_refusal),
        )
        self._edges: dict[Member, asyncio.Task[None]] = {}
        self._forming: set[Member] = set()
        self._warning = ""
        self._closed = False

    @property
    def trouble(self) -> str:
        """What may be keeping neighbours away."""
        return self._roster.trouble or self._warning

    async def open(self) -> None:
        self.loop = asyncio.get_running_loop()
        # Gets the reason if this worker may not join the pipeline.
        self.refusal: asyncio.Future[str] = self.loop.create_future()
        await asyncio.to_thread(self._roster.open)
        self._roster.start()

    async def close(self) -> None:
        self._closed = True
        try:
            for task in self._edges.values():
                task.cancel()
            await asyncio.gather(*self._edges.values(), return_exceptions=True)
        finally:
            await _clean_up(self._roster.close)

    def _from_roster(self, handler: Callable[..., None], *arguments: object) -> None:
        try:
            self.loop.call_soon_threadsafe(handler, *arguments)
        except RuntimeError:  # The loop has closed, so this member can form no more edges.
            self._roster.stop()

    def _on_refusal(self, reason: str) -> None:
        self.refusal.set_result(reason)

    def _on_visit(self, store: dist.Store, members: list[Member]) -> None:
        if self._closed:
            return
        for member in self._forming.difference(members):
            self._edges[member].cancel()
        lengths = {member.stages for member in members if member.stage != CLIENT}
        if self._me.stage == CLIENT:
            self._choose_stages(lengths)
        if len(lengths) > 1:
            listed = " and ".join(f"stages={each}" for each in sorted(lengths))
            self._warn(f"its workers disagree on the number of stages: {listed}")
        for member in members:
            fits = member.stage == CLIENT or member.stages == self._stages
            if fits and self._me.adjoins(member) and member not in self._edges:
                self._connect(store, member)

    def _choose_stages(self, listed: set[int]) -> None:
        """A client uses workers of one length, and none if it cannot tell which is the right one.

        A roster can hold two, since workers of release 0.3.0 list themselves without a check.
        """
        connected = {member.stages for member in self._edges.keys() - self._forming}
        if self._stages not in listed | connected:
            self._stages = min(listed) if len(listed) == 1 else 0

    def _connect(self, store: dist.Store, member: Member) -> None:
        attend = self._attend_replica if self._me.calls(member) else self.attend_caller
        if attend is not None:
            task = self._edges[member] = asyncio.create_task(self._keep(store, member, attend))
            task.add_done_callback(lambda _: self._edges.pop(member))

    async def _keep(self, store: dist.Store, member: Member, attend: Attendant) -> None:
        if (world := await self._form(store, member)) is None:
            return
        try:
            await attend(Edge(world, member.id))
        except mw.BrokenWorldError as error:
            if error.cause != "left":
                _log.info("pipeline %r lost %s", self._pipeline, _title(member))
            if error.cause == "exited":
                self._roster.strike(member)
        except Exception as error:
            _log.exception("pipeline %r gives up its edge to %s", self._pipeline, _title(member))
            world.abort(repr(error))
        finally:
            await _clean_up(world.destroy)

    async def _form(self, store: dist.Store, member: Member) -> mw.World | None:
        name, rank = edge_name(self._pipeline, self._me, member), int(self._me.calls(member))
        self._forming.add(member)
        try:
            # Unlisted, since both ends may be in one process.
            return await found_async(name, rank, 2, store, self._settings, listed=False)
        except (RuntimeError, ValueError) as error:
            self._warn(f"no edge to {_title(member)}: {error}")
            return None
        finally:
            self._forming.remove(member)

    def _warn(self, warning: str) -> None:
        if warning != self._warning:
            self._warning = warning
            _log.warning("pipeline %r: %s", self._pipeline, warning)


async def _clean_up(action: Callable[[], None]) -> None:
    """On a thread, as a frozen store or peer can hold it up. Cancelling does not call it off."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, action)
    except RuntimeError:  # Python is exiting, and its executors take no more work.
        action()
    else:
        await asyncio.shield(done)


def _title(member: Member) -> str:
    return "a client" if member.stage == CLIENT else f"a replica of stage {member.stage}"
