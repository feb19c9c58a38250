"""A client for code without an event loop: a `Client` whose loop runs on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

import torch
import torch.distributed as dist

from multiworld._checks import Seconds
from multiworld._codec.payload import Snapshot
from multiworld.serving import _streams
from multiworld.serving._client import Client, ClientSession
from multiworld.serving._errors import ServingError
from multiworld.serving._loop_thread import ThreadSafeEvent, loop_thread
from multiworld.serving._pool import TRIES

_NOT_OPEN = "call a BlockingClient inside its `with` block"
_ENDED = object()


class BlockingClient:
    """Calls the pipeline `name`, inside a `with` block. Any number of threads may share it.

    Its arguments, methods and errors are those of `Client`, without `await` and `async`.
    """

    def __init__(
        self,
        name: str,
        store: str | dist.Store,
        *,
        timeout: Seconds = 60.0,
        tries: int = TRIES,
        **options: Any,
    ) -> None:
        self._client = Client(name, store, timeout=timeout, tries=tries, **options)
        self._loop: _ClientLoop | None = None

    def __enter__(self) -> "BlockingClient":
        if self._loop is not None:
            raise RuntimeError("this client is open already")
        self._loop = _ClientLoop(self._client)
        return self

    def __exit__(self, *exception: object) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close()

    def call(self, payload: Any, *, timeout: Seconds | None = None) -> Any:
        """As `Client.call`."""
        request = Snapshot(payload)
        del payload
        return self._open_loop().call(request, lambda: self._client._call(request, timeout, None))

    def stream(self, payload: Any, *, timeout: Seconds | None = None) -> Generator[Any, None, None]:
        """As `Client.stream`."""
        request = Snapshot(payload)
        del payload
        return self._open_loop().stream(request, self._client._stream(request, timeout, None))

    def session(self) -> "BlockingSession":
        """As `Client.session`."""
        return BlockingSession(self._open_loop(), self._client.session())

    def _open_loop(self) -> "_ClientLoop":
        if (loop := self._loop) is None:
            raise RuntimeError(_NOT_OPEN)
        return loop


class BlockingSession:
    """What `BlockingClient.session` returns."""

    def __init__(self, loop: "_ClientLoop", session: ClientSession) -> None:
        self._loop = loop
        self._session = session

    def __enter__(self) -> "BlockingSession":
        self._loop.run(self._session.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(RuntimeError):  # The client has closed, and the session with it.
            self._loop.run(self._session.__aexit__)

    def call(self, payload: Any, *, timeout: Seconds | None = None) -> Any:
        request = Snapshot(payload)
        del payload
        return self._loop.call(request, lambda: self._session._call(request, timeout))

    def stream(self, payload: Any, *, timeout: Seconds | None = None) -> Generator[Any, None, None]:
        request = Snapshot(payload)
        del payload
        return self._loop.stream(request, self._session._stream(request, timeout))


class _ClientLoop:
    """Keeps a `Client` open on a thread. Its public methods are for the user's threads."""

    def __init__(self, client: Client) -> None:
        self._pid = os.getpid()
        self._transfer_stream = _streams.TransferStream()
        self._lock = threading.Lock()  # Guards the next two.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._started, stop = threading.Event(), ThreadSafeEvent()
        main = self._keep_open(client, _streams.gpu_for(None), stop)
        with contextlib.ExitStack() as stack:
            stack.enter_context(loop_thread("mw-client", main, stop.set, self._on_end))
            self._started.wait()
            if self._loop is not None:  # Otherwise leaving the block raises the client's error.
                self._exit_stack: contextlib.ExitStack = stack.pop_all()

    def close(self) -> None:
        self._exit_stack.close()

    def call(self, request: Snapshot, send: Callable[[], Awaitable[Any]]) -> Any:
        _prepare(request)
        return self.run(send, request)

    def stream(
        self, request: Snapshot, items: AsyncGenerator[Any, None]
    ) -> Generator[Any, None, None]:
        _prepare(request)
        return self._read(request, items)

    def run(self, start: Callable[[], Awaitable[Any]], request: Snapshot | None = None) -> Any:
        """Returns the result of `await start()` on the loop, which may send `request`."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process cannot use its parent's client: open another")
        with self._lock:
            if self._loop is None:
                raise RuntimeError(_NOT_OPEN)
            future = asyncio.run_coroutine_threadsafe(self._await(start, request), self._loop)
            self._pending.add(future)
        try:
            result = future.result()
        except concurrent.futures.CancelledError:
            raise ServingError("the client was closed during the call") from None
        finally:
            future.cancel()  # After a KeyboardInterrupt, this abandons the request.
            with self._lock:
                self._pending.discard(future)
            del future  # Otherwise an error's traceback forms a cycle that keeps the tensors.
        _streams.record_current_stream(result)
        return result

    def _read(
        self, request: Snapshot, items: AsyncGenerator[Any, None]
    ) -> Generator[Any, None, None]:
        """If the reader stops early, `items` is dropped, and asyncio then closes it on its loop."""
        while (item := self.run(lambda: anext(items, _ENDED), request)) is not _ENDED:
            yield item

    async def _await(self, start: Callable[[], Awaitable[Any]], request: Snapshot | None) -> Any:
        self._transfer_stream.activate_for(request)
        self._transfer_stream.activate_for(result := await start())
        return result

    async def _keep_open(self, client: Client, gpu: int | None, stop: ThreadSafeEvent) -> None:
        _streams.use_gpu(gpu)
        async with client:
            with self._lock:
                self._loop = asyncio.get_running_loop()
            self._started.set()
            try:
                await stop.wait()
            finally:
                with self._lock:
                    self._loop = None

    def _on_end(self) -> None:
        self._started.set()
        with self._lock:
            for future in self._pending:
                future.cancel()


def _prepare(request: Snapshot) -> None:
    """Waits for the request's kernels, since the loop's thread sends it on another CUDA stream."""
    request.copy_shared_tensors()
    if (completion := _streams.record_completion(request)) is not None:
        device, event = completion
        with torch.cuda.device(device):
            event.synchronize()
