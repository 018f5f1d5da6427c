"""Chains of bodies, beside the peers."""

import ctypes
import functools
import gzip
import hashlib
import io
import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import contenders
from contenders import THREADS
from harness import Case, Measure, Target, timed

import pytbbobs as tbb
from pytbbobs import demo, flow

GIL = tbb.diagnostics()["gil_enabled"]
GRAPH, PIPELINE, LOOP, CEILING = "pytbbobs graph", "pytbbobs Pipeline", "plain loop", "ceiling"
SIMPLE, BOUNDED = "threads, SimpleQueue", "threads, bounded Queue"


def chain(way: Callable, items: Sequence, stages: Sequence, *, ordered: bool = False) -> Measure:
    expected = functools.cache(lambda: contenders.loop(items, stages))

    def measure() -> float:
        with contenders.untimed_cleanup:
            start = time.perf_counter()
            results = way(items, stages)
            seconds = time.perf_counter() - start
        if (results if ordered else sorted(results)) != (
            expected() if ordered else sorted(expected())
        ):
            raise AssertionError(f"{way} gave a wrong result")
        return seconds / (len(items) * len(stages)) * 1e6

    return measure


def increment(number: int) -> int:
    return number + 1


def sized(make: Callable[[int], Callable], microseconds: float, guess: int) -> Callable:
    """A body that takes about this long on this machine."""
    body = make(guess)
    seconds = min(timeit.repeat(lambda: body(0), number=50, repeat=7)) / 50
    return make(round(guess * microseconds / 1e6 / seconds))


def python_body(turns: int) -> Callable:
    def body(number: int) -> int:
        total = 0
        for turn in range(turns):
            total += turn
        return number + 1

    return body


def releasing_body(size: int) -> Callable:
    data = bytes(size)

    def body(number: int) -> int:
        hashlib.sha256(data).digest()
        return number + 1

    return body


def beside_busy_thread(measure: Measure) -> Measure:
    def measure_busy() -> float:
        stop: list = []

        def spin() -> None:
            while not stop:
                pass

        thread = threading.Thread(target=spin)
        thread.start()
        try:
            return measure()
        finally:
            stop.append(True)
            thread.join()

    return measure_busy


def traced(items: Sequence, stages: Sequence) -> Measure:
    """Writing the file afterwards is not counted."""
    measure = chain(contenders.graph, items, stages)

    def measure_traced() -> float:
        with tbb.trace():
            return measure()

    return measure_traced


def trivial_cases(peers: dict[str, Callable]) -> Iterator[Case]:
    stages, many, few = [increment] * 4, range(200_000), range(1000)
    ways = {GRAPH: contenders.graph, LOOP: contenders.loop, SIMPLE: contenders.queues}
    yield Case(
        "Chain of trivial bodies",
        "us a call",
        {name: chain(way, many, stages) for name, way in ways.items()}
        | {name: chain(way, few, stages) for name, way in peers.items()},
        [Target("ThreadPoolExecutor", GRAPH, at_least=80 if GIL else 40)]
        + [Target(peer, GRAPH, at_least=1) for peer in ("tbb4py", "Dask", "SPDL")],
    )
    wide = functools.partial(contenders.pipeline, max_in_flight=1024)
    yield Case(
        "Ordered pipeline, max_in_flight=1024",
        "us a call",
        {
            PIPELINE: chain(wide, many, stages, ordered=True),
            SIMPLE: chain(contenders.queues, many, stages),
        },
        [Target(SIMPLE, PIPELINE, at_least=1)],
    )
    bounded = functools.partial(contenders.queues, bound=16 * THREADS)
    yield Case(
        "Ordered pipeline, default settings",
        "us a call",
        {
            PIPELINE: chain(contenders.pipeline, range(50_000), stages, ordered=True),
            BOUNDED: chain(bounded, range(5000), stages),
        },
        [Target(BOUNDED, PIPELINE, at_least=5)],
    )


