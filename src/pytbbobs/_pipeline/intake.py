"""Lets several producers put items into a pipeline, and has them wait in turn for room."""

import functools
from typing import TYPE_CHECKING

from pytbbobs import _core

if TYPE_CHECKING:
    from pytbbobs._runtime.loops import Loop


class Intake:
    """Each method gives False if the input has ended, and None if the item found no room."""

    def __init__(self, first: _core.SegmentInput) -> None:
        self._first = first
        first.open_to_producers(first.admit_waiting)

    def try_put(self, item: object) -> bool | None:
        return self._first.try_put(item, None)

    def put(self, item: object, timeout: float | None) -> bool | None:
        turn = _core.Latch()
        wake = turn.set
        try:
            if (accepted := self._first.try_put(item, wake)) is None:
                turn.wait(timeout)
        finally:
            after_waiting = self._first.withdraw(wake)
        return after_waiting if accepted is None else accepted

    async def put_async(self, item: object, timeout: float | None, loop: "Loop") -> bool | None:
        turn = loop.semaphore(0)
        wake = functools.partial(loop.call, turn.release)
        try:
            if (accepted := self._first.try_put(item, wake)) is None:
                await loop.acquire(turn, timeout)
        finally:
            after_waiting = self._first.withdraw(wake)
        return after_waiting if accepted is None else accepted
