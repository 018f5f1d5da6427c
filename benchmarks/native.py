"""Native bodies, beside C++."""

import ctypes
from collections.abc import Callable, Iterator

from bodies import library
from chains import GRAPH, LOOP, PIPELINE, SPLIT
from contenders import THREADS
from harness import Case, Measure, Target, timed

import pytbbobs as tbb
from pytbbobs import flow

CPP = "the same graph in C++"


def add_chain(g: flow.Graph, count: int, body: Callable) -> flow.InputNode:
    source = node = flow.InputNode(g, range(count))
    for function in [body] * 4 + [library().add_to_total]:
        node = node >> flow.FunctionNode(g, flow.unlimited, flow.native(function))
    return source


def graph(count: int, body: Callable) -> None:
    with flow.Graph() as g:
        add_chain(g, count, body).activate()


def pipeline(count: int, body: Callable) -> None:
    built = tbb.Pipeline(range(count))
    for _ in range(4):
        built.map(flow.native(body))
    library().add_to_total(sum(built))


def in_cpp(count: int, body: Callable) -> None:
    library().run_chain(ctypes.c_int64(count), body)


def on_threads(threads: int) -> Callable:
    return lambda count, body: library().run_threads(ctypes.c_int64(count), body, threads)


def two_chains(graphs: int) -> Callable:
    def run(count: int, body: Callable) -> None:
        made = [flow.Graph() for _ in range(graphs)]
        for source in [add_chain(g, count, body) for g in (made[0], made[-1])]:
            source.activate()
        for g in made:
            g.wait_for_all()

    return run


def measure(way: Callable, count: int, body: Callable, chains: int = 1) -> Measure:
    def run() -> int:
        way(count, body)
        return library().take_total()

    return timed(run, chains * sum(range(4, count + 4)), chains * 4 * count)


def cases() -> Iterator[Case]:
    c = library()
    yield Case(
        "Trivial native bodies",
        "us a call",
        {GRAPH: measure(graph, 500_000, c.increment), CPP: measure(in_cpp, 500_000, c.increment)},
        [Target(GRAPH, CPP, at_most=1.25)],
    )
    c.set_duration(0.5)
    one, two = "pytbbobs, one graph", "pytbbobs, two graphs"
    yield Case(
        "Two unconnected chains of 0.5 us native bodies",
        "us a call",
        {
            one: measure(two_chains(1), 50_000, c.slow_increment, 2),
            two: measure(two_chains(2), 50_000, c.slow_increment, 2),
        },
        [Target(two, one, at_least=0.95)],
    )
    ways = {
        GRAPH: graph,
        PIPELINE: pipeline,
        CPP: in_cpp,
        LOOP: on_threads(1),
        SPLIT: on_threads(THREADS),
    }
    for size, share in [(2, 0.85), (45, 0.9)]:
        c.set_duration(size)
        count = 25_000 * THREADS // size
        yield Case(
            f"{size} us native bodies",
            "us a call",
            {name: measure(way, count, c.slow_increment) for name, way in ways.items()},
            [Target(GRAPH, CPP, at_most=1.25)]
            + [Target((LOOP, SPLIT), ours, at_least=share) for ours in (GRAPH, PIPELINE)],
        )
