"""What all nodes share: ports, edges, failures and statistics."""

import contextvars
import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final, Generic, Literal, TypeVar, overload

from pytbbobs import _checks, _core
from pytbbobs._failures import add_note
from pytbbobs._live_arena import LiveArena
from pytbbobs.flow._errors import DroppedMessageWarning, Failure
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._stats import NodeStats

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
T = TypeVar("T")
U = TypeVar("U")

MOST_PORTS = 1024
SOURCE_PRIORITY = -1
ACCEPTED = _core.ACCEPTED


class _Empty(enum.Enum):
    EMPTY = "EMPTY"

    def __repr__(self) -> str:
        return "flow.EMPTY"


EMPTY: Final = _Empty.EMPTY
"""What `try_get` returns when there is no message; None is an ordinary one."""
Empty = Literal[_Empty.EMPTY]


class InputPort(Generic[In]):
    """Where a node receives messages."""

    def __init__(
        self,
        node: "Node[Any, Any]",
        core: _core.Input,
        name: str = "",
        *,
        put: Callable[[Any], int] | None = None,
        passes_on: bool = False,
    ) -> None:
        self.node = node
        self._core, self._name = core, name
        self._put = put or core.put
        self._passes_on = passes_on  # to the node's outputs, with no task in between
        self._sources: dict[OutputPort[Any], None] = {}

    def try_put(self, message: In) -> bool:
        """Sends a message. False if the node refuses it; GraphStateError if the graph is cancelled.

        The graph's own bodies get False in both cases.
        """
        status = self._put(message)
        return status == ACCEPTED or self.node.graph._put_result(status)

    def __repr__(self) -> str:
        return f"<pytbbobs.flow.InputPort {self._name or 0} of {self.node._label!r}>"


class OutputPort(Generic[Out]):
    """Where a node's messages leave it."""

    def __init__(self, node: "Node[Any, Any]", core: _core.Output, name: str = "") -> None:
        self.node = node
        self._core, self._name = core, name
        self._targets: dict[InputPort[Any], None] = {}

    @overload
    def __rshift__(self, other: "Node[Out, U]") -> "Node[Out, U]": ...
    @overload
    def __rshift__(self, other: InputPort[Out]) -> "Node[Any, Any]": ...
    def __rshift__(self, other: Any) -> Any:
        make_edge(self, other)
        return other.node if isinstance(other, InputPort) else other

    def __repr__(self) -> str:
        return f"<pytbbobs.flow.{type(self).__name__} {self._name or 0} of {self.node._label!r}>"


class BodyPort(OutputPort[Any]):
    """An output to which a multifunction node's body sends."""

    def try_put(self, message: object) -> bool:
        """Sends a message to every successor, and returns whether any accepted it."""
        status = self._core.send(message)
        return status == ACCEPTED or self.node.graph._put_result(status)


