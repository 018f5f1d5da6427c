"""Nodes that hold messages."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from pytbbobs import _checks, _core
from pytbbobs.flow._errors import SequenceGapWarning
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._keyed import keyed_port
from pytbbobs.flow._node import EMPTY, Holder
from pytbbobs.flow._rank import rank

T = TypeVar("T")


class BufferNode(Holder[T, T]):
    """Holds messages in no particular order, and sends each to one successor."""

    _kind = "buffer"
    _reservable = True

    def __init__(self, graph: Graph, *, name: str | None = None) -> None:
        super().__init__(graph, name)
        self._build(graph._core.add_buffer)
        self._one_in_one_out(passes_on=True)


class QueueNode(Holder[T, T]):
    """Holds messages first in, first out, and sends each to one successor."""

    _kind = "queue"
    _reservable = True

    def __init__(self, graph: Graph, *, name: str | None = None) -> None:
        super().__init__(graph, name)
        self._build(graph._core.add_queue)
        self._one_in_one_out(passes_on=True)


class PriorityQueueNode(Holder[T, T]):
    """Sends the message with the largest key first, and equal ones in order of arrival.

    A key is a number, str, bytes or a tuple of those; without `key`, it is the message itself.
    """

    _kind = "priority queue"
    _reservable = True

    def __init__(
        self, graph: Graph, key: Callable[[T], object] | None = None, *, name: str | None = None
    ) -> None:
        if key is not None:
            _checks.function("key", key)
        super().__init__(graph, name)
        port: _core.Input = self._build(graph._core.add_priority_queue).input(0)
        arrivals = itertools.count()

        def put(message: T) -> int:
            ranked = rank(message if key is None else key(message))
            return port.put_keyed(message, next(arrivals), ranked)

        self.inputs = (keyed_port(self, put),)
        self._one_out()


class SequencerNode(Holder[T, T]):
    """Sends messages in the order of `key(message)`, which counts 0, 1, 2, ... without gaps.

    A number that has been seen is refused. One may be at most 2**24 - 1 ahead of the next due.
    """

    _kind = "sequencer"
    _reservable = True
    _drop_remedy = "each sequence number can be used once, or else a successor refused a failure"

    def __init__(self, graph: Graph, key: Callable[[T], int], *, name: str | None = None) -> None:
        _checks.function("key", key)
        super().__init__(graph, name)
        core: _core.Node = self._build(graph._core.add_sequencer)
        port = core.input(0)

        def put(message: T) -> int:
            number = _checks.integer("a sequence number", key(message))
            if not 0 <= number < _core.SEQUENCE_WINDOW:
                highest = core.next_in_sequence() + _core.SEQUENCE_WINDOW - 1
                remedy = " (number the messages 0, 1, 2, ... with enumerate)"
                _checks.within("a sequence number", number, 0, highest, remedy)
            return port.put_keyed(message, number, b"")

        self.inputs = (keyed_port(self, put),)
        self._one_out()
        self._gap_warned_of: int | None = None
        graph._conclusions.append(self._warn_of_gap)

    def _warn_of_gap(self) -> None:
        gap = self._cores[0].gap()
        if gap is not None and gap != self._gap_warned_of:
            self._gap_warned_of = gap
            _checks.warn(
                SequenceGapWarning(
                    f"sequencer {self._label!r} is holding {self._stats().queued} messages "
                    f"because number {gap} is missing: send it, or a placeholder for it"
                )
            )

    def _reset(self, clear_edges: bool) -> None:
        super()._reset(clear_edges)
        self._gap_warned_of = None


class OverwriteNode(Holder[T, T]):
    """Keeps the latest message, and sends it to every successor, later ones included.

    `try_get` and a reserving join read the message without removing it.
    """

    _kind = "overwrite"
    _reservable = _never_runs_out = _asks_successors = True

    def __init__(self, graph: Graph, *, name: str | None = None) -> None:
        super().__init__(graph, name)
        self._build(graph._core.add_overwrite, isinstance(self, WriteOnceNode))
        self._one_in_one_out(passes_on=True)

    def is_valid(self) -> bool:
        """Whether the node holds a message."""
        return self.try_get() is not EMPTY

    def clear(self) -> None:
        """Forgets the message."""
        self._cores[0].clear()

    def drain(self) -> list[T]:
        """Returns the message, if there is one, and forgets it."""
        message: Any = self.try_get()
        self.clear()
        return [] if message is EMPTY else [message]


class WriteOnceNode(OverwriteNode[T]):
    """As OverwriteNode, but keeps the first message and refuses others until `clear()`."""

    _kind = "write-once"
