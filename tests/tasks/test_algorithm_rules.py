"""The rules that every algorithm shares with task groups."""

import contextvars
import functools
import json
import operator
import os
import signal
import threading

import pytest
from support import CPUS, own_process

import pytbbobs as tbb

COUNT = 8


def reduce(call, **options):
    def body(part, value):
        return value + len([*map(call, part)])

    assert tbb.parallel_reduce(range(COUNT), 0, body, operator.add, **options) == COUNT


def scan(call):
    def body(part, value, is_final):
        return value + len([*map(call, part)] if is_final else part)

    assert tbb.parallel_scan(range(COUNT), 0, body, operator.add) == COUNT


def tiles(call, **options):
    tbb.parallel_for((range(COUNT), range(1)), lambda tile: [*map(call, tile[0])], **options)


def feed(call):
    def body(index, feeder):
        if index + 1 < COUNT:
            feeder.add(index + 1)
        call(index)

    tbb.parallel_for_each([0], body, feeder=True)


def in_order(call):
    with tbb.TaskGroup() as group:
        first, *rest = [group.defer(call, index) for index in range(COUNT)]
        for handle in rest:
            group.set_task_order(first, handle)
            group.run(handle)
        group.run(first)


# Each calls its argument once with each index.
ALGORITHMS = {
    "tiles": tiles,
    "affinity": lambda call: tiles(call, partitioner=tbb.AffinityPartitioner()),
    "reduce": reduce,
    "static": lambda call: reduce(call, partitioner="static"),
    "deterministic": lambda call: reduce(call, deterministic=True),
    "scan": scan,
    "for_each": lambda call: tbb.parallel_for_each(range(COUNT), call),
    "feeder": feed,
    "invoke": lambda call: tbb.parallel_invoke(*[functools.partial(call, n) for n in range(COUNT)]),
    "order": in_order,
}
each = pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)


@each
def test_bodies_run_in_the_callers_arena_and_a_copy_of_its_context(threads, algorithm):
    variable, seen = contextvars.ContextVar("variable"), []

    def call(index):
        seen.append((index, variable.get(), tbb.this_task_arena.max_concurrency()))
        variable.set("body")

    def run():
        variable.set("caller")
        algorithm(call)
        return variable.get()

    assert tbb.TaskArena(COUNT).execute(run) == "caller"
    assert sorted(seen) == [(index, "caller", COUNT) for index in range(COUNT)]


@each
def test_the_first_exception_is_raised_and_skips_the_rest(algorithm):
    calls = []
    with pytest.raises(ZeroDivisionError):
        tbb.TaskArena(1).execute(algorithm, lambda index: (calls.append(index), 1 / 0))
    assert len(calls) == 1


@each
def test_an_isolated_wait_takes_no_sibling_that_wants_its_lock(arena, algorithm):
    lock, done = threading.Lock(), []

    def sibling(_):
        assert lock.acquire(timeout=30)
        tbb.this_task_arena.isolate(algorithm, lambda index: done.append(os.sched_yield()))
        lock.release()

    arena.execute(algorithm, sibling)
    assert len(done) == COUNT * COUNT


@each
def test_calls_appear_in_a_trace(algorithm, tmp_path):
    with tbb.trace(path := tmp_path / "trace.json"):
        tbb.TaskArena(1).execute(algorithm, abs)
    events = json.loads(path.read_text())["traceEvents"]
    assert sum(event.get("cat") == "call" for event in events) >= (
        1 if algorithm is ALGORITHMS["static"] else 2
    )


@own_process(cpus=CPUS[:1])
def test_every_algorithm_nests_in_every_other_on_one_cpu():
    for arena in (tbb.TaskArena(), tbb.TaskArena(3, 3), tbb.TaskArena(2, 0, dedicated=True)):
        for outer in ALGORITHMS.values():
            for inner in ALGORITHMS.values():
                done = []
                arena.execute(outer, lambda _, inner=inner, done=done: inner(done.append))
                assert len(done) == COUNT * COUNT


@pytest.mark.parametrize("kind", ["group", "graph"])
@own_process
def test_ctrl_c_in_a_blocks_own_code_reaches_inner_loops(kind):
    started = threading.Event()

    def call(_):
        started.set()
        while True:
            tbb.parallel_for(range(1), len)

    arena = tbb.TaskArena(1, 0, dedicated=True)
    work = tbb.TaskGroup(arena) if kind == "group" else tbb.flow.Graph(arena)
    with pytest.raises(KeyboardInterrupt), work:
        work.run(call, 0) if kind == "group" else tbb.flow.FunctionNode(work, 1, call).try_put(0)
        started.wait()
        signal.raise_signal(signal.SIGINT)


@own_process
def test_ctrl_c_skips_the_rest_and_reaches_inner_loops():
    def call(index):
        calls.append(index)
        if unsent.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        while True:
            tbb.parallel_for(range(1), len)

    with tbb.GlobalControl(2):
        for arena in (tbb.TaskArena(1), tbb.TaskArena(2)):
            for algorithm in ALGORITHMS.values():
                calls, unsent = [], threading.Lock()
                with pytest.raises(KeyboardInterrupt):
                    arena.execute(algorithm, call)
                assert len(calls) <= arena.max_concurrency()
                arena.execute(algorithm, abs)
