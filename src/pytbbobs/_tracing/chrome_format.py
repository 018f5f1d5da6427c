"""Stores a Timeline as Chrome Trace Event JSON, and reads it back."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pytbbobs._runtime.files import StrPath
from pytbbobs._tracing.timeline import ArenaSpan, Call, GilWait, Mark, Timeline

FORMAT_VERSION = 1

# A body node's depth is on each of its calls; viewers also get it as a counter, this often.
_COUNTER_INTERVAL = 100_000


def write(timeline: Timeline, file: BinaryIO) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "duration_ns": timeline.duration,
        "missing_events": timeline.missing_events,
        "cpus": timeline.cpus,
        "arenas": list(timeline.arenas.values()),
        "graphs": timeline.graphs,
    }
    file.write(f'{{"otherData": {{"pytbbobs": {json.dumps(about)}}},\n"traceEvents": [\n'.encode())
    file.write(b'{"ph":"M","pid":1,"tid":0,"name":"process_name","args":{"name":"pytbbobs"}}')
    file.writelines(f",\n{event}".encode() for event in _events(timeline))
    file.write(b"\n]}\n")


def _events(timeline: Timeline) -> Iterator[str]:
    # Formatted by hand, since json.dumps on a million dicts takes several times as long.
    def event(phase: str, category: str, name: str, thread: int, time: int, rest: str) -> str:
        return (
            f'{{"ph":"{phase}","cat":"{category}","name":{name},"pid":1,"tid":{thread},'
            f'"ts":{time / 1000:.3f},{rest}}}'
        )

    def span(category: str, name: str, thread: int, start: int, end: int, args: str) -> str:
        rest = f'"dur":{(end - start) / 1000:.3f},"args":{{{args}}}'
        return event("X", category, name, thread, start, rest)

    def counter(category: str, node: int, thread: int, time: int, depth: int) -> str:
        rest = f'"id":"{node}","args":{{"queued":{depth}}}'
        return event("C", category, names[node], thread, time, rest)

    names = {key: json.dumps(node.name) for key, node in timeline.nodes.items()}
    for thread, name in timeline.threads.items():
        yield json.dumps(
            {"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": name}}
        )
    for inside in timeline.arena_spans:
        args = f'"arena":{inside.arena},"slot":{inside.slot},"cpu":{inside.cpu},'
        args += f'"is_worker":{json.dumps(inside.is_worker)}'
        yield span("arena", json.dumps(timeline.arena_name(inside.arena)), *inside[:3], args)
    shown: dict[int, tuple[int, int]] = {}
    for thread, start, end, node, arena, slot, cpu, queued in timeline.calls:
        args = f'"node":{node},"arena":{arena},"slot":{slot},"cpu":{cpu},"queued":{queued}'
        yield span("call", names[node], thread, start, end, args)
        time, depth = shown.get(node, (-_COUNTER_INTERVAL, 0))
        if queued != depth and (not queued or abs(start - time) >= _COUNTER_INTERVAL):
            shown[node] = (start, queued)
            yield counter("backlog", node, thread, start, queued)
    for wait in timeline.gil_waits:
        yield span("gil", '"waiting for the GIL"', *wait, "")
    for mark in timeline.depths:
        yield counter("queue", mark.node, mark.thread, mark.time, mark.value)
    for mark in timeline.drops:
        rest = f'"s":"t","args":{{"node":{mark.node}}}'
        yield event("i", "drop", names[mark.node], mark.thread, mark.time, rest)


def read(path: StrPath) -> Timeline:
    """Raises ValueError, in one line, for anything but a whole trace of a known version."""
    name = os.fspath(path)
    try:
        document = json.loads(Path(path).read_bytes())
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError(f"{name} is empty") from None
        ours = '"pytbbobs"' in error.doc[:200]
        cause = "is truncated or damaged" if ours else "is not a pytbbobs trace"
        raise ValueError(f"{name} {cause}: invalid JSON at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not a pytbbobs trace: it is not JSON text") from None
    try:
        about = document["otherData"]["pytbbobs"]
        version = about["format_version"]
    except (KeyError, TypeError):
        raise ValueError(f"{name} is JSON, but not a trace that pytbbobs wrote") from None
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"{name} has format version {version!r}, and this pytbbobs reads version "
            f"{FORMAT_VERSION}: upgrade pytbbobs"
        )
    try:
        return _timeline(about, document["traceEvents"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is damaged: a field is missing or wrong: {error}") from None


def _graph(stored: Any) -> dict[str, Any]:
    nodes = [
        {
            "ids": list(map(int, node["ids"])),
            **{key: str(node[key]) for key in ("name", "kind", "detail")},
            "concurrency": None if node["concurrency"] is None else int(node["concurrency"]),
        }
        for node in stored["nodes"]
    ]
    names = {node["name"]: node["name"] for node in nodes}
    edges = [[names[a], str(out), names[b], str(into)] for a, out, b, into in stored["edges"]]
    return {"name": str(stored["name"]), "nodes": nodes, "edges": edges}


def _arena(stored: Any) -> dict[str, Any]:
    numbers = {
        key: int(stored[key]) for key in ("id", "concurrency", "reserved_slots", "thread_limit")
    }
    return {
        **numbers,
        "name": str(stored["name"]),
        "explicit": bool(stored["explicit"]),
        "cpus": list(map(int, stored["cpus"])),
    }


def _timeline(about: Any, events: Any) -> Timeline:
    timeline = Timeline(
        duration=int(about["duration_ns"]),
        missing_events=int(about["missing_events"]),
        cpus=list(map(int, about["cpus"])),
        graphs=list(map(_graph, about["graphs"])),
        arenas={arena["id"]: arena for arena in map(_arena, about["arenas"])},
    )
    for event in events:
        thread, args = int(event["tid"]), event["args"]
        if event["ph"] == "M":
            if event["name"] == "thread_name":
                timeline.threads[thread] = str(args["name"])
            continue
        timeline.threads.setdefault(thread, f"thread {thread}")
        category, start = event["cat"], round(float(event["ts"]) * 1000)
        end = start + round(float(event.get("dur", 0)) * 1000)
        if category == "call":
            fields = (args["node"], args["arena"], args["slot"], args["cpu"], args["queued"])
            timeline.calls.append(Call(thread, start, end, *map(int, fields)))
        elif category == "arena":
            arena, slot, cpu = int(args["arena"]), int(args["slot"]), int(args["cpu"])
            timeline.arena_spans.append(
                ArenaSpan(thread, start, end, arena, slot, cpu, bool(args["is_worker"]))
            )
        elif category == "gil":
            timeline.gil_waits.append(GilWait(thread, start, end))
        elif category == "queue":
            timeline.depths.append(Mark(thread, start, int(event["id"]), int(args["queued"])))
        elif category == "drop":
            timeline.drops.append(Mark(thread, start, int(args["node"]), 1))
        elif category != "backlog":
            raise ValueError(f"unknown category {category!r}")
    return timeline
