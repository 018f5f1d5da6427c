"""What went wrong in a run, in plain words."""

import bisect
import collections
import dataclasses
from collections.abc import Iterator

from pytbbobs._runtime import formatting
from pytbbobs._runtime.publishing import public
from pytbbobs._tracing.timeline import NodeTotals, Timeline

_MILLISECOND = 1_000_000
# In a shorter run, start-up and noise explain as much as any stage does.
_WORTH_JUDGING = 20 * _MILLISECOND
_GIL_SAMPLE_PAUSE = _MILLISECOND // 10  # as in python/gil.cpp


@public
@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault in a traced run.

    Attributes:
        kind: "bottleneck", "growing queue", "gil", "no worker", "outside cpus" or "drops".
        subject: The name of the node, arena or thread, if it is about one.
        problem: What is wrong.
        evidence: The figures that show it.
        remedy: What to try.
    """

    kind: str
    subject: str
    problem: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}\n  Evidence: {self.evidence}\n  Remedy: {self.remedy}"


def _time(nanoseconds: float) -> str:
    return formatting.duration(nanoseconds / 1e9)


def _graph_spans(timeline: Timeline) -> dict[int | None, int]:
    first: dict[int | None, int] = {}
    last: dict[int | None, int] = {}
    for call in timeline.calls:
        graph = timeline.nodes[call.node].graph
        first[graph] = min(first.get(graph, call.start), call.start)
        last[graph] = max(last.get(graph, 0), call.end)
    return {graph: last[graph] - first[graph] for graph in first}


def _bottlenecks(timeline: Timeline) -> Iterator[Finding]:
    """A stage that was always at its limit, although its arena had more threads to give."""
    spans = _graph_spans(timeline)
    worst: dict[int | None, tuple[float, NodeTotals]] = {}
    for node in timeline.active_nodes():
        arena = timeline.arenas.get(node.arena)
        threads = arena["concurrency"] if arena else len(timeline.cpus)
        span = spans.get(node.graph, 0)
        if (
            node.concurrency
            and node.concurrency < threads
            and node.calls > 1
            and span > _WORTH_JUDGING
        ):
            load = node.busy / (node.concurrency * span)
            if load >= 0.75 and load > worst.get(node.graph, (0.0, node))[0]:
                worst[node.graph] = (load, node)
    for load, node in worst.values():
        yield Finding(
            "bottleneck",
            node.name,
            f"Stage {node.name!r} limits throughput.",
            f"At concurrency {node.concurrency} it was busy {load:.0%} of the "
            f"{_time(spans[node.graph])} that its graph ran, "
            f"{_time(node.busy / node.calls)} a call.",
            "Raise its concurrency. If it must stay serial, as a source must, move some of its "
            "work to a parallel stage.",
        )


def _growing_queues(timeline: Timeline) -> Iterator[Finding]:
    for node in timeline.active_nodes():
        if node.concurrency != 1 or node.most_queued < 20 or not node.calls:
            continue
        delay = node.most_queued * node.busy / node.calls
        if delay > _WORTH_JUDGING:
            yield Finding(
                "growing queue",
                node.name,
                f"Serial node {node.name!r} has a growing queue: messages come faster than it "
                "handles them.",
                f"Up to {node.most_queued:,} were waiting, which is {_time(delay)} of its work.",
                "Raise its concurrency, or bound the queue with a LimiterNode or max_in_flight.",
            )


def _gil_samples(timeline: Timeline) -> Iterator[int]:
    """The waits of threads that had been out of Python long enough for others to get in."""
    ends = collections.defaultdict(list)
    for call in timeline.calls:
        ends[call.thread].append(call.end)
    waits = [wait for wait in timeline.gil_waits if wait.thread in ends]
    for wait in waits:
        ends[wait.thread].append(wait.end)
    for times in ends.values():
        times.sort()
    for wait in waits:
        times = ends[wait.thread]
        earlier = bisect.bisect_left(times, wait.start)
        if not earlier or wait.start - times[earlier - 1] >= _GIL_SAMPLE_PAUSE:
            yield wait.end - wait.start


def _gil(timeline: Timeline) -> Iterator[Finding]:
    """Waits inside a body cannot be seen, so entries to Python serve as a sample of them."""
    working = {call.thread for call in timeline.calls}
    waits = (wait.end - wait.start for wait in timeline.gil_waits if wait.thread in working)
    total = sum(wait for wait in waits if wait > _MILLISECOND)
    busy = sum(node.busy for node in timeline.active_nodes())
    samples = list(_gil_samples(timeline))
    slow = sum(wait > _MILLISECOND for wait in samples)
    if total > _WORTH_JUDGING and (slow >= max(3, 0.4 * len(samples)) or total > 0.15 * busy):
        yield Finding(
            "gil",
            "",
            "Threads spent much of their time waiting for the GIL.",
            f"{slow:,} of {len(samples):,} sampled entries to Python waited over 1 ms. Such waits "
            f"took {_time(total)} in all, and more are hidden in the bodies' {_time(busy)}.",
            "Use free-threaded Python, native bodies, or calls that release the GIL, and look for "
            "another busy Python thread.",
        )


def _workerless_arenas(timeline: Timeline) -> Iterator[Finding]:
    calls = collections.Counter(call.arena for call in timeline.calls)
    had_workers = {span.arena for span in timeline.arena_spans if span.is_worker}
    for key, arena in timeline.arenas.items():
        if (
            not calls[key]
            or key in had_workers
            or (len(timeline.cpus) == 1 and not arena["explicit"])
        ):
            continue
        if arena["reserved_slots"] >= arena["concurrency"]:
            cause = f"All {arena['concurrency']} of its slots are reserved"
            remedy = "Pass reserved_slots=0, or give it more slots."
        elif arena["thread_limit"] == 1:
            cause = "The thread limit is 1"
            remedy = "Raise max_allowed_parallelism with GlobalControl."
        else:
            continue
        yield Finding(
            "no worker",
            arena["name"],
            f"Arena {arena['name']!r} had no worker, so its work ran only while a thread waited.",
            f"{cause}, and no worker entered during its {calls[key]:,} calls.",
            remedy,
        )


def _strays(timeline: Timeline) -> Iterator[Finding]:
    allowed = {key: set(arena["cpus"]) for key, arena in timeline.arenas.items()}
    strays: dict[tuple[int, int], list[int]] = {}
    for call in timeline.calls:
        if call.arena in allowed and call.cpu not in allowed[call.arena]:
            strays.setdefault((call.thread, call.arena), []).append(call.cpu)
    for (thread, arena), cpus in strays.items():
        name = timeline.threads[thread]
        yield Finding(
            "outside cpus",
            name,
            f"Thread {name!r} ran outside the CPUs of arena {timeline.arena_name(arena)!r}.",
            f"{len(cpus):,} of its calls ended on CPUs {sorted(set(cpus))}; the arena has "
            f"{sorted(allowed[arena])}.",
            "Look for a hook or body that calls os.sched_setaffinity, and keep it within the "
            "mask that it finds on entry.",
        )


def _drops(timeline: Timeline) -> Iterator[Finding]:
    for node in timeline.active_nodes():
        if node.drops:
            yield Finding(
                "drops",
                node.name,
                f"Node {node.name!r} dropped messages.",
                f"{node.drops:,} were refused by a successor, or had a key already in use.",
                "Put a QueueNode before the successor that refuses, or make it queueing.",
            )


def find(timeline: Timeline) -> list[Finding]:
    checks = (_bottlenecks, _growing_queues, _gil, _workerless_arenas, _strays, _drops)
    return [finding for check in checks for finding in check(timeline)]


def overview(timeline: Timeline) -> list[str]:
    threads = len({call.thread for call in timeline.calls})
    lines = [f"{len(timeline.calls):,} calls on {threads} threads in {_time(timeline.duration)}."]
    nodes = timeline.active_nodes()
    if busy := sum(node.busy for node in nodes):
        lines.append(f"Most time went to {nodes[0].name!r}: {nodes[0].busy / busy:.0%} of it.")
    if timeline.missing_events:
        lines.append(
            f"The buffer filled, so {timeline.missing_events:,} later events are missing: raise "
            "max_events to see them."
        )
    return lines


TABLE_HEADER = ["node", "calls", "busy", "a call", "max queued", "dropped"]


def table_rows(timeline: Timeline, most: int) -> list[list[str]]:
    nodes = timeline.active_nodes()
    rows = [
        [
            node.name,
            f"{node.calls:,}",
            _time(node.busy),
            _time(node.busy / node.calls if node.calls else 0),
            f"{node.most_queued:,}",
            f"{node.drops:,}",
        ]
        for node in nodes[:most]
    ]
    return rows + [[f"and {len(nodes) - most:,} more", *[""] * 5]] * (len(nodes) > most)
