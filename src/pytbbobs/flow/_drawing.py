"""Pictures of a graph, from its description."""

import html
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

from pytbbobs._runtime import formatting

_MOST_ACROSS = 8  # more nodes would be too wide to read


def _label(*lines: str) -> str:
    # Graphviz reads backslash escapes and HTML entities even in plain labels.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    parts = [part for line in lines if line for part in line.split("\n")]
    return '"' + "\\n".join(formatting.printable(part).translate(escapes) for part in parts) + '"'


def to_dot(
    graph: Mapping[str, Any], captions: Mapping[str, str], classes: Mapping[str, str] = {}
) -> str:
    """`classes` go into an SVG, for a page's styles and scripts."""
    numbers = {node["name"]: number for number, node in enumerate(graph["nodes"])}
    direction = "LR" if len(numbers) <= _MOST_ACROSS else "TB"
    lines = [
        "digraph flow {",
        f"  graph [rankdir={direction}, ranksep=0.3, fontname=Helvetica];",
        f"  graph [tooltip={_label(graph['name'])}];",
        '  node [shape=box, fontname=Helvetica, fontsize=10, fillcolor="#e8f0fa"];',
        "  edge [fontname=Helvetica, fontsize=9, labeldistance=1.5];",
    ]
    for node in graph["nodes"]:
        kind = "" if node["kind"] == node["name"] else node["kind"]
        about = ": ".join(filter(None, [kind, node["detail"]]))
        label = _label(node["name"], about, captions.get(node["name"], ""))
        style = "solid" if node["concurrency"] is None else '"rounded,filled"'
        if node["name"] in classes:
            style += f', class="{classes[node["name"]]}"'
        lines.append(f"  n{numbers[node['name']]} [label={label}, style={style}];")
    for source, output, target, input_ in graph["edges"]:
        if special := output == "errors" or input_ == "decrementer":
            attributes = f"label={_label(' to '.join(filter(None, [output, input_])))}"
        else:
            attributes = f"taillabel={_label(output)}, headlabel={_label(input_)}"
        style = "dashed" if special else "solid"
        lines.append(f"  n{numbers[source]} -> n{numbers[target]} [{attributes}, style={style}];")
    return "\n".join([*lines, "}", ""])


def to_svg(dot: str) -> str | None:
    """None where Graphviz is not installed."""
    if not shutil.which("dot"):
        return None
    drawn = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    svg = drawn.stdout.decode()
    return svg[svg.index("<svg") :]


def to_html_list(graph: Mapping[str, Any]) -> str:
    targets: dict[str, list[str]] = {node["name"]: [] for node in graph["nodes"]}
    for source, _, target, _ in graph["edges"]:
        targets[source].append(target)
    lines = [f"{name} → {', '.join(ends)}" if ends else name for name, ends in targets.items()]
    items = "".join(f"<li>{html.escape(formatting.printable(line))}</li>" for line in lines)
    return f"<ul>{items}</ul><p>Install Graphviz to see this as a picture.</p>"
