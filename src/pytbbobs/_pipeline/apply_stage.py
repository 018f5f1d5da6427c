"""A stage that is one function of all the items. Its own thread reads it, as it would a source."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Self

from pytbbobs import _core
from pytbbobs._pipeline.stage import END, NOT_READY


class ItemIterator:
    """The items that leave the segment before."""

    def __init__(self, graph: _core.Graph, output: _core.SegmentOutput) -> None:
        self._graph, self._await_next = graph, output.await_next
        self.has_ended = False
        self.failure: BaseException | None = None

    def get(self, timeout: float | None) -> Any:
        """Gives END at the end, and NOT_READY at the timeout. Raises a failure in its turn."""
        if self.has_ended:
            return END
        try:
            item = self._await_next(timeout, NOT_READY, END)
        except Exception as exception:
            self.has_ended, self.failure = True, exception
            raise
        if item is END:
            if self._graph.cancelled():
                raise GeneratorExit  # code after the function's loop must not take this for the end
            self.has_ended = True
        return item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (item := self.get(None)) is END:
            raise StopIteration
        return item


def applied(
    function: Callable[[ItemIterator], Iterable[Any]],
    upstream: ItemIterator,
    results: _core.SegmentInput,
) -> Generator[Any, None, None]:
    try:
        if (items := function(upstream)) is None:
            raise TypeError("the function of an apply stage must return or yield items, not None")
        yield from items
    except GeneratorExit:
        return
    except Exception as exception:
        if exception is not upstream.failure:
            raise
        results.fail_at_end(exception)  # it has its own stage's note already
    finally:
        upstream.failure = None
