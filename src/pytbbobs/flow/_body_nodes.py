"""Nodes that run your code."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Literal, TypeVar

from pytbbobs import _checks, _core
from pytbbobs._native import Native, fits_int64
from pytbbobs.flow._errors import GraphStateError
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import MOST_PORTS, SOURCE_PRIORITY, BodyPort, Holder, InputPort, Node

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
Policy = Literal["queueing", "rejecting"]

unlimited: Final = 0
"""A concurrency: as many bodies at once as the arena has threads."""
serial: Final = 1
"""A concurrency: one body at a time, in the order of arrival."""


def check_iterable(name: str, value: object) -> None:
    if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        hint = ": call it, if it is a generator function" if callable(value) else ""
        raise TypeError(f"{name} must be iterable, not {value!r}{hint}")


def start_source(core: _core.Source, iterable: Iterable[object]) -> None:
    if type(iterable) is range and fits_int64(iterable):
        core.start_counting(iterable.start, iterable.step, len(iterable))
    else:
        core.start(iter(iterable))


class InputNode(Holder[Any, Out]):
    """Sends an iterable's items, once activated.

    It reads one item ahead of a successor that refuses, and has no limit before one that queues.
    """

    _kind = "input"
    _reservable = True

    def __init__(self, graph: Graph, iterable: Iterable[Out], *, name: str | None = None) -> None:
        check_iterable("iterable", iterable)
        super().__init__(graph, name)
        self._iterable = iterable
        self._active = False
        self._concurrency = serial
        self._variables = contextvars.copy_context()
        self._source = self._build(graph._core.add_input, self._settings(serial, SOURCE_PRIORITY))
        self._one_out()

    def activate(self) -> None:
        """Calls `iter()` on the iterable and starts sending. Needed again after each reset."""
        _core.require_running()
        if self.graph.is_cancelled():
            self.graph._put_result(_core.CANCELLED)
        elif not self._active:
            self.graph._warn_if_misplaced()
            self._variables.copy().run(start_source, self._source, self._iterable)
            self._active = True

    def _reset(self, clear_edges: bool) -> None:
        super()._reset(clear_edges)
        self._active = False


class _BodyNode(Node[In, Out]):
    def _start(
        self,
        graph: Graph,
        concurrency: int,
        body: object,
        policy: str,
        priority: int,
        name: str | None,
    ) -> _core.BodySettings:
        concurrency = _checks.within("concurrency", concurrency, 0, also=" (0 is flow.unlimited)")
        if not isinstance(body, Native) or not isinstance(self, FunctionNode):
            _checks.function("body", body)
        _checks.one_of("policy", policy, ("queueing", "rejecting"))
        priority = _checks.within("priority", priority, 0)
        Node.__init__(self, graph, name, body)
        self._concurrency = concurrency
        self._detail = describe_concurrency(concurrency) + f", {policy}"
        if priority:
            self._detail += f", priority {priority}"
        return self._settings(concurrency, priority, rejecting=policy == "rejecting")


def describe_concurrency(concurrency: int) -> str:
    return {unlimited: "unlimited", serial: "serial"}.get(concurrency, f"{concurrency} at once")


class FunctionNode(_BodyNode[In, Out]):
    """Calls `body(message)`, and sends the result to every successor.

    At its concurrency limit, a "queueing" node keeps a message for later and a "rejecting" one
    refuses it. Among the graph's waiting bodies, those of higher priority run first.
    """

    _kind = "function"

    def __init__(
        self,
        graph: Graph,
        concurrency: int,
        body: Callable[[In], Out] | Native,
        *,
        policy: Policy = "queueing",
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        function = body._as_body() if isinstance(body, Native) else None
        settings = self._start(graph, concurrency, body, policy, priority, name)
        if function:
            self._native = body
            self._build(graph._core.add_native, settings, function, False)
        else:
            self._build(graph._core.add_call, settings, body, _core.Style.map)
        self._one_in_one_out()


def body_ports(node: Node[Any, Any], count: int) -> tuple[BodyPort, ...]:
    cores = [node._cores[0].output(0), *(node._extra_output() for _ in range(count - 1))]
    return tuple(BodyPort(node, core, str(index)) for index, core in enumerate(cores[:count]))


class MultifunctionNode(_BodyNode[In, Any]):
    """Calls `body(message, ports)`, which sends any number of messages with `ports[i].try_put`."""

    _kind = "multifunction"

    def __init__(
        self,
        graph: Graph,
        concurrency: int,
        body: Callable[[In, Sequence[BodyPort]], object],
        outputs: int = 2,
        *,
        policy: Policy = "queueing",
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        outputs = _checks.within("outputs", outputs, 1, MOST_PORTS)
        settings = self._start(graph, concurrency, body, policy, priority, name)
        core = self._build(
            graph._core.add_call, settings, lambda m: body(m, ports), _core.Style.consume
        )
        self.inputs = (InputPort(self, core.input(0)),)
        ports: Sequence[BodyPort] = body_ports(self, outputs)
        self.outputs = ports


class Gateway:
    """How work outside the graph sends its results in. It does nothing after a cancellation."""

    def __init__(self, node: "AsyncNode[Any]") -> None:
        self._node = node
        self._reservations = 0

    def _is_void(self) -> bool:
        return self._node._gateway is not self or self._node.graph.is_cancelled()

    def _reserve(self, change: int) -> None:
        graph = self._node.graph
        if self._is_void():
            return
        with graph._lock:
            if self._is_void():
                return
            if self._reservations + change < 0:
                raise GraphStateError(
                    "release_wait() has no reserve_wait() to match: call it first"
                )
            self._reservations += change
            graph._async_reservations += change
            graph._update_reservations()

    def reserve_wait(self) -> None:
        """Keeps the graph's waits from returning until a matching `release_wait()`."""
        self._reserve(+1)

    def release_wait(self) -> None:
        """Undoes one `reserve_wait()`."""
        self._reserve(-1)

    def try_put(self, message: object) -> bool:
        """Sends a message to the node's successors, and returns whether any accepted it."""
        if self._is_void():
            return False
        with self._node.graph._lock:
            return not self._is_void() and bool(
                self._node.outputs[0]._core.send(message) & _core.ACCEPTED
            )

    def __repr__(self) -> str:
        return f"<pytbbobs.flow.Gateway of {self._node._label!r}>"


