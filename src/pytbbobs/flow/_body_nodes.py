"""Nodes that run your code."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Literal, TypeVar

from pytbbobs import _core
from pytbbobs._runtime import checks
from pytbbobs._runtime.subclassing import HasState
from pytbbobs._runtime.variables import copy_for_later_calls
from pytbbobs._tasks.native import Native, fits_int64
from pytbbobs.flow._errors import GraphStateError
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import (
    MAX_PORTS,
    SOURCE_PRIORITY,
    BodyPort,
    BufferingNode,
    Node,
    init_node,
    set_ports,
)
from pytbbobs.flow._node_state import NodeState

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
        if hasattr(value, "__aiter__"):
            hint = ": only a Pipeline can read an async iterable"
        raise TypeError(f"{name} must be iterable, not {value!r}{hint}")


def starter(core: _core.Source, iterable: Iterable[object]) -> Callable[[], None]:
    """Calls `iter()` now, so that what it returns runs none of the user's code."""
    if type(iterable) is range and fits_int64(iterable):
        return functools.partial(core.start_counting, iterable.start, iterable.step, len(iterable))
    return functools.partial(core.start, iter(iterable))


class _Activation:
    def __init__(self, node: NodeState, source: _core.Source, iterable: Iterable[object]) -> None:
        self._node, self._source, self._iterable = node, source, iterable
        self._variables = copy_for_later_calls()
        self.reset()

    def start(self) -> None:
        start = self._variables.copy().run(starter, self._source, self._iterable)
        with self._node.graph.lock:  # so that a reset comes wholly before or after
            self._node.graph.stall_checks.pop(self, None)
            start()
            self.active = True

    def reset(self) -> None:
        self.active = False
        self._node.graph.stall_checks[self] = self._explain_stall

    def _explain_stall(self) -> str | None:
        if not any(port.targets for port in self._node.outputs):
            return None
        return (
            f"input node {self._node.label!r} was never activated, so call its activate(), and "
            "again after each reset"
        )


class InputNode(BufferingNode[Any, Out]):
    """Sends an iterable's items, once `activate()` has been called.

    It reads one item ahead of a successor that refuses, and has no limit before one that queues. So
    put a `LimiterNode` after it to bound the memory. `graph` and `name` are as in `Node`.

    Args:
        iterable: The messages. It is read again from `iter()` after each reset.
    """

    def __init__(self, graph: Graph, iterable: Iterable[Out], *, name: str | None = None) -> None:
        check_iterable("iterable", iterable)
        state = init_node(self, graph, "input", name)
        state.reservable = True
        state.concurrency = serial
        source = state.build(state.graph.core.add_input, state.settings(serial, SOURCE_PRIORITY))
        state.kind_state = _Activation(state, source, iterable)
        set_ports(self, inputs=())

    def activate(self) -> None:
        """Calls `iter()` on the iterable and starts sending. Needed again after each reset.

        Raises:
            GraphStateError: The graph is cancelled.
        """
        _core.require_running()
        graph = self._pytbbobs.graph
        if graph.core.cancelled():
            graph.put_result(_core.CANCELLED)
        elif not (activation := self._pytbbobs.kind_state).active:
            graph.warn_if_misplaced()
            activation.start()


def _init_body_node(
    node: Node[Any, Any],
    graph: Graph,
    kind: str,
    concurrency: int,
    body: object,
    policy: str,
    priority: int,
    name: str | None,
) -> tuple[NodeState, _core.BodySettings]:
    concurrency = checks.within("concurrency", concurrency, 0, also=" (0 is flow.unlimited)")
    if not isinstance(body, Native) or kind != "function":
        checks.function("body", body)
    checks.one_of("policy", policy, ("queueing", "rejecting"))
    priority = checks.within("priority", priority, 0)
    state = init_node(node, graph, kind, name, body)
    state.concurrency = concurrency
    state.detail = describe_concurrency(concurrency) + f", {policy}"
    if priority:
        state.detail += f", priority {priority}"
    return state, state.settings(concurrency, priority, rejecting=policy == "rejecting")


def describe_concurrency(concurrency: int) -> str:
    return {unlimited: "unlimited", serial: "serial"}.get(concurrency, f"{concurrency} at once")


class FunctionNode(Node[In, Out]):
    """Calls `body(message)` for each message, and sends the result to every successor.

    Args:
        graph: The graph that owns the node.
        concurrency: The most calls at once: `flow.serial`, `flow.unlimited` or a number. Calls that
            run at once may finish in any order.
        body: A function, but not an `async def` one, or a body from `flow.native`.
        policy: At that limit, "queueing" keeps a message for later, and "rejecting" refuses it.
        priority: From 0 up. Among the graph's waiting bodies, those of higher priority run first.
        name: For statistics, traces and errors. By default, the body's.
    """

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
        function = body._pytbbobs.as_body() if isinstance(body, Native) else None
        state, settings = _init_body_node(
            self, graph, "function", concurrency, body, policy, priority, name
        )
        if function:
            state.graph.core.keep(body)
            state.build(state.graph.core.add_native, settings, function, False)
        else:
            state.build(state.graph.core.add_call, settings, body, _core.Style.map)
        set_ports(self)


