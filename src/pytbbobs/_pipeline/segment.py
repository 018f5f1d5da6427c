"""A segment is a feeder, the stages that map one item to at most one, and an outlet."""

import contextvars
import itertools
from collections.abc import AsyncIterable, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._live_arena import LiveArena
from pytbbobs._native import Native
from pytbbobs._pipeline.plan import Stage
from pytbbobs.flow._body_nodes import describe_concurrency
from pytbbobs.flow._errors import Failure
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import SOURCE_PRIORITY, InputPort, Node, make_edge

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop

STARVED = object()
END = object()


class _Part(Node[Any, Any]):
    _kind = "stage"

    def __init__(self, segment: "Segment", name: str | None, stage: Stage | None = None) -> None:
        function = stage.function if stage else None
        self._kind = stage.kind if stage else "source"  # type: ignore[misc]
        super().__init__(segment.graph, name, function)
        self._segment = segment
        self._on_error = stage.on_error if stage else None

    def _fail(self, message: object, exception: BaseException) -> BaseException | None:
        """Returns the exception that ends the pipeline, or None if on_error has dealt with it."""
        if self._on_error is not None and isinstance(exception, Exception):
            try:
                self._on_error(Failure(message, exception, self))
                return None
            except BaseException as second:
                if second is not exception and second.__context__ is None:
                    object.__setattr__(second, "__context__", exception)  # it may be frozen
                exception = second
                self._add_note(exception, "on_error of stage")
        if isinstance(exception, StopIteration | StopAsyncIteration):
            # Raised from an iterator, it would pass for the end of the results.
            cause, exception = exception, RuntimeError(f"a stage raised {exception!r}")
            exception.__cause__ = cause
        self._add_note(exception, "stage")
        if not isinstance(exception, Exception):
            self.graph._fail(exception)
            return None
        self.graph._failures.seen = True  # it is the consumer's, like the results around it
        self.graph._failures.add(exception)
        self._segment.feeder.stop()
        return exception


class _Outlet(Node[Any, Any]):
    _kind = "results"