class AsyncNode(_BodyNode[In, Any]):
    """Calls `body(message, gateway)`, which hands the message to something outside the graph."""

    _kind = "async"

    def __init__(
        self,
        graph: Graph,
        concurrency: int,
        body: Callable[[In, Gateway], object],
        *,
        policy: Policy = "queueing",
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        self._gateway = Gateway(self)
        settings = self._start(graph, concurrency, body, policy, priority, name)
        self._build(
            graph._core.add_call, settings, lambda m: body(m, self._gateway), _core.Style.consume
        )
        self._one_in_one_out()

    def gateway(self) -> Gateway:
        """The gateway that bodies get until the next reset."""
        return self._gateway

    def _reset(self, clear_edges: bool) -> None:
        super()._reset(clear_edges)
        self._gateway = Gateway(self)


class ContinueNode(_BodyNode[object, Out]):
    """Calls `body()` each time it has had as many messages as it has predecessors.

    `predecessors` adds to the number of edges. The body's result goes to every successor.
    """

    _kind = "continue"

    def __init__(
        self,
        graph: Graph,
        body: Callable[[], Out],
        *,
        predecessors: int = 0,
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        predecessors = _checks.within("predecessors", predecessors, 0, 2**30)
        settings = self._start(graph, unlimited, body, "queueing", priority, name)
        self._detail = f"priority {priority}" if priority else ""
        self._build(graph._core.add_continue, settings, body, predecessors)
        self._one_in_one_out()

    def try_put(self, message: object = None) -> bool:
        """Signals the node, as a predecessor would."""
        return super().try_put(message)
