"""A trace's opening lines and its table, for the summary and the page."""

from pytbbobs._tracing.finding import duration
from pytbbobs._tracing.totals import NodeTotals, Totals


def overview(totals: Totals) -> list[str]:
    timeline, nodes = totals.timeline, totals.active
    calls, threads = len(timeline.calls) + len(timeline.handed_over), set(timeline.calls.thread)
    lines = [f"{calls:,} calls on {len(threads)} threads in {duration(timeline.duration)}."]
    if busy := sum(node.busy for node in nodes):
        lines.append(f"Most time went to {nodes[0].name!r}: {nodes[0].busy / busy:.0%} of it.")
    if timeline.missing_events:
        which = "earlier" if timeline.recorded and timeline.recorded[0] else "later"
        lines.append(
            f"The buffer filled, so {timeline.missing_events:,} {which} events are missing: raise "
            "max_events to see them."
        )
    return lines


def table(totals: Totals, most: int) -> tuple[list[str], list[list[str]]]:
    header = ["node", "calls", "busy", "a call", "max queued", "dropped"]
    header += ["failed", "unmatched", "running"] * (totals.timeline.version > 1)

    def cells(node: NodeTotals) -> list[str]:
        counts = node.most_queued, node.drops, node.failures, node.unmatched, node.running
        times = node.busy, node.busy / ((node.calls + node.running) or 1)
        return [node.name, f"{node.calls:,}", *map(duration, times), *(f"{n:,}" for n in counts)]

    rows = [cells(node)[: len(header)] for node in totals.active[:most]]
    if (more := len(totals.active) - most) > 0:
        rows.append([f"and {more:,} more", *[""] * (len(header) - 1)])
    return header, rows
