"""A segment is an input, the stages that give at most one item for one, and an output."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas.state import ArenaState
from pytbbobs._pipeline.async_stage import NOT_READY, AsyncStage
from pytbbobs._pipeline.plan import Stage, Window
from pytbbobs._pipeline.stage_node import StageNode, new_node
from pytbbobs._tasks.native import Native
from pytbbobs.flow._body_nodes import describe_concurrency
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import SOURCE_PRIORITY, InputPort, make_edge, set_ports

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop


class Segment:
    def __init__(
        self,
        graph: Graph,
        window: Window,
        ordered: bool,
        loop: "EventLoop | None",
        variables: contextvars.Context,
        *,
        upstream: "Segment | None" = None,
        stage: Stage | None = None,
        arena: ArenaState | None = None,
    ) -> None:
        """The input reads the source, or else is the batch or flat_map `stage` after `upstream`."""
        self._public, self._graph, self._loop = graph, graph._pytbbobs, loop
        self._async_stages: list[AsyncStage] = []
        name = stage.name if stage else "source"
        if upstream and stage and stage.kind == "flat_map":
            name = f"{upstream._tail.public.name} (reading)"
        self.head = head = StageNode(graph, name, stage, self._stop_input)
        self._tail: StageNode = head
        self._nodes = [head]
        head.state.concurrency = 1
        # A later input ranks with the later stages, so that items leave before more come in.
        priority = len(self._graph.nodes) if stage else SOURCE_PRIORITY
        settings = head.state.settings(1, priority, arena=arena, variables=variables)
        self.input: _core.SegmentInput = head.state.build(
            self._add_input, settings, upstream, stage
        )
        set_ports(head.public, inputs=())
        self.output = _core.add_segment_output(self.input, ordered, *window)

    def _add_input(
        self, settings: _core.BodySettings, upstream: "Segment | None", stage: Stage | None
    ) -> _core.SegmentInput:
        if not (upstream and stage):
            return _core.add_segment_input(self._graph.core, settings, NOT_READY)
        if stage.kind == "batch":
            return _core.add_batch_input(upstream.output, settings, NOT_READY, stage.batch_size)
        expanding = upstream._tail.state.cores[0]
        return _core.add_flat_map_input(upstream.output, settings, NOT_READY, expanding)

    def add(self, stage: Stage, concurrency: int, arena: ArenaState | None) -> _core.Node:
        node = StageNode(self._public, stage.name, stage, self._stop_input)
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
            assert self._loop
            awaited = AsyncStage(stage, node, concurrency, self._loop, self._wake_successor)
            self._async_stages.append(awaited)
            state.build(core.add_call, settings, awaited.hand_over, _core.Style.asynchronous)
        else:
            body = _expanding(function, concurrency > 1) if stage.kind == "flat_map" else function
            style = _core.Style.filter if filters else _core.Style.map
            state.build(core.add_call, settings, body, style)
        set_ports(node.public)
        self.output.add_stage(state.cores[0])
        make_edge(self._tail.public, node.public)
        self._tail = node
        self._nodes.append(node)
        return state.cores[0]

    def finish(self, successor: "Segment | None") -> None:
        """Connects the last stage to the output, which the next segment or the consumer reads."""
        if successor:
            self._successor = successor
            reader = successor.head.public
        else:
            reader = new_node(self._public, "results", None)
        reader._pytbbobs.cores.append(self.output)
        make_edge(self._tail.public, InputPort(reader, self.output.input(0)))

    def discard(self) -> None:
        """Lets go of the items that an unfinished run left, and of the user's functions."""
        self.output.discard()
        for node in self._nodes:
            node.forget_handler()
        for stage in self._async_stages:
            stage.discard()

    def wake(self) -> None:
        """Unlike the input's own bound method, this keeps the graph alive."""
        self.input.wake()

    def _wake_successor(self) -> None:
        self._successor.wake()

    def _stop_input(self) -> None:
        self.input.stop()


def _expanding(function: Callable[[Any], Any], in_parallel: bool) -> Callable[[Any], object]:
    expand = _core.expand
    return lambda item: expand(item, function(item), in_parallel)
