"""A segment is an input, the stages that give at most one item for one, and an output."""

import contextvars
import functools
import itertools
from collections.abc import AsyncIterable, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas.state import ArenaState
from pytbbobs._pipeline.plan import Stage
from pytbbobs._tasks.native import Native
from pytbbobs.flow._body_nodes import describe_concurrency
from pytbbobs.flow._errors import Failure
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import SOURCE_PRIORITY, InputPort, Node, init_node, make_edge, set_ports

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop

NOT_READY = object()
END = object()


class _StageNode:
    """A stage's node, and what happens when the stage raises."""

    def __init__(self, segment: "Segment", name: str | None, stage: Stage | None = None) -> None:
        kind, function = (stage.kind, stage.function) if stage else ("source", None)
        self.public: Node[Any, Any] = _new_node(segment.graph, kind, name, function)
        self.state = self.public._pytbbobs
        self.state.on_failure = self.fail
        self._segment = segment
        self._on_error = stage.on_error if stage else None

    def fail(self, message: object, exception: BaseException) -> BaseException | None:
        """Returns the exception that ends the pipeline, or None if on_error has dealt with it."""
        if self._on_error is not None and isinstance(exception, Exception):
            try:
                self._on_error(Failure(message, exception, self.public))
                return None
            except BaseException as second:
                if second is not exception and second.__context__ is None:
                    object.__setattr__(second, "__context__", exception)  # it may be frozen
                exception = second
                self.state.add_note(exception, "on_error of stage")
        if isinstance(exception, StopIteration | StopAsyncIteration):
            # Raised from an iterator, it would pass for the end of the results.
            cause, exception = exception, RuntimeError(f"a stage raised {exception!r}")
            exception.__cause__ = cause
        self.state.add_note(exception, "stage")
        if not isinstance(exception, Exception):
            self.state.graph.fail(exception)
            return None
        self.state.graph.failures.seen = True  # it is the consumer's, like the results around it
        self.state.graph.failures.add(exception)
        self._segment.input.stop()
        return exception


def _new_node(graph: Graph, kind: str, name: str | None, body: object = None) -> Node[Any, Any]:
    node: Node[Any, Any] = Node.__new__(Node)
    init_node(node, graph, kind, name, body)
    return node


class Segment:
    def __init__(
        self,
        graph: Graph,
        tokens: int,
        ordered: bool,
        loop: Callable[[], "EventLoop"],
        variables: contextvars.Context,
        *,
        name: str | None,
        stage: Stage | None = None,
        arena: ArenaState | None = None,
    ) -> None:
        self.graph, self._graph, self._loop = graph, graph._pytbbobs, loop
        self.failure: BaseException | None = None  # ends the segment after its last item
        self.head = self._tail = head = _StageNode(self, name, stage)
        head.state.concurrency = 1
        # A later input ranks with the later stages, so that items leave before more come in.
        priority = len(self._graph.nodes) if stage else SOURCE_PRIORITY
        settings = head.state.settings(1, priority, arena=arena, variables=variables)
        self.input = head.state.build(
            _core.add_segment_input, self._graph.core, settings, tokens, NOT_READY
        )
        set_ports(head.public, inputs=())
        self.output = _core.add_segment_output(self.input, ordered)

    def add(self, stage: Stage, concurrency: int, arena: ArenaState | None) -> _StageNode:
        node = _StageNode(self, stage.name, stage)
        state = node.state
        state.concurrency, state.detail = concurrency, describe_concurrency(concurrency)
        core, function = self._graph.core, stage.function
        filters = stage.kind == "filter"
        settings = state.settings(
            1 if stage.is_async else concurrency,
            len(self._graph.nodes),
            arena=arena,
            variables=stage.variables,
        )
        if isinstance(function, Native):
            state.build(
                core.add_native, settings, function._pytbbobs.as_body(filters=filters), filters
            )
            core.keep(function)
        elif stage.is_async:
            hand_over = self._deferred(node, stage, concurrency)
            state.build(core.add_call, settings, hand_over, _core.Style.asynchronous)
        else:
            body = (
                _starting_iterable(function, concurrency > 1)
                if stage.kind == "flat_map"
                else function
            )
            style = _core.Style.filter if filters else _core.Style.map
            state.build(core.add_call, settings, body, style)
        set_ports(node.public)
        self.output.add_stage(state.cores[0])
        make_edge(self._tail.public, node.public)
        self._tail = node
        return node

    def finish(self, successor: "Segment | None") -> None:
        """Connects the last stage to the output, which the next segment or the consumer reads."""
        if successor:
            self._successor = successor
            reader = successor.head.public
            self.output.resume_when_ready(successor.input)
        else:
            reader = _new_node(self.graph, "results", None)
        reader._pytbbobs.cores.append(self.output)
        make_edge(self._tail.public, InputPort(reader, self.output.input(0)))

    def _deferred(
        self, node: _StageNode, stage: Stage, concurrency: int
    ) -> Callable[[Any, int], None]:
        # Made on first use, since the kind of loop is not known yet.
        slots = functools.cache(lambda: self._loop().loop.semaphore(concurrency))
        core, function = node.state.cores, stage.function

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
                async with slots():
                    result, kept = await apply(item)
                failed = False
            except BaseException as exception:
                if self._loop().is_closed():
                    return
                self._loop().explain(exception)
                core[0].count_failure()
                result = node.fail(item, exception)
                kept = failed = result is not None
            if not _core.stopped():
                self.output.complete(core[0], position, result, kept, failed)

        return lambda item, position: self._loop().start(run, item, position)

    async def _read_ahead(self, source: AsyncIterable[Any]) -> Iterator[Any]:
        """Returns once an async generator's first item is there."""
        arrived = self._loop().loop.semaphore(0)

        def wake() -> None:
            arrived.release()
            self._successor.wake()

        items = self._loop().read(source, NOT_READY, wake)
        next(items)
        await arrived.acquire()
        return items

    def wake(self) -> None:
        """Unlike the input's own bound method, this keeps the graph alive."""
        self.input.wake()

    def poll(self, callback: Callable[[], object] | None = None) -> Any:
        """The next result, NOT_READY or END. A failure is raised in its turn."""
        item = self.output.poll(NOT_READY, END, callback)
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
            if item is NOT_READY:
                yield item
                continue
            batch.append(item)
            del item
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch

    def expansions(self, upstream: "Segment", node: _StageNode) -> Generator[Any, None, None]:
        for opened in self._inputs(upstream):
            if opened is NOT_READY:
                yield opened
                continue
            item, first, rest = opened
            try:
                if first:
                    yield first.pop()
                yield from rest
            except Exception as exception:
                node.state.cores[0].count_failure()
                self.failure = node.fail(item, exception)
                if self.failure is not None:
                    return
            del opened, item, rest


def _starting_iterable(
    function: Callable[[Any], Any], in_parallel: bool
) -> Callable[[Any], object]:
    """A generator does nothing until it is read, so its first item is read in parallel too."""

    def start_iterable(item: object) -> object:
        rest = iter(function(item))
        if isinstance(rest, Generator):
            rest = _in_one_context(rest, contextvars.copy_context())
        return item, list(itertools.islice(rest, in_parallel)), rest

    return start_iterable


def _in_one_context(
    generator: Generator[Any, Any, Any], variables: contextvars.Context
) -> Iterator[Any]:
    try:
        while (item := variables.run(next, generator, END)) is not END:
            yield item
    finally:
        variables.run(generator.close)