def body_ports(node: Node[Any, Any], count: int) -> tuple[BodyPort, ...]:
    state = node._pytbbobs
    cores = [state.cores[0].output(0), *(state.extra_output() for _ in range(count - 1))]
    return tuple(BodyPort(node, core, str(index)) for index, core in enumerate(cores[:count]))


class MultifunctionNode(Node[In, Any]):
    """Calls `body(message, ports)`, which sends any number of messages with `ports[i].try_put`.

    The other arguments are as in `FunctionNode`.

    Args:
        body: A Python function. Its result is discarded.
        outputs: The number of ports, up to 1,024.

    Examples:
        >>> def by_parity(n, ports):
        ...     ports[n % 2].try_put(n)
        >>> with flow.Graph() as g:
        ...     route = flow.MultifunctionNode(g, flow.serial, by_parity)
        ...     even, odd = (port >> flow.QueueNode(g) for port in route.outputs)
        ...     accepted = [route.try_put(n) for n in range(4)]
        >>> even.drain(), odd.drain()
        ([0, 2], [1, 3])
    """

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
        outputs = checks.within("outputs", outputs, 1, MAX_PORTS)
        state, settings = _init_body_node(
            self, graph, "multifunction", concurrency, body, policy, priority, name
        )
        state.build(
            state.graph.core.add_call, settings, lambda m: body(m, ports), _core.Style.consume
        )
        ports: Sequence[BodyPort] = body_ports(self, outputs)
        set_ports(self, outputs=ports)


class _GatewayState:
    def __init__(self, node: NodeState) -> None:
        self.node = node
        self.replaced = False
        self._reservations = 0

    def _is_void(self) -> bool:
        return self.replaced or self.node.graph.core.cancelled()

    def reserve(self, change: int) -> None:
        graph = self.node.graph
        if self._is_void():
            return
        with graph.lock:
            if self._is_void():
                return
            if self._reservations + change < 0:
                raise GraphStateError(
                    "release_wait() has no reserve_wait() to match: call it first"
                )
            self._reservations += change
            graph.async_reservations += change
            graph.update_reservations()

    def try_put(self, message: object) -> bool:
        if self._is_void():
            return False
        with self.node.graph.lock:
            return not self._is_void() and bool(
                self.node.outputs[0].core.send(message) & _core.ACCEPTED
            )


class Gateway(HasState):
    """How work outside the graph sends its results in, through an `AsyncNode`.

    Any thread may use it. It does nothing after the graph has been cancelled or reset.
    """

    def __init__(self, node: "AsyncNode[Any]") -> None:
        self._pytbbobs = _GatewayState(node._pytbbobs)

    def reserve_wait(self) -> None:
        """Keeps the graph's waits from returning until a matching `release_wait()`."""
        self._pytbbobs.reserve(+1)

    def release_wait(self) -> None:
        """Undoes one `reserve_wait()`.

        Raises:
            GraphStateError: There is none to undo.
        """
        self._pytbbobs.reserve(-1)

    def try_put(self, message: object) -> bool:
        """Sends a message to the node's successors, and returns whether any accepted it."""
        return self._pytbbobs.try_put(message)

    def __repr__(self) -> str:
        return f"<pytbbobs.flow.Gateway of {self._pytbbobs.node.label!r}>"


class _CurrentGateway:
    def __init__(self, node: "AsyncNode[Any]") -> None:
        self._node, self.gateway = node, Gateway(node)

    def reset(self) -> None:
        self.gateway._pytbbobs.replaced = True
        self.gateway = Gateway(self._node)


class AsyncNode(Node[In, Any]):
    """Calls `body(message, gateway)`, which hands the message to something outside the graph.

    The body calls `gateway.reserve_wait()`, so that the graph's waits go on, and returns. When the
    answer comes, any thread calls `gateway.try_put(answer)` and then `gateway.release_wait()`. The
    other arguments are as in `FunctionNode`.

    Args:
        body: A plain Python function, and not an `async def` one. Its result is discarded.
    """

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
        state, settings = _init_body_node(
            self, graph, "async", concurrency, body, policy, priority, name
        )
        current = state.kind_state = _CurrentGateway(self)
        state.build(
            state.graph.core.add_call,
            settings,
            lambda m: body(m, current.gateway),
            _core.Style.consume,
        )
        set_ports(self)

    def gateway(self) -> Gateway:
        """The gateway that bodies get until the next reset."""
        gateway: Gateway = self._pytbbobs.kind_state.gateway
        return gateway


class ContinueNode(Node[object, Out]):
    """Calls `body()` each time it has had as many messages as it has predecessors.

    Use it to run one step after several others. The other arguments are as in `FunctionNode`.

    Args:
        body: It gets none of the messages. Its result goes to every successor.
        predecessors: How many messages to wait for beyond one for each edge.
    """

    def __init__(
        self,
        graph: Graph,
        body: Callable[[], Out],
        *,
        predecessors: int = 0,
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        predecessors = checks.within("predecessors", predecessors, 0, 2**30)
        state, settings = _init_body_node(
            self, graph, "continue", unlimited, body, "queueing", priority, name
        )
        state.detail = f"priority {priority}" if priority else ""
        state.build(state.graph.core.add_continue, settings, body, predecessors)
        set_ports(self)

    def try_put(self, message: object = None) -> bool:
        """Signals the node, as a predecessor would. `message` is ignored. See `Node.try_put`."""
        return super().try_put(message)
