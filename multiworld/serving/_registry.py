"""A pipeline's registry, which a worker enters only if its `stages` conflicts with no other."""

import time
from collections.abc import Callable

import torch.distributed as dist

from multiworld._discovery import registry
from multiworld.serving._admission import Admission, RefusedError
from multiworld.serving._record import CLIENT, Entries, Member, Pipeline, deciding_workers


def _unexpired_workers(entries: Entries) -> Entries:
    oldest = time.time() - registry.LEASE
    unexpired = (member for member, renewed in entries.items() if renewed > oldest)
    return {worker: entries[worker] for worker in deciding_workers(unexpired)}


class ServiceRegistry(registry.Registry[Member]):
    """Its thread calls `on_refusal(reason)`, once, if this member is a worker that may not join."""

    def __init__(
        self,
        pipeline: str,
        store: str | dist.Store,
        me: Member,
        probe_timeout: float,
        *,
        on_poll: Callable[[dist.Store, list[Member]], object],
        on_refusal: Callable[[str], object],
    ) -> None:
        super().__init__(Pipeline(pipeline), store, me, on_poll)
        self._admission = Admission(me.stages, probe_timeout)
        self._admitted = me.stage == CLIENT
        self._on_refusal = on_refusal

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, RefusedError):
            self._on_refusal(f"this worker cannot join {self.service.title}: {error}")
            self.stop()
            return
        super()._on_error(error)
        if not isinstance(error, ValueError):
            self._admission.record_in_doubt = True

    def _poll(self, store: dist.Store) -> Entries:
        if not self._admitted:
            return self._register(store)
        _, entries = self._read(store)
        self._admission.recheck(_unexpired_workers(entries), self.me in entries, time.monotonic())
        return self._maintain(store, entries)

    def _register(self, store: dist.Store) -> Entries:
        """Adds this worker if no other conflicts with it, atomically. Otherwise probes those."""
        admission = self._admission
        while True:
            try:
                old, listed = self._read(store)
            except ValueError as error:
                remedy = f"If no member is left, delete the key {self.service.key!r} from the store"
                raise RefusedError(f"{error}. {remedy}") from None
            workers = _unexpired_workers(listed)
            if conflicts := admission.conflicts(workers, time.monotonic()):
                # Overdue for renewal, but not expired.
                due = round(time.time() - registry.LEASE / 2, 1)
                backdated = {m: min(listed[m], due) for m in conflicts if m not in admission.probes}
                if not backdated or self._compare_set(store, old, listed | backdated):
                    admission.on_probed(backdated, time.monotonic())
                    return {}
                continue
            silent = workers.keys() & admission.probes
            if (entries := self._try_update(store, old, listed, silent)) is not None:
                self._admitted = True
                admission.on_registered(_unexpired_workers(entries), time.monotonic())
                return entries
