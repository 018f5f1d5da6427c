"""A trace as one offline HTML page."""

import array
import base64
import html
import importlib.resources
import json
import string
from collections.abc import Iterable
from typing import Any

from pytbbobs._runtime import formatting
from pytbbobs._tracing import findings
from pytbbobs._tracing.timeline import Timeline
from pytbbobs.flow import _drawing

_MOST_COLOURS = 10
_MOST_GRAPHS = 8
_MOST_NODES_DRAWN = 200


def _escape(text: str) -> str:
    return html.escape(formatting.printable(text))


def _plot_text(text: str) -> str:
    """Plotly reads tags and entities in labels."""
    return html.escape(formatting.printable(text), quote=False)


def _series(
    timeline: Timeline, kind: str, spans: Iterable[tuple[str, int, int, int]]
) -> list[dict[str, Any]]:
    """Groups (name, thread, start, end) by name, as packed times for each lane."""
    lanes = {thread: lane for lane, thread in enumerate(timeline.threads)}
    grouped: dict[str, dict[int, list[tuple[int, int]]]] = {}
    for name, thread, start, end in spans:
        grouped.setdefault(name, {}).setdefault(lanes[thread], []).append((start, end))

    def pack(times: list[tuple[int, int]]) -> str:
        milliseconds = array.array("d", (time / 1e6 for span in sorted(times) for time in span))
        return base64.b64encode(milliseconds).decode()

    return [
        {"kind": kind, "name": _plot_text(name), "lanes": {k: pack(v) for k, v in by_lane.items()}}
        for name, by_lane in grouped.items()
    ]


def _plot_data(timeline: Timeline) -> str:
    coloured = {node.name for node in timeline.active_nodes()[:_MOST_COLOURS]}
    names = {k: n.name if n.name in coloured else "other nodes" for k, n in timeline.nodes.items()}
    shaded = set(list(timeline.arenas)[:_MOST_COLOURS])
    arena_spans = (
        (f"in {timeline.arena_name(s.arena)}" if s.arena in shaded else "in other arenas", *s[:3])
        for s in timeline.arena_spans
    )
    waits = (("waiting for the GIL", *w) for w in timeline.gil_waits if w.end - w.start > 5000)
    data = {
        "duration": timeline.duration / 1e6,
        "lanes": [_plot_text(name) for name in timeline.threads.values()],
        "series": [
            *_series(timeline, "arena", arena_spans),
            *_series(timeline, "call", ((names[c.node], *c[:3]) for c in timeline.calls)),
            *_series(timeline, "gil", waits),
        ],
    }
    return json.dumps(data).replace("<", "\\u003c")


def _graphs(timeline: Timeline) -> str:
    captions: dict[int, dict[str, str]] = {}
    for node in timeline.active_nodes():
        if node.graph is not None:
            caption = f"{node.calls:,} calls, {formatting.duration(node.busy / 1e9)}"
            captions.setdefault(node.graph, {})[node.label] = caption if node.calls else ""
    parts = []
    for number in list(captions)[:_MOST_GRAPHS]:
        graph = timeline.graphs[number]
        if len(graph["nodes"]) > _MOST_NODES_DRAWN:
            picture = f"<p>With {len(graph['nodes']):,} nodes, it is too large to draw.</p>"
        else:
            svg = _drawing.to_svg(_drawing.to_dot(graph, captions[number]))
            picture = svg or _drawing.to_html_list(graph)
        parts.append(f"<figure><figcaption>{_escape(graph['name'])}</figcaption>{picture}</figure>")
    if len(captions) > _MOST_GRAPHS:
        parts.append(f"<p>{len(captions) - _MOST_GRAPHS:,} less busy graphs are not drawn.</p>")
    return "".join(parts) or "<p>No graph ran.</p>"


def _table(timeline: Timeline) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = findings.table_rows(timeline, 200)
    return row("th", findings.TABLE_HEADER) + "".join(row("td", cells) for cells in rows)


def render(timeline: Timeline) -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise ImportError("the HTML page needs plotly: run `pip install plotly`") from error
    found = [
        f"<div class=finding><strong>{_escape(finding.problem)}</strong>"
        f"<p>Evidence: {_escape(finding.evidence)}</p>"
        f"<p>Remedy: {_escape(finding.remedy)}</p></div>"
        for finding in findings.find(timeline)
    ]
    files = importlib.resources.files(__package__)
    return string.Template((files / "page.html").read_text("utf-8")).substitute(
        overview=_escape(" ".join(findings.overview(timeline))),
        findings="".join(found) or "<p>No findings.</p>",
        graphs=_graphs(timeline),
        table=_table(timeline),
        data=_plot_data(timeline),
        plotly=get_plotlyjs(),
        script=(files / "timeline.js").read_text("utf-8"),
    )
