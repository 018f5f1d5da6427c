"""Callbacks for the moment when a native graph has nothing left to run."""

import collections
from collections.abc import Callable

from pytbbobs import _core


class IdleCallbacks:
    """Calls each callback once, on whichever thread finds the graph idle."""

    def __init__(self, graph: _core.Graph) -> None:
        self._graph = graph
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()
        self._hook = self._run_if_idle
        graph.keep(self._hook)

    def add(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        self._run_if_idle()

    def _run_if_idle(self) -> None:
        # Asking before looking means that either the core or this call sees the graph idle.
        self._graph.call_when_idle(self._hook)
        while self._callbacks and self._graph.idle():
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                break
            callback()
