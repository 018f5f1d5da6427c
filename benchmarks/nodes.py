"""Nodes other than function nodes, and what limits a graph or pipeline on many cores."""

import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import native
from bodies import increment, library
from chains import GRAPH, LOOP
from harness import Case, Measure, Target, timed
from overheads import start_all

import pytbbobs as tbb
from pytbbobs import flow

ITEMS = range(100_000)


def through(build: Callable[[flow.Graph, flow.Node, flow.Node], object], expected: list) -> Measure:
    def run() -> list:
        results: list = []
        with flow.Graph() as g:
            source = flow.InputNode(g, ITEMS)
            build(g, source, flow.FunctionNode(g, flow.serial, results.append))
            source.activate()
        return sorted(results)

    return timed(run, expected, len(ITEMS))


def node_cases() -> Iterator[Case]:
    def left(number: int) -> tuple:
        return number, number + 1

    def right(number: int) -> tuple:
        return number, number + 2

    def key(pair: tuple) -> int:
        return pair[0]

    def total(pairs: tuple) -> int:
        return pairs[0][1] + pairs[1][1]

    def fork_and_join(g: flow.Graph, source: flow.Node, sink: flow.Node) -> None:
        join = flow.JoinNode(g, 2, key=key)
        for body, port in zip((left, right), join.inputs, strict=True):
            source >> flow.FunctionNode(g, flow.unlimited, body) >> port
        join >> flow.FunctionNode(g, flow.unlimited, total) >> sink

    def same_calls() -> list:
        results = []
        for number in ITEMS:
            one, other = left(number), right(number)
            if key(one) == key(other):
                results.append(total((one, other)))
        return sorted(results)

    expected = same_calls()
    yield Case(
        "Fork and keyed join",
        "us an item",
        {GRAPH: through(fork_and_join, expected), LOOP: timed(same_calls, expected, len(ITEMS))},
        [Target(GRAPH, LOOP, at_most=5)],
    )

    def limited(g: flow.Graph, source: flow.Node, sink: flow.Node) -> None:
        limiter = flow.LimiterNode(g, 16)
        source >> limiter >> sink >> limiter.decrementer

    builds = {
        "pytbbobs, no node between": lambda g, source, sink: source >> sink,
        "pytbbobs QueueNode": lambda g, source, sink: source >> flow.QueueNode(g) >> sink,
        "pytbbobs SequencerNode": lambda g, source, sink: (
            source >> flow.SequencerNode(g, operator.index) >> sink
        ),
        "pytbbobs LimiterNode": limited,
    }
    measures = {name: through(build, list(ITEMS)) for name, build in builds.items()}
    yield Case("From an input node to a sink", "us an item", measures)


def blocking_cases() -> Iterator[Case]:
    def until_all_run(put: Callable[[None], object], wait: Callable[[], object]) -> float:
        arrivals, all_run, may_end = itertools.count(1), [], threading.Event()

        def body() -> None:
            if next(arrivals) == 64:
                all_run.append(time.perf_counter())
                may_end.set()
            may_end.wait()

        start = time.perf_counter()
        for _ in range(64):
            put(body)
        may_end.wait()
        wait()
        return (all_run[0] - start) * 1e6

    g = flow.Graph(tbb.TaskArena(64, 0, dedicated=True))
    node = flow.FunctionNode(g, flow.unlimited, operator.call)
    with ThreadPoolExecutor(64) as pool:
        measures = {
            GRAPH: lambda: until_all_run(node.try_put, g.wait_for_all),
            "ThreadPoolExecutor": lambda: until_all_run(pool.submit, lambda: start_all(pool, 64)),
        }
        for warm_up in measures.values():
            warm_up()
        targets = [Target(GRAPH, "ThreadPoolExecutor", at_most=1)]
        yield Case("64 blocking bodies, until all run", "us", measures, targets)


def serial_cases() -> Iterator[Case]:
    c = library()

    def source_alone() -> float:
        with flow.Graph(tbb.TaskArena(1)) as g:
            source = flow.InputNode(g, range(10**6))
            source >> flow.FunctionNode(g, flow.unlimited, flow.native(c.increment))
            start = time.perf_counter()
            source.activate()
        return (time.perf_counter() - start) / 2

    def consumer_alone() -> float:
        count = 100_000
        with tbb.Pipeline(range(count + 1), tbb.TaskArena(), max_in_flight=count) as pipeline:
            results = iter(pipeline.map(increment))
            next(results)
            while pipeline.stats()["results"].queued < count:
                time.sleep(0.001)
            start = time.perf_counter()
            for _ in itertools.islice(results, count):
                pass
            return (time.perf_counter() - start) / count * 1e6

    yield Case(
        "Serial time",
        "us an item",
        {
            "pytbbobs, a source or a node": source_alone,
            "pytbbobs, a pipeline's consumer": consumer_alone,
            "a cache line between two CPUs": c.line_transfer_time,
        },
    )

    def tasks(size: float) -> Measure:
        def measure() -> float:
            c.set_duration(size)
            count = round(10_000 / size)
            with flow.Graph() as g:
                native.add_chain(g, count, c.slow_increment).activate()
            c.take_total()
            return 1000 * g._pytbbobs.core.tasks_started() / count

        return measure

    yield Case(
        "Tasks, which change counts that a whole graph shares",
        "for 1,000 items",
        {f"pytbbobs, {size} us bodies": tasks(size) for size in (0.1, 2, 10)},
    )
