"""Several sources at once. Each has its own thread or task, so a blocked one holds up no other."""

import contextvars
import threading
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas.arena_cpus import ArenaCpus
from pytbbobs._pipeline.intake import Intake
from pytbbobs._pipeline.reader import Reader
from pytbbobs._pipeline.segment import Segment
from pytbbobs._pipeline.stage import END

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop


class Merge:
    def __init__(self, graph: _core.Graph, segment: Segment, sources: int) -> None:
        self.graph, self.segment = graph, segment
        self.intake = Intake(segment.input)
        self._lock = threading.Lock()  # guards the next
        self._open = sources
        if not sources:
            segment.input.stop()

    def end_source(self, exception: BaseException | None) -> None:
        """The first failure ends them all."""
        with self._lock:
            was_open = self._open
            self._open = was_open - 1 if exception is None else 0
        if was_open > 0 and exception is not None:
            self.segment.input.count_failure()
            self.segment.fail_source(exception)
        elif was_open == 1:
            self.segment.input.stop()

    async def read_async(self, source: AsyncIterable[Any], loop: "EventLoop") -> None:
        from pytbbobs._pipeline.event_loop import timed_next

        iterator, intake = None, self.intake
        try:
            iterator = aiter(source)
            while True:
                try:
                    item = await timed_next(iterator, self.segment.input)
                except StopAsyncIteration:
                    break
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
        self._merge, self._reading, self._has_waited = merge, False, False

    def _read_while_there_is_room(self, iterator: Iterator[Any]) -> bool:
        accepted = self._segment.input.withdraw(self._resume) if self._has_waited else True
        while accepted and not self._merge.graph.cancelled():
            self._reading = True
            _core.begin_call(self._segment.input, id(self))
            try:
                item = next(iterator, END)
            except BaseException as exception:
                self._fail(exception)
                return True
            finally:
                self._reading = False
                _core.end_call(self._segment.input, id(self))
            if item is END:
                self._merge.end_source(None)
                return True
            if (accepted := self._segment.input.try_put(item, self._resume)) is None:
                self._has_waited = True
                return False
            del item
        return True

    def _fail(self, exception: BaseException) -> None:
        self._merge.end_source(exception)

    def is_reading(self) -> bool:
        return self._reading
