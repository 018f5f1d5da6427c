"""Nodes that route, limit, combine and group messages."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from pytbbobs import _checks, _core
from pytbbobs.flow._body_nodes import body_ports
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._keyed import keyed_port
from pytbbobs.flow._node import (
    MOST_PORTS,
    Holder,
    InputPort,
    Node,
    OutputPort,
    input_of,
    output_of,
)

T = TypeVar("T")
Key = Callable[[Any], Hashable]


class BroadcastNode(Node[T, T]):
    """Sends each message to every successor."""

    _kind = "broadcast"

    def __init__(self, graph: Graph, *, name: str | None = None) -> None:
        super().__init__(graph, name)
        self._build(graph._core.add_broadcast)
        self._one_in_one_out(passes_on=True)


class LimiterNode(Node[T, T]):
    """Passes on `threshold` messages, and then refuses until a slot is freed.

    Attributes:
        decrementer: An input port; each message to it frees one slot.
    """

    _kind = "limiter"
    _asks_successors = True
    _reservable = False

    def __init__(self, graph: Graph, threshold: int, *, name: str | None = None) -> None:
        threshold = _checks.within("threshold", threshold, 0, 2**63 - 1)
        super().__init__(graph, name)
        self._detail = f"threshold {threshold}"
        core = self._build(graph._core.add_limiter, threshold)
        self._one_in_one_out(passes_on=True)
        self.decrementer: InputPort[object] = InputPort(self, core.input(1), "decrementer")


def _numbered_inputs(node: Node[Any, Any], count: int) -> tuple[InputPort[Any], ...]:
    core = node._cores[0]
    return tuple(InputPort(node, core.input(i), str(i), passes_on=True) for i in range(count))


class JoinNode(Holder[Any, tuple[Any, ...]]):
    """Sends a tuple of one message from each of its `n` inputs, at most 10.

    "queueing" pairs messages in order of arrival. "reserving" leaves them in the buffering nodes
    before it until all are there. With `key`, one function or one for each port, messages with
    equal keys go together, and a port refuses a key that it already holds.
    """

    _kind = "join"
    _reservable = False

    def __init__(
        self,
        graph: Graph,
        n: int,
        policy: Literal["queueing", "reserving", "key_matching"] = "queueing",
        key: Key | Sequence[Key] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        n = _checks.within("the number of ports", n, 1, _core.MOST_JOIN_PORTS)
        _checks.one_of("policy", policy, _core.JoinPolicy.__members__)
        keys = [] if key is None else list(key) if isinstance(key, Sequence) else [key] * n
        if key is not None and policy == "reserving":
            raise ValueError("a reserving join takes no key")
        if key is not None or policy == "key_matching":
            policy = "key_matching"
            if len(keys) != n:
                raise ValueError(f"key must be one function, or one for each of the {n} ports")
            for function in keys:
                _checks.function("key", function)
        super().__init__(graph, name)
        self._detail = policy.replace("_", " ")
        self._reserves = policy == "reserving"
        self._build(graph._core.add_join, _core.JoinPolicy[policy], n)
        self._one_out()
        self._unmatched: dict[Hashable, tuple[int, set[int]]] = {}
        if not keys:
            self.inputs = _numbered_inputs(self, n)
            return
        self._drop_remedy = "a port holds one message for each key, or else a successor refused"
        self._tags = itertools.count()
        self._keys_lock = threading.RLock()
        self.inputs = tuple(
            keyed_port(self, self._keyed_put(index, function), str(index))
            for index, function in enumerate(keys)
        )

    def _keyed_put(self, index: int, key_of: Key) -> Callable[[Any], int]:
        """oneTBB matches numbers; this gives equal keys the same one until all ports have it."""
        port = self._cores[0].input(index)

        def put(message: object) -> int:
            key = key_of(message)
            with self._keys_lock:
                tag, arrived = self._unmatched.setdefault(key, (next(self._tags), set()))
                if index in arrived:
                    return 0
                if len(arrived) + 1 == len(self.inputs):
                    del self._unmatched[key]
                arrived.add(index)
            return port.put_keyed(message, tag, b"")

        return put

    def _reset(self, clear_edges: bool) -> None:
        super()._reset(clear_edges)
        self._unmatched = {}


class SplitNode(Node[Sequence[Any], Any]):
    """Sends element `i` of each tuple to output `i`. A message of another length is a failure."""

    _kind = "split"

    def __init__(self, graph: Graph, n: int, *, name: str | None = None) -> None:
        n = _checks.within("the number of ports", n, 1, MOST_PORTS)
        super().__init__(graph, name)

        def split(message: Sequence[Any]) -> None:
            if not isinstance(message, tuple | list):
                raise TypeError(f"a split node takes tuples, not {type(message).__name__}")
            if len(message) != n:
                raise ValueError(f"this split node takes {n} elements, not {len(message)}")
            for port, element in zip(ports, message, strict=True):
                port._core.send(element)

        core = self._build(graph._core.add_call, self._settings(1), split, _core.Style.consume)
        self.inputs = (InputPort(self, core.input(0)),)
        self.outputs = ports = body_ports(self, n)


class IndexerNode(Node[Any, tuple[int, Any]]):
    """Sends `(i, message)` for each message that arrives at input `i`."""

    _kind = "indexer"

    def __init__(self, graph: Graph, n: int, *, name: str | None = None) -> None:
        n = _checks.within("the number of ports", n, 1, MOST_PORTS)
        super().__init__(graph, name)
        self._build(graph._core.add_indexer, n)
        self.inputs = _numbered_inputs(self, n)
        self._one_out()


class CompositeNode(Node[Any, Any]):
    """Presents some ports of other nodes as the ports of one."""

    _kind = "composite"

    def __init__(
        self,
        graph: Graph,
        inputs: Iterable[Node[Any, Any] | InputPort[Any]] = (),
        outputs: Iterable[Node[Any, Any] | OutputPort[Any]] = (),
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(graph, name)
        self.set_external_ports(inputs, outputs)

    def set_external_ports(
        self,
        inputs: Iterable[Node[Any, Any] | InputPort[Any]],
        outputs: Iterable[Node[Any, Any] | OutputPort[Any]],
    ) -> None:
        """Replaces the ports, for a subclass that builds its inner nodes after `__init__`."""
        ends, starts = tuple(map(input_of, inputs)), tuple(map(output_of, outputs))
        for node in [port.node for port in ends] + [port.node for port in starts]:
            if node.graph is not self.graph:
                raise ValueError(f"{node!r} is in another graph than its composite node")
        self.inputs, self.outputs = ends, starts