class Node(Generic[In, Out]):
    """The base of all nodes. `a >> b` makes an edge and returns `b`.

    Attributes:
        graph: The graph, which owns the node.
        name: As given, or else the body's name or the kind of node.
        inputs: The input ports.
        outputs: The output ports.
    """

    inputs: Sequence[InputPort[In]] = ()
    outputs: Sequence[OutputPort[Out]] = ()

    _kind: ClassVar[str]
    # Whether a reserving join can reserve what the node holds; None if it holds nothing.
    _reservable: ClassVar[bool | None] = None
    _reserves = False
    _asks_successors: ClassVar[bool] = False  # and needs their answer before it can return
    _never_runs_out: ClassVar[bool] = False
    _drop_remedy = (
        "put a QueueNode before the successor that refused it, or give that the queueing policy"
    )

    def __init__(self, graph: Graph, name: str | None, body: object = None) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"the first argument of a node must be its Graph, not {graph!r}")
        _checks.text_or_none("name", name)
        _core.require_running()
        body_name = getattr(body, "__name__", None)
        if name is None:
            usable = isinstance(body_name, str) and body_name.isidentifier()
            name = str(body_name) if usable else self._kind
        self.graph, self.name = graph, name
        self._cores: list[_core.Node] = []  # the first does the node's own work
        self._detail = ""
        self._concurrency: int | None = None
        self._errors: OutputPort[Failure] | None = None
        self._warned_of_drops = False
        with graph._lock:
            self._label = graph._add(self, name)

    def _build(self, add: Callable[..., Any], *arguments: object) -> Any:
        with self.graph._lock:
            core = add(*arguments)
            self._cores.append(core)
            return core

    def _settings(
        self,
        concurrency: int,
        priority: int = 0,
        *,
        rejecting: bool = False,
        live: LiveArena | None = None,
        variables: contextvars.Context | None = None,
    ) -> _core.BodySettings:
        shared = self.graph._share(contextvars.copy_context() if variables is None else variables)
        return _core.BodySettings(live, concurrency, priority, rejecting, shared, self._fail)

    def _one_in_one_out(self, *, passes_on: bool = False) -> None:
        self.inputs = (InputPort(self, self._cores[0].input(0), passes_on=passes_on),)
        self._one_out()

    def _one_out(self) -> None:
        self.outputs = (OutputPort(self, self._cores[0].output(0)),)

    def _extra_output(self) -> _core.Output:
        with self.graph._lock:
            return self._cores[0].add_output()

    def try_put(self, message: In) -> bool:
        """Sends a message to the node's only input. See `InputPort.try_put`."""
        port = self.inputs[0] if len(self.inputs) == 1 else input_of(self)
        status = port._put(message)
        return status == ACCEPTED or self.graph._put_result(status)

    @property
    def errors(self) -> OutputPort[Failure]:
        """With an edge from here, the node sends a Failure in place of cancelling the graph."""
        if not self._cores:
            raise TypeError(f"{self!r} has no body of its own: use its inner nodes' errors ports")
        _core.require_running()
        with self.graph._lock:
            if self._errors is None:
                self._errors = OutputPort(self, self._extra_output(), "errors")
            return self._errors

    def _fail(self, message: object, exception: BaseException) -> BaseException | None:
        if isinstance(exception, Exception) and self._errors and self._errors._core.connected():
            status = self._errors._core.send(Failure(message, exception, self))
            if not status & _core.CANCELLED:
                return None
        self._add_note(exception, "node")
        self.graph._fail(exception)
        return None

    def _add_note(self, exception: BaseException, noun: str) -> None:
        add_note(exception, f"in {noun} {self._label!r}")

    def _reset(self, clear_edges: bool) -> None:
        if clear_edges:
            for source in self._all_outputs():
                for target in source._targets:
                    target._sources.clear()
                source._targets.clear()

    def _all_outputs(self) -> list[OutputPort[Any]]:
        return [*self.outputs, *([self._errors] if self._errors else [])]

    def _stats(self) -> NodeStats:
        counters = [core.counters() for core in self._cores]
        _, failures, dropped, queued, _, busy = map(sum, zip(*counters, strict=True))
        most = max(row[4] for row in counters)
        return NodeStats(self._label, counters[0][0], failures, dropped, queued, most, busy)

    def _warn_of_drops(self) -> None:
        if self._cores and not self._warned_of_drops and self._stats().dropped:
            self._warned_of_drops = True
            targets = {t.node._label: None for port in self._all_outputs() for t in port._targets}
            _checks.warn(
                DroppedMessageWarning(
                    f"node {self._label!r} (successors: {list(targets)}) dropped a message: "
                    f"{self._drop_remedy}. Graph.stats() counts the drops"
                )
            )

    def _describe(self) -> dict[str, Any]:
        return {
            "ids": [core.id for core in self._cores],
            "name": self._label,
            "kind": self._kind,
            "detail": self._detail,
            "concurrency": self._concurrency,
        }

    @overload
    def __rshift__(self, other: "Node[Out, U]") -> "Node[Out, U]": ...
    @overload
    def __rshift__(self, other: InputPort[Out]) -> "Node[Any, Any]": ...
    def __rshift__(self, other: Any) -> Any:
        return output_of(self) >> other

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__qualname__} {self._label!r}>"


class Holder(Node[In, Out]):
    """The base of nodes that hold messages."""

    def try_get(self) -> Out | Empty:
        """Takes a message, or returns `flow.EMPTY`."""
        message: Out | Empty = self._cores[0].get(EMPTY)
        return message

    def drain(self) -> list[Out]:
        """Takes every message that is ready."""
        messages = []
        while (message := self.try_get()) is not EMPTY:
            messages.append(message)
        return messages


def _only_port(node: object, side: str) -> Any:
    if not isinstance(node, Node):
        raise TypeError(f"expected a node or one of its {side}, not {node!r}")
    ports = getattr(node, side)
    if not ports:
        raise TypeError(f"{node!r} has no {side}")
    if len(ports) > 1:
        raise TypeError(f"{node!r} has {len(ports)} {side}: choose one with .{side}[i]")
    return ports[0]


def input_of(target: Node[T, Any] | InputPort[T]) -> InputPort[T]:
    port: InputPort[T] = target if isinstance(target, InputPort) else _only_port(target, "inputs")
    return port


def output_of(source: Node[Any, T] | OutputPort[T]) -> OutputPort[T]:
    port: OutputPort[T] = (
        source if isinstance(source, OutputPort) else _only_port(source, "outputs")
    )
    return port


def make_edge(source: Node[Any, T] | OutputPort[T], target: Node[T, Any] | InputPort[T]) -> None:
    """Sends the source's messages to the target from now on. `source >> target` does the same."""
    from pytbbobs.flow._edge_rules import check_new_edge

    start, end = output_of(source), input_of(target)
    graph = start.node.graph
    _core.require_running()
    with graph._lock:
        check_new_edge(start, end)
        graph._edges[start, end] = start._targets[end] = end._sources[start] = None
        graph._core.connect(start._core, end._core)


def remove_edge(source: Node[Any, T] | OutputPort[T], target: Node[T, Any] | InputPort[T]) -> None:
    """Removes an edge. Raises ValueError if there is none."""
    start, end = output_of(source), input_of(target)
    graph = start.node.graph
    _core.require_running()
    with graph._lock:
        if end not in start._targets:
            raise ValueError(f"there is no edge from {start!r} to {end!r}")
        del graph._edges[start, end], start._targets[end], end._sources[start]
        graph._core.disconnect(start._core, end._core)
