"""Finds the one thing that holds each graph, pipeline or pool back."""

from collections.abc import Iterator
from typing import Any

from pytbbobs._tracing.finding import WORTH_JUDGING, Finding, duration
from pytbbobs._tracing.totals import NodeTotals, Totals

_SATURATED = 0.75
_BACKLOGGED = 0.3
_HIGHEST_GAIN = 10.0  # beyond this, costs that the trace does not show take over
_WITH_OWN_THREAD = ("source", "consumer", "apply", "reading", "batch")
_WITHOUT_THREAD = ("async", "executor")

_REMEDIES = {
    "": "Raise its concurrency. If it must stay serial, as a source must, move some of its work "
    "to a parallel stage.",
    "stage": "Raise its concurrency.",
    "async": "Raise its concurrency, and check that it awaits: a call that blocks holds up the "
    "whole event loop.",
    "executor": "Raise its concurrency, and give its executor more workers if it has fewer.",
    "in order": "It runs one call at a time, so move the work that needs no order to a stage "
    "before it, or give it batches.",
    "apply": "One thread runs it, so move its work on single items to a map stage.",
    "reading": "One thread at a time reads a flat_map's generators. Have the function return a "
    "list, so that the work is done in its parallel calls.",
    "batch": "Pass fewer and larger items.",
    "source": "One thread reads it. Have it yield only what names the work, such as a path, and "
    "do the rest in a map stage; or split it into more sources for Pipeline.merge.",
    "consumer": "Move the loop's work to a last stage, with in_order=True only if it needs the "
    "order.",
}
_MORE_THREADS = {
    "stage": "Give it a concurrency above {}: the pipeline adds threads to match.",
    "pool": "Raise max_workers above {}.",
}
_MORE_SLOTS = "Run it in a dedicated arena with a max_concurrency above {}."


def limits(totals: Totals, gil_is_contended: bool, stuck: set[int | None]) -> list[Finding]:
    graphs: dict[int | None, list[NodeTotals]] = {}
    for node in totals.active:
        graphs.setdefault(node.graph, []).append(node)
    found: list[Finding] = []
    for graph, nodes in graphs.items():
        if (span := totals.spans.get(graph, 0)) > WORTH_JUDGING and graph not in stuck:
            run = _Run(totals, nodes, span)
            if totals.timeline.version == 1:
                finding = run.node_at_its_limit()
            else:
                finding = run.limit(gil_is_contended)
            found += [finding] if finding else []
    # A stage that only waits for inner work is held back by whatever limits that.
    waiting = {node.name for node in totals.active if node.busy < 0.25 * node.occupied}
    return [finding for finding in found if finding.subject not in waiting] or found


