"""The edges that oneTBB would accept, and then hang on or never use."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytbbobs.flow._node import InputPort, Node, OutputPort

_LONGEST_CHAIN = 500


def check_new_edge(start: "OutputPort[Any]", end: "InputPort[Any]") -> None:
    source, target = start.node, end.node
    if source.graph is not target.graph:
        raise ValueError(
            f"{source!r} and {target!r} are in different graphs: build them in one, or have a "
            "body call the other graph's try_put"
        )
    if end in start._targets:
        raise ValueError(
            f"there is already an edge from {source!r} to {target!r}, and a second would deliver "
            "each message twice"
        )
    if _closes_bodiless_cycle(start, end):
        raise ValueError(
            f"an edge from {source!r} to {target!r} would close a cycle with no body in it, round "
            "which a message would go for ever: put a FunctionNode in the cycle"
        )
    if (
        source._asks_successors
        and target._asks_successors
        and _chain(source, target) > _LONGEST_CHAIN
    ):
        raise ValueError(
            f"at most {_LONGEST_CHAIN} limiter and overwrite nodes can follow one another, since "
            "each calls the next: put a QueueNode among them"
        )
    if not target._reserves or start is source._errors:
        return
    if source._reservable is False:
        raise ValueError(
            f"a reserving join cannot reserve messages from {source!r}: put a QueueNode between"
        )
    if not source._never_runs_out and any(start in port._sources for port in target.inputs):
        raise ValueError(
            f"{source!r} can have one message reserved at a time, so it cannot feed two ports of "
            "a reserving join: give each port a buffer of its own"
        )
    if source._reservable and all(
        any(feed.node._never_runs_out for feed in [*port._sources, *([start] * (port is end))])
        for port in target.inputs
    ):
        raise ValueError(
            f"every port of {target!r} would be fed by a node that keeps its value, so it would "
            "send tuples for ever: feed one port from a QueueNode"
        )


def _closes_bodiless_cycle(start: "OutputPort[Any]", end: "InputPort[Any]") -> bool:
    if start is start.node._errors or not any(port._passes_on for port in start.node.inputs):
        return False
    if end.node is not start.node and not any(port._sources for port in start.node.inputs):
        return False
    reached, waiting = {end}, [end]
    while waiting:
        port = waiting.pop()
        if not port._passes_on:
            continue
        if port.node is start.node:
            return True
        for output in port.node.outputs:
            waiting += [target for target in output._targets if target not in reached]
            reached.update(output._targets)
    return False


def _chain(source: "Node[Any, Any]", target: "Node[Any, Any]") -> int:
    """The longest run of nodes that ask their successors, through an edge between these two."""
    length, before, after = 0, {source}, {target}
    while (before or after) and length <= _LONGEST_CHAIN:
        length += bool(before) + bool(after)
        before = {
            port.node
            for node in before
            for port in node.inputs[0]._sources
            if port.node._asks_successors
        }
        after = {
            port.node
            for node in after
            for port in node.outputs[0]._targets
            if port.node._asks_successors and port._passes_on
        }
    return length
