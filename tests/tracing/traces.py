"""Trace files whose times are all chosen by a test, so the machine's speed plays no part."""

import json

import pytbbobs as tbb

THREADS = 4


def span(category, thread, start, duration, **args):
    """Times are in milliseconds."""
    times = {"ts": start * 1000, "dur": duration * 1000}
    return {"ph": "X", "cat": category, "name": "", "pid": 1, "tid": thread, **times, "args": args}


def call(node, thread, start, duration, queued=0, **args):
    fields = {"node": node, "arena": 1, "slot": 0, "cpu": 0, "queued": queued} | args
    return span("call", thread, start, duration, **fields)


def mark(category, node, thread, time):
    return {"ph": "i", "cat": category, "tid": thread, "ts": time * 1000, "args": {"node": node}}


def load(folder, concurrencies, events, version, arena=None, **more):
    """Nodes are numbered from 1, and make a chain."""
    nodes = [
        {"ids": [key], "name": name, "kind": "function", "detail": "", "concurrency": limit}
        for key, (name, limit) in enumerate(concurrencies.items(), 1)
    ]
    names = list(concurrencies)
    edges = [[a, "", b, ""] for a, b in zip(names, names[1:], strict=False)]  # noqa: RUF007
    fields = {"id": 1, "name": "arena", "explicit": True, "cpus": [0], "reserved_slots": 1}
    about = {
        "format_version": version,
        "duration_ns": 10**9,
        "missing_events": 0,
        "cpus": [0],
        "arenas": [{**fields, "concurrency": THREADS, "thread_limit": THREADS, **(arena or {})}],
        "graphs": [{"name": "graph", "nodes": nodes, "edges": edges}],
    }
    document = {"otherData": {"pytbbobs": about | more}, "traceEvents": events}
    (folder / "run.json").write_text(json.dumps(document))
    return tbb.Trace.load(folder / "run.json")