def weighty_cases(peers: dict[str, Callable]) -> Iterator[Case]:
    python, releasing = sized(python_body, 15, 500), sized(releasing_body, 110, 150_000)
    ways = {
        GRAPH: contenders.graph,
        PIPELINE: contenders.pipeline,
        LOOP: contenders.loop,
        CEILING: contenders.ceiling,
    }
    items, stages = range(2000 * THREADS), [python] * 4
    measures = {name: chain(way, items, stages) for name, way in ways.items()}
    measures["pytbbobs graph, traced"] = traced(items, stages)
    targets = [Target("pytbbobs graph, traced", GRAPH, at_most=1.05)]
    if GIL:
        measures["pytbbobs graph, busy thread"] = beside_busy_thread(measures[GRAPH])
        targets += [Target(GRAPH, LOOP, at_most=1.15)]
        targets += [Target("pytbbobs graph, busy thread", LOOP, at_most=3)]
    else:
        targets += [Target(CEILING, GRAPH, at_least=0.9)]
    yield Case("15 us pure-Python bodies", "us a call", measures, targets)

    yield Case(
        "110 us bodies that release the GIL",
        "us a call",
        {name: chain(way, range(400 * THREADS), [releasing] * 4) for name, way in ways.items()},
        [Target(CEILING, GRAPH, at_least=0.93)],
    )
    rivals = {LOOP: contenders.loop, SIMPLE: contenders.queues, **peers}
    stages = [increment, releasing, python, releasing]
    yield Case(
        "Both kinds mixed",
        "us a call",
        {n: chain(way, range(300 * THREADS), stages) for n, way in {**ways, **rivals}.items()},
        [Target(rival, GRAPH, at_least=1) for rival in rivals],
    )


def real_cases(peers: dict[str, Callable]) -> Iterator[Case]:
    from PIL import Image

    blocks = list(itertools.islice(demo.Source(demo.standard_library()), 24 * THREADS))

    def measure_demo() -> float:
        start = time.perf_counter()
        output, arena = io.BytesIO(), tbb.TaskArena(tbb.Constraints(numa_id=0))
        with demo.Pin(arena):
            demo.gzip_in_parallel(blocks, output, arena)
        seconds = time.perf_counter() - start
        if gzip.decompress(output.getvalue()) != b"".join(blocks):
            raise AssertionError("the demo gave a wrong result")
        return seconds / len(blocks) * 1e6

    ways = {
        PIPELINE: contenders.pipeline,
        LOOP: contenders.loop,
        CEILING: contenders.ceiling,
        **peers,
    }
    yield Case(
        "gzip of Python's sources",
        "us a 256 KiB block",
        {"pytbbobs demo": measure_demo}
        | {name: chain(way, blocks, [demo.compress]) for name, way in ways.items()},
        [Target(CEILING, "pytbbobs demo", at_least=0.9)],
    )

    def photograph(seed: int) -> bytes:
        noise = Image.frombytes("RGB", (80, 60), random.Random(seed).randbytes(80 * 60 * 3))
        noise.resize((640, 480)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    def decode(data: bytes) -> Image.Image:
        return Image.open(io.BytesIO(data)).convert("RGB")

    def shrink(image: Image.Image) -> bytes:
        return image.resize((64, 48)).tobytes()

    files = [photograph(seed) for seed in range(40 * THREADS)]
    yield Case(
        "Decoding and shrinking JPEGs",
        "us a call",
        {name: chain(way, files, [decode, shrink]) for name, way in ways.items()},
    )


def native_cases() -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("native.cpp"), Path(folder, "native.so")
        flags = ["-std=c++20", "-O3", "-shared", "-fPIC", f"-I{sys.prefix}/include"]
        subprocess.run(
            ["c++", *flags, source, tbb.diagnostics()["libtbb"], "-o", built], check=True
        )
        c = ctypes.CDLL(str(built))
    for function in (c.increment, c.slow_increment, c.add_to_total):
        function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_int64
    c.add_to_total.restype, c.take_total.restype = None, ctypes.c_int64

    def ours(count: int, body: Callable) -> None:
        with flow.Graph() as g:
            source = node = flow.InputNode(g, range(count))
            for function in [body] * 4 + [c.add_to_total]:
                node = node >> flow.FunctionNode(g, flow.unlimited, flow.native(function))
            source.activate()

    def in_cpp(count: int, body: Callable) -> None:
        c.run_chain(ctypes.c_int64(count), body)

    def on_threads(count: int, body: Callable) -> None:
        c.add_to_total(sum(contenders.ceiling(range(count), [body] * 4)))

    def measure(way: Callable, count: int, body: Callable) -> Measure:
        expected = sum(range(4, count + 4))
        return timed(lambda: way(count, body) or c.take_total(), expected, 4 * count)

    cpp = "the same graph in C++"
    ways = {GRAPH: ours, cpp: in_cpp}
    yield Case(
        "Trivial native bodies",
        "us a call",
        {name: measure(way, 500_000, c.increment) for name, way in ways.items()},
        [Target(GRAPH, cpp, at_most=1.25)],
    )
    ways[CEILING] = on_threads
    yield Case(
        "Slow native bodies",
        "us a call",
        {name: measure(way, 300 * THREADS, c.slow_increment) for name, way in ways.items()},
        [Target(GRAPH, cpp, at_most=1.25), Target(CEILING, GRAPH, at_least=0.9)],
    )
