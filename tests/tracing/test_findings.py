"""Findings, on traces whose times are all chosen here, so the machine's speed plays no part."""

import json
import re

import pytest

import pytbbobs as tbb

THREADS = 4


def span(category, thread, start, duration, **args):
    """Times are in milliseconds."""
    times = {"ts": start * 1000, "dur": duration * 1000}
    return {"ph": "X", "cat": category, "name": "", "pid": 1, "tid": thread, **times, "args": args}


def call(node, thread, start, duration, queued=0):
    return span("call", thread, start, duration, node=node, arena=1, slot=0, cpu=0, queued=queued)


@pytest.fixture
def trace_of(tmp_path):
    def load(concurrencies, events):
        nodes = [
            {"ids": [key], "name": name, "kind": "function", "detail": "", "concurrency": limit}
            for key, (name, limit) in enumerate(concurrencies.items(), 1)
        ]
        arena = {"id": 1, "name": "arena", "explicit": True, "cpus": [0], "reserved_slots": 1}
        about = {
            "format_version": 1,
            "duration_ns": 10**9,
            "missing_events": 0,
            "cpus": [0],
            "arenas": [{**arena, "concurrency": THREADS, "thread_limit": THREADS}],
            "graphs": [{"name": "graph", "nodes": nodes, "edges": []}],
        }
        path = tmp_path / "run.json"
        path.write_text(json.dumps({"otherData": {"pytbbobs": about}, "traceEvents": events}))
        return tbb.Trace.load(path)

    return load


def kinds(trace):
    return {(finding.kind, finding.subject) for finding in trace.findings()}


def test_unlimited_stages_that_keep_all_threads_busy_have_no_findings(trace_of):
    events = [
        call(1 + turn % 2, thread, 2 * turn, 2) for thread in range(THREADS) for turn in range(50)
    ]
    assert "No findings." in trace_of({"first": 0, "second": 0}, events).summary()


def test_a_serial_stage_that_is_always_busy_is_the_bottleneck_and_its_queue_grows(trace_of):
    events = [call(1, 0, 0.01 * n, 0.01) for n in range(150)]
    events += [call(2, 1, 2 * n, 2, queued=149 - n) for n in range(150)]
    trace = trace_of({"quick": 0, "slow": 1}, events)
    assert kinds(trace) == {("bottleneck", "slow"), ("growing queue", "slow")}
    assert re.search(r"'slow' limits throughput.\n  Evidence: .*\n  Remedy: ", trace.summary())


def test_a_serial_stage_that_is_idle_half_the_time_is_not(trace_of):
    assert kinds(trace_of({"slow": 1}, [call(1, 0, 4 * n, 2) for n in range(150)])) == set()


@pytest.mark.parametrize("body", [2, 0.02])
@pytest.mark.parametrize(("wait", "expected"), [(5, {("gil", "")}), (0.05, set())])
def test_long_waits_for_the_gil_are_found_and_short_ones_are_not(trace_of, body, wait, expected):
    events = []
    for turn in range(40):
        start = turn * (wait + body + 0.2)
        events += [span("gil", 0, start, wait), call(1, 0, start + wait, body)]
    assert kinds(trace_of({"compute": 0}, events)) == expected
