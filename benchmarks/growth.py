"""Time and memory at ten times the size."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import contenders
from chains import chain, increment, releasing_body, sized
from contenders import THREADS
from harness import Case, Measure, Target

import pytbbobs as tbb
from pytbbobs import demo

LIMITED_GRAPH = """
with flow.Graph() as g:
    source, limiter = flow.InputNode(g, map(str, range(SIZE))), flow.LimiterNode(g, 16)
    source >> limiter >> flow.FunctionNode(g, flow.unlimited, len) >> limiter.decrementer
    source.activate()
assert g.stats()["len"].calls == SIZE
"""
PIPELINE = "assert sum(tbb.Pipeline(map(str, range(SIZE))).map(bool)) == SIZE"
NODES = """
with flow.Graph() as g:
    first = node = flow.FunctionNode(g, 0, abs)
    for _ in range(SIZE): node = node >> flow.FunctionNode(g, 0, abs)
    first.try_put(1)
"""


def peak_memory(source: str, size: object) -> Measure:
    program = (
        f"import pathlib, pytbbobs as tbb\nfrom pytbbobs import demo, flow\nSIZE = {size!r}\n"
        f"{source}\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return lambda: int(subprocess.check_output([sys.executable, "-c", program]).split()[-1]) / 1000


def ten_times(
    name: str, unit: str, measures: dict[str, Measure], at_most: float, **options
) -> Case:
    small, *larger = measures
    return Case(
        name, unit, measures, [Target(n, small, at_most=at_most) for n in larger], **options
    )


def time_cases() -> Iterator[Case]:
    stages = [increment] * 4
    measures = {
        f"{n:,} messages": chain(contenders.graph, range(n), stages) for n in (10**5, 10**6)
    }
    yield ten_times("More messages", "us a call", measures, 1.25)
    measures = {
        f"{n:,} nodes": chain(contenders.graph, range(1000), [increment] * n)
        for n in (10**3, 10**4)
    }
    yield ten_times("More nodes, building included", "us a call", measures, 1.25, most_rounds=5)

    def on_threads(threads: int, items: range, body: object) -> Measure:
        def way(items: range, stages: list) -> list:
            with tbb.GlobalControl(threads):
                return contenders.graph(items, stages, tbb.TaskArena(threads))

        return chain(way, items, [body] * 4)

    releasing = sized(releasing_body, 110, 150_000)
    counts = sorted({THREADS, min(4 * THREADS, 256), min(32 * THREADS, 256)})
    for name, items, body in [
        ("trivial", range(200_000), increment),
        ("110 us", range(800), releasing),
    ]:
        measures = {f"{n} threads": on_threads(n, items, body) for n in counts}
        yield ten_times(f"More threads than CPUs, {name} bodies", "us a call", measures, 1.5)


def memory_cases() -> Iterator[Case]:
    for name, source, size, at_most in [
        ("a limited graph", LIMITED_GRAPH, 10**6, 1.1),
        ("a pipeline", PIPELINE, 10**6, 1.1),
        ("a chain of nodes", NODES, 10**4, 10),
    ]:
        measures = {f"{n:,}": peak_memory(source, n) for n in (size, 10 * size)}
        yield ten_times(f"Peak memory of {name}", "MB", measures, at_most, most_rounds=1)

    text = b"".join(itertools.islice(demo.Source(demo.standard_library()), 40))[: 10**7]
    with tempfile.TemporaryDirectory() as folder:
        measures = {}
        for megabytes in (100, 1000):
            with open(path := f"{folder}/{megabytes}", "wb") as file:
                file.writelines([text] * (megabytes * 10**6 // len(text)))
            measures[f"{megabytes} MB"] = peak_memory("demo.main(pathlib.Path(SIZE), None)", path)
        yield ten_times("Peak memory of the demo", "MB", measures, 1.1, most_rounds=1)
