"""Lets several producers put items into a pipeline, and has them wait in turn for room."""

import collections
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytbbobs import _core

if TYPE_CHECKING:
    from pytbbobs._runtime.loops import Loop


class Waiter:
    """An item that has found no room. `accepted` is None until it goes in, or the input ends."""

    accepted: bool | None = None

    def __init__(self, item: object, wake: Callable[[], object]) -> None:
        self.item, self.wake = item, wake


class Intake:
    def __init__(self, graph: _core.Graph, first: _core.SegmentInput) -> None:
        self._graph, self._try_put = graph, first.try_put
        self._lock = threading.RLock()  # guards the waiters
        self._waiters: collections.OrderedDict[Waiter, None] = collections.OrderedDict()
        self._on_room = self._admit
        graph.keep(self._on_room)

    def try_put(self, item: object) -> bool | None:
        """False if the input has ended, and None if the item would have to wait."""
        return None if self._waiters else self._try_put(item, self._on_room)

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters[waiter] = None
            self._admit()

    def withdraw(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters.pop(waiter, None)

    def _admit(self) -> None:
        with self._lock:
            while self._waiters:
                waiter = next(iter(self._waiters))
                if (accepted := self._try_put(waiter.item, self._on_room)) is None:
                    return
                waiter.accepted, waiter.item = accepted, None
                self._waiters.pop(waiter, None)
                waiter.wake()

    def put(self, item: object, timeout: float | None) -> bool | None:
        """As try_put, after waiting."""
        turn = _core.Latch()
        waiter = Waiter(item, turn.set)
        try:
            self.add(waiter)
            turn.wait(timeout)
        finally:
            self.withdraw(waiter)
        return waiter.accepted

    async def put_async(self, item: object, timeout: float | None, loop: "Loop") -> bool | None:
        turn = loop.semaphore(0)
        waiter = Waiter(item, lambda: loop.call(turn.release))
        try:
            self.add(waiter)
            if waiter.accepted is None:
                await loop.acquire(turn, timeout)
        finally:
            self.withdraw(waiter)
        return waiter.accepted
