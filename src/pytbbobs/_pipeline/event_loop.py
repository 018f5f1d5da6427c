"""Runs a pipeline's coroutines: on the consumer's loop under `async for`, or on its own."""

import asyncio
import collections
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from typing import Any


class EventLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._stop = asyncio.Event()
        self._loop = loop or asyncio.new_event_loop()
        self.thread = None
        if loop is None:
            self.thread = threading.Thread(target=self._serve, name="pipeline loop", daemon=True)
            self.thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())

    def call(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and so has the pipeline
            self._loop.call_soon_threadsafe(function, *args)

    def start(self, function: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """From any thread. The task gets a copy of the caller's context variables."""
        self.call(self._create_task, contextvars.copy_context(), function, args)

    def _create_task(
        self,
        variables: contextvars.Context,
        function: Callable[..., Coroutine[Any, Any, None]],
        args: tuple[object, ...],
    ) -> None:
        if not self._closed:
            task = self._loop.create_task(function(*args), context=variables)
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        self.call(self._stop.set if self.thread else self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in self.tasks:
            task.cancel()

    def read(
        self, source: AsyncIterable[Any], not_ready: object, wake: Callable[[], None]
    ) -> Iterator[Any]:
        """Yields the source's items, and `not_ready` while the next is on its way.

        One task does all the reading, since a generator may hold a timeout or a task group open.
        """
        requests = asyncio.Semaphore(0)
        replies: collections.deque[tuple[Any, BaseException | None]] = collections.deque()

        async def drive() -> None:
            iterator = None
            try:
                iterator = aiter(source)
                while await requests.acquire():
                    replies.append((await anext(iterator), None))
                    wake()
            except BaseException as exception:
                replies.append((None, exception))
                wake()
            finally:
                if close := getattr(iterator, "aclose", None):
                    await close()

        self.start(drive)
        while True:
            self.call(requests.release)
            while not replies:
                yield not_ready
            item, exception = replies.popleft()
            if isinstance(exception, StopAsyncIteration):
                return
            if exception is not None:
                raise exception
            yield item
            del item
