"""Input ports that need a key for each message, computed outside oneTBB's locks."""

from collections.abc import Callable
from typing import Any

from pytbbobs import _core
from pytbbobs.flow._node import InputPort, Node


def keyed_port(node: Node[Any, Any], put: Callable[[Any], int], name: str = "") -> InputPort[Any]:
    """`put` computes the key, and offers the message to the node.

    try_put calls it directly. Edges lead to a serial body that calls it, since their messages
    may arrive on a thread that holds a lock.
    """
    state = node._pytbbobs
    main, graph = state.cores[0], state.graph.core

    def put_from_edge(message: object) -> None:
        if not put(message) & _core.ACCEPTED:
            main.count_drop()

    def put_from_caller(message: object) -> int:
        _core.require_running()
        if graph.cancelled():
            return _core.CANCELLED
        try:
            return put(message)
        except Exception as exception:
            main.count_failure()
            state.add_note(exception, "node")
            raise

    stage = state.build(graph.add_call, state.settings(1), put_from_edge, _core.Style.consume)
    return InputPort(node, stage.input(0), name, put=put_from_caller)
