"""A line of progress on standard error, shown only on a terminal."""

import contextlib
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Self, TypeVar

T = TypeVar("T")


class Progress:
    def __init__(self, total: float | None, unit: str) -> None:
        self._total, self._unit = total, unit
        self._done = 0.0
        self._started = time.monotonic()
        self._next_draw = self._started + 0.2 if sys.stderr.isatty() else float("inf")
        self._drawn = False

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        now = time.monotonic()
        if now < self._next_draw:
            return
        self._next_draw, self._drawn = now + 0.1, True
        share = f" of {self._total:,.0f} ({self._done / self._total:.0%})" if self._total else ""
        rate = self._done / (now - self._started)
        line = f"{self._done:,.0f} {self._unit}{share}, {rate:,.1f} a second"
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def follow(self, items: Generator[T, None, None]) -> Iterator[T]:
        with self, contextlib.closing(items):
            for item in items:
                self.advance()
                yield item

    async def follow_async(self, items: AsyncGenerator[T, None]) -> AsyncIterator[T]:
        with self:
            async with contextlib.aclosing(items):
                async for item in items:
                    self.advance()
                    yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
