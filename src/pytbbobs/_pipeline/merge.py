"""Several sources at once. Each has its own thread or task, so a blocked one holds up no other."""

import contextvars
import threading
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas.arena_cpus import ArenaCpus
from pytbbobs._pipeline.intake import Intake, Waiter
from pytbbobs._pipeline.reader import Reader
from pytbbobs._pipeline.segment import Segment
from pytbbobs._pipeline.stage import END

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop


class Merge:
    def __init__(self, graph: _core.Graph, segment: Segment, sources: int) -> None:
        self.graph, self.segment = graph, segment
        self.intake = Intake(graph, segment.input)
        self._lock = threading.Lock()  # guards the next
        self._open = sources
        if not sources:
            segment.input.stop()

    def end_source(self, exception: BaseException | None) -> None:
        """The first failure ends them all."""
        with self._lock:
            was_open = self._open
            self._open = left = was_open - 1 if exception is None else 0
        if was_open > 0 and exception is not None:
            self.segment.input.count_failure()
            self.segment.fail_source(exception)
        elif left == 0:
            self.segment.input.stop()

    async def read_async(self, source: AsyncIterable[Any], loop: "EventLoop") -> None:
        iterator, intake = None, self.intake
        try:
            async for item in (iterator := aiter(source)):
                if not (intake.try_put(item) or await intake.put_async(item, None, loop.loop)):
                    return
                del item
                await loop.loop.let_others_run()
            self.end_source(None)
        except BaseException as exception:
            if not loop.closed:
                loop.explain(exception)
                self.end_source(exception)
        finally:
            if close := getattr(iterator, "aclose", None):
                await close()


class MergeReader(Reader):
    def __init__(
        self,
        merge: Merge,
        source: Iterable[Any],
        variables: contextvars.Context,
        cpus: Sequence[ArenaCpus],
    ) -> None:
        super().__init__(merge.graph, merge.segment, source, variables, cpus)
        self._merge, self._reading = merge, False
        self._waiter: Waiter | None = None

    def _read_while_there_is_room(self, iterator: Iterator[Any]) -> bool:
        accepted = self._waiter.accepted if self._waiter else True
        intake = self._merge.intake
        while accepted and not self._merge.graph.cancelled():
            self._reading = True
            try:
                item = next(iterator, END)
            except BaseException as exception:
                self._fail(exception)
                return True
            finally:
                self._reading = False
            if item is END:
                self._merge.end_source(None)
                return True
            if (accepted := intake.try_put(item)) is None:
                self._waiter = Waiter(item, self._resume)
                intake.add(self._waiter)
                return False
            del item
        return True

    def _fail(self, exception: BaseException) -> None:
        self._merge.end_source(exception)

    def is_reading(self) -> bool:
        return self._reading
