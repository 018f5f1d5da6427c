"""Redraws the manual's picture of each kind of node. Needs Graphviz."""

import subprocess
from pathlib import Path

# What comes in, and what goes out.
NODES = {
    "InputNode": ([], ["1, 2, 3"]),
    "FunctionNode": (["x"], ["body(x)"]),
    "MultifunctionNode": (["x"], ["any number", "any number"]),
    "ContinueNode": (["signal", "signal"], ["body()"]),
    "AsyncNode": (["x"], ["later, from a gateway"]),
    "BufferNode": (["a, b"], ["b", "or a"]),
    "QueueNode": (["a, b"], ["a, b"]),
    "PriorityQueueNode": (["1, 3, 2"], ["3, 2, 1"]),
    "SequencerNode": (["2, 0, 1"], ["0, 1, 2"]),
    "OverwriteNode": (["a, b"], ["keeps b"]),
    "WriteOnceNode": (["a, b"], ["keeps a"]),
    "BroadcastNode": (["x"], ["x", "x"]),
    "LimiterNode": (["a, b, c", "decrementer"], ["a, b"]),
    "JoinNode": (["a", "b"], ["(a, b)"]),
    "SplitNode": (["(a, b)"], ["a", "b"]),
    "IndexerNode": (["a", "b"], ["(0, a), (1, b)"]),
    "CompositeNode": (["inner input"], ["inner output"]),
}

for name, (inputs, outputs) in NODES.items():
    lines = [f'in{i} [label="{text}"]; in{i} -> {name}' for i, text in enumerate(inputs)]
    lines += [f'out{i} [label="{text}"]; {name} -> out{i}' for i, text in enumerate(outputs)]
    dot = f"""digraph {{
        rankdir=LR; nodesep=0.1; ranksep=0.25; edge [arrowsize=0.6]
        node [shape=plain, fontname=Helvetica, fontsize=10]
        {name} [shape=box, style="rounded,filled", fillcolor="#e8f0fa", height=0.3]
        {"; ".join(lines)}
    }}"""
    svg = subprocess.check_output(["dot", "-Tsvg"], input=dot, text=True)
    (Path(__file__).parent.parent / f"docs/images/{name}.svg").write_text(svg[svg.index("<svg") :])