class Segment:
    def __init__(
        self,
        graph: Graph,
        credits: int,
        ordered: bool,
        loop: Callable[[], "EventLoop"],
        variables: contextvars.Context,
        *,
        name: str | None,
        stage: Stage | None = None,
        live: LiveArena | None = None,
    ) -> None:
        self.graph, self._loop = graph, loop
        self.failure: BaseException | None = None  # ends the segment after its last item
        self.head = self._tail = head = _Part(self, name, stage)
        head._concurrency = 1
        # A later feeder ranks with the later stages, so that items leave before more come in.
        priority = len(graph._nodes) if stage else SOURCE_PRIORITY
        settings = head._settings(1, priority, live=live, variables=variables)
        self.feeder: _core.Feeder = head._build(graph._core.add_feeder, settings, credits, STARVED)
        head._one_out()
        self.outlet = graph._core.add_outlet(self.feeder, ordered)

    def add(self, stage: Stage, concurrency: int, live: LiveArena | None) -> _Part:
        part = _Part(self, stage.name, stage)
        part._concurrency, part._detail = concurrency, describe_concurrency(concurrency)
        core, function = self.graph._core, stage.function
        filters = stage.kind == "filter"
        settings = part._settings(
            1 if stage.is_async else concurrency,
            len(self.graph._nodes),
            live=live,
            variables=stage.variables,
        )
        if isinstance(function, Native):
            part._build(core.add_native, settings, function._as_body(filters=filters), filters)
            core.keep(function)
        elif stage.is_async:
            hand_over = self._deferred(part, stage, concurrency)
            part._build(core.add_call, settings, hand_over, _core.Style.deferred)
        else:
            body = _opening(function, concurrency > 1) if stage.kind == "flat_map" else function
            style = _core.Style.filter if filters else _core.Style.map
            part._build(core.add_call, settings, body, style)
        part._one_in_one_out()
        self.outlet.add_stage(part._cores[0])
        make_edge(self._tail, part)
        self._tail = part
        return part

    def seal(self, successor: "Segment | None") -> None:
        """Connects the last stage to the outlet, which the next segment or the consumer reads."""
        if successor:
            self._successor = successor
            node: Node[Any, Any] = successor.head
            self.outlet.resume_when_ready(successor.feeder)
        else:
            node = _Outlet(self.graph, None)
        node._cores.append(self.outlet)
        make_edge(self._tail, InputPort(node, self.outlet.input(0)))

    def _deferred(self, part: _Part, stage: Stage, concurrency: int) -> Callable[[Any, int], None]:
        import asyncio

        slots = asyncio.Semaphore(concurrency)
        core, function = part._cores, stage.function

        async def apply(item: object) -> tuple[object, bool]:
            result = function(item)
            if stage.kind == "flat_map" and isinstance(result, AsyncIterable):
                return (item, [], await self._read_ahead(result)), True
            result = await result
            if stage.kind == "filter":
                return item, bool(result)
            return ((item, [], result) if stage.kind == "flat_map" else result), True

        async def run(item: object, position: int) -> None:
            try:
                async with slots:
                    result, kept = await apply(item)
                failed = False
            except BaseException as exception:
                if self._loop().is_closed():
                    return
                core[0].count_failure()
                result = part._fail(item, exception)
                kept = failed = result is not None
            if not _core.stopped():
                self.outlet.complete(core[0], position, result, kept, failed)

        return lambda item, position: self._loop().start(run, item, position)

    async def _read_ahead(self, source: AsyncIterable[Any]) -> Iterator[Any]:
        """Returns once an async generator's first item is there."""
        import asyncio

        arrived = asyncio.Event()

        def wake() -> None:
            arrived.set()
            self._successor.wake()

        items = self._loop().read(source, STARVED, wake)
        next(items)
        await arrived.wait()
        return items

    def wake(self) -> None:
        """Unlike the feeder's own bound method, this keeps the graph alive."""
        self.feeder.wake()

    def poll(self, callback: Callable[[], object] | None = None) -> Any:
        """The next result, STARVED or END. A failure is raised in its turn."""
        item = self.outlet.poll(STARVED, END, callback)
        if item is END and self.failure is not None:
            raise self.failure
        return item

    def _inputs(self, upstream: "Segment") -> Iterator[Any]:
        try:
            while (item := upstream.poll()) is not END:
                yield item
                del item
        except Exception as failure:
            self.failure = failure

    def batches(self, upstream: "Segment", size: int) -> Generator[Any, None, None]:
        batch = []
        for item in self._inputs(upstream):
            if item is STARVED:
                yield item
                continue
            batch.append(item)
            del item
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch

    def expansions(self, upstream: "Segment", part: _Part) -> Generator[Any, None, None]:
        for opened in self._inputs(upstream):
            if opened is STARVED:
                yield opened
                continue
            item, first, rest = opened
            try:
                if first:
                    yield first.pop()
                yield from rest
            except Exception as exception:
                part._cores[0].count_failure()
                self.failure = part._fail(item, exception)
                if self.failure is not None:
                    return
            del opened, item, rest


def _opening(function: Callable[[Any], Any], in_parallel: bool) -> Callable[[Any], object]:
    """A generator does nothing until it is read, so its first item is read in parallel too."""

    def open_expansion(item: object) -> object:
        rest = iter(function(item))
        if isinstance(rest, Generator):
            rest = _in_one_context(rest, contextvars.copy_context())
        return item, list(itertools.islice(rest, in_parallel)), rest

    return open_expansion


def _in_one_context(
    generator: Generator[Any, Any, Any], variables: contextvars.Context
) -> Iterator[Any]:
    try:
        while (item := variables.run(next, generator, END)) is not END:
            yield item
    finally:
        variables.run(generator.close)
