"""What a trace holds. Times are whole nanoseconds from its start."""

import dataclasses
import functools
from typing import Any, NamedTuple


class Call(NamedTuple):
    thread: int
    start: int
    end: int
    node: int  # zero for a task outside any graph
    arena: int
    slot: int
    cpu: int
    queued: int


class ArenaSpan(NamedTuple):
    """From a thread's entry to its exit."""

    thread: int
    start: int
    end: int
    arena: int
    slot: int
    cpu: int
    is_worker: bool


class GilWait(NamedTuple):
    thread: int
    start: int
    end: int


class Mark(NamedTuple):
    """A queue's depth, or a drop."""

    thread: int
    time: int
    node: int
    value: int


Stay = ArenaSpan  # its name in pickles of release 0.1.0


@dataclasses.dataclass
class NodeTotals:
    name: str
    graph: int | None = None
    label: str = ""  # within its graph
    concurrency: int | None = None
    calls: int = 0
    busy: int = 0
    most_queued: int = 0
    drops: int = 0
    arena: int = 0


@dataclasses.dataclass
class Timeline:
    duration: int
    missing_events: int
    cpus: list[int]
    graphs: list[dict[str, Any]]
    arenas: dict[int, dict[str, Any]]
    threads: dict[int, str] = dataclasses.field(default_factory=dict)
    calls: list[Call] = dataclasses.field(default_factory=list)
    arena_spans: list[ArenaSpan] = dataclasses.field(default_factory=list)
    gil_waits: list[GilWait] = dataclasses.field(default_factory=list)
    depths: list[Mark] = dataclasses.field(default_factory=list)
    drops: list[Mark] = dataclasses.field(default_factory=list)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "stays" in fields:  # pickled by release 0.1.0
            fields["arena_spans"] = fields.pop("stays")
        self.__dict__.update(fields)

    def arena_name(self, arena: int) -> str:
        return str(self.arenas[arena]["name"]) if arena in self.arenas else f"arena {arena}"

    @functools.cached_property
    def nodes(self) -> dict[int, NodeTotals]:
        """By id. A node made of several has several ids, which share one NodeTotals."""
        nodes = {0: NodeTotals("tasks")}
        for number, graph in enumerate(self.graphs):
            for node in graph["nodes"]:
                totals = NodeTotals(node["name"], number, node["name"], node["concurrency"])
                nodes.update(dict.fromkeys(node["ids"], totals))

        def totals_of(node: int) -> NodeTotals:
            return nodes.get(node) or nodes.setdefault(node, NodeTotals(f"node {node}"))

        for call in self.calls:
            totals = totals_of(call.node)
            totals.calls += 1
            totals.busy += call.end - call.start
            totals.most_queued = max(totals.most_queued, call.queued)
            totals.arena = call.arena
        for depth in self.depths:
            totals = totals_of(depth.node)
            totals.most_queued = max(totals.most_queued, depth.value)
        for drop in self.drops:
            totals_of(drop.node).drops += 1
        self._qualify_names(list({id(node): node for node in nodes.values()}.values()))
        return nodes

    def _qualify_names(self, nodes: list[NodeTotals]) -> None:
        """Names the graph too, where two that did something have a node of the same name."""
        owners: dict[str, list[NodeTotals]] = {}
        for node in nodes:
            if node.calls or node.drops or node.most_queued:
                owners.setdefault(node.name, []).append(node)
        for namesakes in owners.values():
            for node in namesakes:
                if len(namesakes) > 1 and node.graph is not None:
                    node.name += f" ({self.graphs[node.graph]['name']} {node.graph + 1})"

    def active_nodes(self) -> list[NodeTotals]:
        """The busiest first."""
        distinct = {id(node): node for node in self.nodes.values()}.values()
        active = [node for node in distinct if node.calls or node.drops or node.most_queued]
        return sorted(active, key=lambda node: -node.busy)
