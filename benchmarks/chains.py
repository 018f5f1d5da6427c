"""Chains of bodies, beside the peers."""

import functools
import gzip
import io
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import contenders
from bodies import GIL, increment, python_body, releasing_body
from contenders import THREADS
from harness import Case, Measure, Target

import pytbbobs as tbb
from pytbbobs import demo

GRAPH, PIPELINE = "pytbbobs graph", "pytbbobs Pipeline"
LOOP, SPLIT, POOL = "plain loop", "plain threads", "chunked pool"
SIMPLE, BOUNDED = "threads, SimpleQueue", "threads, bounded Queue"


def chain(way: Callable, items: Sequence, stages: Sequence, *, ordered: bool = False) -> Measure:
    expected = functools.cache(
        lambda: functools.reduce(lambda done, stage: list(map(stage, done)), stages, items)
    )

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
    stages, many, few = [increment] * 4, range(200_000), range(5000)
    ways = {
        GRAPH: contenders.graph,
        PIPELINE: contenders.pipeline,
        LOOP: contenders.loop,
        SIMPLE: contenders.queues,
        **peers,
    }
    yield Case(
        "Chain of trivial bodies",
        "us a call",
        {
            name: chain(way, few if name == "ThreadPoolExecutor" else many, stages)
            for name, way in ways.items()
        },
        [Target("ThreadPoolExecutor", GRAPH, at_least=20 if GIL else 10)],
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
    python, releasing = python_body(15), releasing_body(110)
    ways = {
        GRAPH: contenders.graph,
        PIPELINE: contenders.pipeline,
        LOOP: contenders.loop,
        SPLIT: contenders.split,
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
        targets += [Target(SPLIT, GRAPH, at_least=0.9)]
    yield Case("15 us pure-Python bodies", "us a call", measures, targets)

    yield Case(
        "110 us bodies that release the GIL",
        "us a call",
        {name: chain(way, range(400 * THREADS), [releasing] * 4) for name, way in ways.items()},
        [Target(SPLIT, GRAPH, at_least=0.93)],
    )
    rivals = {LOOP: contenders.loop, SIMPLE: contenders.queues, **peers}
    stages = [increment, releasing, python, releasing]
    yield Case(
        "Both kinds mixed",
        "us a call",
        {n: chain(way, range(300 * THREADS), stages) for n, way in {**ways, **rivals}.items()},
        [Target(tuple(rivals), GRAPH, at_least=1)],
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
        SPLIT: contenders.split,
        **peers,
    }
    yield Case(
        "gzip of Python's sources",
        "us a 256 KiB block",
        {"pytbbobs demo": measure_demo}
        | {name: chain(way, blocks, [demo.compress]) for name, way in ways.items()},
        [Target(SPLIT, "pytbbobs demo", at_least=0.9)],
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
