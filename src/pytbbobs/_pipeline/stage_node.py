"""A stage's node, and what happens when the stage raises."""

from collections.abc import Callable
from typing import Any

from pytbbobs._pipeline.plan import Stage
from pytbbobs._runtime.failures import is_ordinary
from pytbbobs.flow._errors import Failure
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._node import Node, init_node


def new_node(graph: Graph, kind: str, name: str | None, body: object = None) -> Node[Any, Any]:
    node: Node[Any, Any] = Node.__new__(Node)
    init_node(node, graph, kind, name, body)
    return node


class StageNode:
    def __init__(
        self, graph: Graph, name: str | None, stage: Stage | None, stop_input: Callable[[], None]
    ) -> None:
        kind, function = (stage.kind, stage.function) if stage else ("source", None)
        self.public: Node[Any, Any] = new_node(graph, kind, name, function)
        self.state = self.public._pytbbobs
        self.state.on_failure = self.fail
        self._stop_input = stop_input
        self._on_error = stage.on_error if stage else None

    def forget_handler(self) -> None:
        self._on_error = None

    def fail(self, message: object, exception: BaseException) -> BaseException | None:
        """Returns the exception that ends the pipeline, or None if on_error has dealt with it."""
        if self._on_error is not None and is_ordinary(exception):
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
        if not is_ordinary(exception):
            self.state.graph.fail(exception)
            return None
        self.state.graph.failures.seen = True  # it is the consumer's, like the results around it
        self.state.graph.failures.add(exception)
        self._stop_input()
        return exception