class _Run:
    """The nodes of one graph, over all its runs."""

    def __init__(self, totals: Totals, nodes: list[NodeTotals], span: int) -> None:
        self._timeline, self._nodes, self._span = totals.timeline, nodes, span

    def limit(self, gil_is_contended: bool) -> Finding | None:
        computing = sum(node.busy - node.off_cpu for node in self._on_threads()) / self._span
        if gil_is_contended and computing > 0.5:
            return None  # more threads would only queue for it too
        if finding := self.node_at_its_limit():
            return finding
        for arena in self._saturated_arenas():
            return None if gil_is_contended else self._too_few_threads(arena)
        return self._bursts() or self._small_window()

    def _on_threads(self) -> list[NodeTotals]:
        return [node for node in self._nodes if node.arena and node.role not in _WITHOUT_THREAD]

    def _threads(self, node: NodeTotals) -> int:
        if not (arena := self._timeline.arenas.get(node.arena)):
            return len(self._timeline.cpus)
        slots: int = arena["concurrency"]
        return slots if self._timeline.version == 1 else min(slots, arena["thread_limit"])

    def _load(self, node: NodeTotals) -> float:
        if node.role in _WITH_OWN_THREAD:
            # A source that has no room to read into is not what the others are waiting for.
            return min(node.busy, self._span - node.no_room) / self._span
        return node.occupied / ((node.concurrency or self._threads(node)) * self._span)

    def _has_own_limit(self, node: NodeTotals) -> bool:
        """As opposed to that of its arena's threads."""
        if node.calls <= 1:
            return False
        if node.role in ("stage", *_WITHOUT_THREAD) and (
            not node.most_queued or node.calls <= (node.concurrency or 0)
        ):
            return False  # no item waited for it
        if node.role in _WITH_OWN_THREAD + _WITHOUT_THREAD or node.role == "in order":
            return True
        return 0 < (node.concurrency or 0) < self._threads(node)

    def _gain(self, share: float, *limiting: NodeTotals) -> float:
        """Until the next limit is met, or the `share` of the time that this one takes is gone."""
        others = (self._load(node) for node in self._nodes if node not in limiting)
        gain = 1 / max(1 - share, 1 / _HIGHEST_GAIN, *others)
        if limiting and all(node.is_on_threads for node in limiting):
            computing = sum(node.busy - node.off_cpu for node in limiting)
            gain = min(gain, len(self._timeline.cpus) * self._span / max(computing, 1))
        return round(max(1.0, gain), 1)

    def node_at_its_limit(self) -> Finding | None:
        node = max(filter(self._has_own_limit, self._nodes), key=self._load, default=None)
        if node is None or (load := self._load(node)) < _SATURATED:
            return None
        kind, problem = "bottleneck", f"Stage {node.name!r} limits throughput."
        subject = f"At concurrency {node.concurrency} it"
        if node.role in ("source", "consumer"):
            kind, problem, subject = node.role, f"The {node.role} limits throughput.", "It"
        is_new = self._timeline.version > 1
        equals = [n for n in self._nodes if is_new and n is not node and self._load(n) > 0.9 * load]
        also = f" These are as busy, and need the same: {[n.name for n in equals]}." * bool(equals)
        time = node.busy if node.role in _WITH_OWN_THREAD else node.occupied
        return Finding(
            kind,
            node.name,
            problem,
            f"{subject} was busy {load:.0%} of the {duration(self._span)} that its graph ran, "
            f"{duration(time / node.calls)} a call.",
            _REMEDIES.get(node.role, _REMEDIES[""]) + also,
            self._gain(load, node, *equals) if is_new else None,
        )

    def _saturated_arenas(self) -> Iterator[list[NodeTotals]]:
        by_arena: dict[int, list[NodeTotals]] = {}
        for node in self._on_threads():
            by_arena.setdefault(node.arena, []).append(node)
        for nodes in by_arena.values():
            if sum(n.busy for n in nodes) >= _SATURATED * self._threads(nodes[0]) * self._span:
                yield nodes

    def _too_few_threads(self, nodes: list[NodeTotals]) -> Finding | None:
        """None if every CPU was computing, which is as it should be."""
        busiest, threads, cpus = nodes[0], self._threads(nodes[0]), len(self._timeline.cpus)
        arena: dict[str, Any] | None = self._timeline.arenas.get(busiest.arena)
        busy, asleep = sum(n.busy for n in nodes), sum(n.off_cpu for n in nodes)
        sleeps = asleep > 0.6 * busy and busy - asleep < 0.5 * self._span
        if arena is None or sum(node.calls for node in nodes) <= threads:
            return None
        evidence = (
            f"Its threads ({threads}) were busy {busy / (threads * self._span):.0%} of the "
            f"{duration(self._span)}, and asleep in a call for {asleep / busy:.0%} of that."
        )
        if arena["thread_limit"] < arena["concurrency"] and (sleeps or threads < cpus):
            return Finding(
                "thread limit",
                arena["name"],
                f"A thread limit of {threads} holds arena {arena['name']!r} back.",
                f"{evidence} It has {arena['concurrency']} slots.",
                f"Raise max_allowed_parallelism to {arena['concurrency'] + arena['dedicated']} "
                "with GlobalControl, or lift the limit that `python -m pytbbobs info` names.",
                min(round(arena["concurrency"] / threads, 1), self._gain(1, *nodes)),
            )
        if sleeps:
            remedy = _MORE_SLOTS if arena["explicit"] else _MORE_THREADS.get(busiest.role)
            return Finding(
                "bottleneck",
                busiest.name,
                f"Stage {busiest.name!r} limits throughput: its calls wait, and hold every thread.",
                evidence,
                (remedy or _MORE_SLOTS).format(threads),
                self._gain(busiest.busy / busy, busiest),
            )
        if threads < len(arena["cpus"]):
            return Finding(
                "thread limit",
                arena["name"],
                f"Arena {arena['name']!r} has fewer slots than CPUs, and all were in use.",
                f"{evidence} It may use {len(arena['cpus'])} CPUs.",
                "Give it more slots, or lift the limit that `python -m pytbbobs info` names.",
                round(len(arena["cpus"]) / threads, 1),
            )
        return None

    def _bursts(self) -> Finding | None:
        def share(node: NodeTotals) -> float:
            return node.backlogged / ((node.concurrency or 1) * self._span)

        stages = (node for node in self._nodes if node.role not in _WITH_OWN_THREAD)
        limited = list(filter(self._has_own_limit, stages))
        node = max(limited, key=share, default=None)
        if node is None or share(node) < _BACKLOGGED:
            return None
        # After a slow item has let a full window go, a backlog is the window's doing.
        if self._without_room() - sum(map(share, limited)) > share(node):
            return None
        return Finding(
            "bottleneck",
            node.name,
            f"Stage {node.name!r} limits throughput in bursts.",
            f"At concurrency {node.concurrency}, items waited for it during {share(node):.0%} of "
            f"the {duration(self._span)}. Its longest call took {duration(node.longest)}.",
            _REMEDIES.get(node.role, _REMEDIES[""])
            + " A larger max_in_flight lets the others work through a burst." * bool(node.role),
            self._gain(share(node), node),
        )

    def _without_room(self) -> float:
        return max(node.no_room for node in self._nodes) / self._span

    def _small_window(self) -> Finding | None:
        share = self._without_room()
        if share < 0.5 or (graph := self._nodes[0].graph) is None:
            return None
        description = self._timeline.graphs[graph]
        bound, busiest = description["max_in_flight"], max(self._nodes, key=self._load)
        return Finding(
            "max_in_flight",
            description["name"],
            f"max_in_flight={bound} limits throughput.",
            f"The input waited for room {share:.0%} of the {duration(self._span)}, although the "
            f"busiest part, {busiest.name!r}, was busy only {self._load(busiest):.0%} of it.",
            'Raise max_in_flight, or pass "auto" for brief stages. If a few items are much slower '
            "than the rest, ordered=False keeps them from holding the others back.",
            self._gain(1),
        )
