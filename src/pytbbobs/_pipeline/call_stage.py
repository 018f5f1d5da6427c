"""A stage whose function, in Python or native, is called by the arena's threads."""

from collections.abc import Callable
from typing import Any

from pytbbobs import _core
from pytbbobs._pipeline.stage import NO_CALL, Stage
from pytbbobs._tasks.native import Native

AddCore = Callable[[_core.Graph, _core.BodySettings], _core.Node]


def core_for(stage: Stage, function: Any, concurrency: int) -> AddCore:
    filters = stage.kind == "filter"
    if isinstance(function, Native):

        def add_native(graph: _core.Graph, settings: _core.BodySettings) -> _core.Node:
            graph.keep(function)
            return graph.add_native(settings, function._pytbbobs.as_body(filters=filters), filters)

        return add_native
    if stage.after_call:
        function = _between(stage.before_call, function, stage.after_call)
    if stage.kind == "flat_map":
        function = _expanding(function, concurrency > 1)
    style = _core.Style.filter if filters else _core.Style.map
    return lambda graph, settings: graph.add_call(settings, function, style)


def _between(
    before: Callable[[Any], Any] | None,
    function: Callable[[Any], Any],
    after: Callable[[Any, Any], Any],
) -> Callable[[Any], object]:
    def call(item: object) -> object:
        argument = before(item) if before else item
        return () if argument is NO_CALL else after(item, function(argument))

    return call


def _expanding(function: Callable[[Any], Any], in_parallel: bool) -> Callable[[Any], object]:
    expand = _core.expand
    return lambda item: expand(item, function(item), in_parallel)
