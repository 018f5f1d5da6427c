"""The parallel algorithms: native bodies beside C++, and NumPy bodies beside plain threads."""

import ctypes
import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from bodies import compiled
from contenders import THREADS
from harness import Case, Measure, Target, timed

import pytbbobs as tbb
from pytbbobs import flow

OURS, CPP, PLAIN = "pytbbobs", "the same call in C++", "plain threads"
INT, POINTER = ctypes.c_int64, ctypes.c_void_p
SIDE = 2048
INSIDE = (range(1, SIDE - 1), range(1, SIDE - 1))
SIGNATURES = {
    "add": [INT] * 3, "add_index": [INT] * 3, "add_part": [INT] * 4, "scan_part": [INT] * 5,
    "smooth_tile": [None, *[INT] * 4], "take_smoothed": [INT],
    "run_reduce": [INT, INT, INT, ctypes.c_bool, POINTER, POINTER],
    "run_reduce_by_index": [INT, INT, POINTER, POINTER], "run_scan": [INT, INT, POINTER, POINTER],
    "run_tiles": [None, INT, INT, ctypes.c_bool, POINTER],
}  # fmt: skip


def repeated(call: Callable[[], object], expected: object, times: int) -> Measure:
    return timed(lambda: {call() for _ in range(times)}, {expected}, times)


def beside_cpp(name: str, ours: Measure, cpp: Measure, has_target: bool = True) -> Case:
    return Case(
        name, "us a loop", {CPP: cpp, OURS: ours}, [Target(OURS, CPP, at_most=1.1)] * has_target
    )


def native_cases() -> Iterator[Case]:
    c = compiled("algorithms.cpp")
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(c, name).restype, getattr(c, name).argtypes = result, arguments
    add, add_index, add_part, scan_part, smooth = map(
        flow.native, (c.add, c.add_index, c.add_part, c.scan_part, c.smooth_tile)
    )

    def summing(name: str, count: int, ours: Callable, cpp: Callable, has_target: bool) -> Case:
        times = min(2000, 1 + 50_000_000 // count)
        total = c.add_part(0, count, 0)
        ways = [functools.partial(ours, range(count)), functools.partial(cpp, count)]
        return beside_cpp(name, *[repeated(way, total, times) for way in ways], has_target)

    for name, count, grain, has_target in [
        ("Native reduce", 10_000_000, None, True),
        ("Native deterministic reduce, in parts of 20,000", 10_000_000, 20_000, True),
        ("Native deterministic reduce, in parts of 1,000", 10_000_000, 1000, False),
        ("Native reduce of 100,000 indexes", 100_000, None, False),
        ("Native reduce of one index", 1, None, False),
    ]:
        yield summing(
            name,
            count,
            lambda indexes, grain=grain: tbb.parallel_reduce(
                indexes, 0, add_part, add, grain or 1, deterministic=bool(grain)
            ),
            lambda count, grain=grain: c.run_reduce(
                count, grain or 1, bool(grain), c.add_part, c.add
            ),
            has_target,
        )
    yield summing(
        "Native reduce, with a call for each index",
        10_000_000,
        lambda indexes: tbb.parallel_reduce(indexes, 0, add_index, add),
        lambda count: c.run_reduce_by_index(count, c.add_index, c.add),
        False,
    )
    yield summing(
        "Native scan",
        SIDE * SIDE,
        lambda indexes: tbb.parallel_scan(indexes, 0, scan_part, add),
        lambda count: c.run_scan(count, c.scan_part, c.add),
        False,
    )

    def smoothing(call: Callable, *arguments: object, **options: object) -> Measure:
        measure = repeated(functools.partial(call, *arguments, **options), None, 30)

        def checked() -> float:
            figure = measure()
            assert c.take_smoothed() == 4 * (SIDE - 2) ** 2
            return figure

        return checked

    for name, partitioner in [("", "auto"), (", with affinity", tbb.AffinityPartitioner())]:
        yield beside_cpp(
            f"Native tiled parallel_for{name}",
            smoothing(tbb.parallel_for, INSIDE, smooth, (16, 512), partitioner=partitioner),
            smoothing(c.run_tiles, 16, 512, bool(name), c.smooth_tile),
        )


def beside_threads(
    name: str, ours: Callable, body: Callable, parts: list, expected: object
) -> Case:
    """The plain threads are kept between loops, and split the same calls evenly."""
    pool, size = ThreadPoolExecutor(THREADS), -(-len(parts) // THREADS)
    shares = [parts[start : start + size] for start in range(0, len(parts), size)]

    def plain() -> object:
        return sum(pool.map(lambda share: sum(map(body, share)), shares))

    ways = {PLAIN: repeated(plain, expected, 5), OURS: repeated(ours, expected, 5)}
    return Case(name, "us a loop", ways, [Target(PLAIN, OURS, at_least=0.9)])


def parts_of(indexes: object, grainsize: object = 1) -> list:
    return tbb.parallel_reduce(
        indexes, [], lambda part, seen: [*seen, part], operator.add, grainsize
    )


def numpy_cases() -> Iterator[Case]:
    plate = np.random.default_rng(0).random((SIDE, SIDE))
    numbers, result = plate.ravel(), np.zeros_like(plate)

    def count(part: range, total: int = 0) -> int:
        return total + np.count_nonzero(np.sin(numbers[part.start : part.stop]) > 0.5)

    def smooth(tile: tuple[range, range]) -> int:
        (top, bottom), (left, right) = [(side.start, side.stop) for side in tile]
        out = result[top:bottom, left:right]
        np.add(
            plate[top - 1 : bottom - 1, left:right], plate[top + 1 : bottom + 1, left:right], out
        )
        out += plate[top:bottom, left - 1 : right - 1]
        out += plate[top:bottom, left + 1 : right + 1]
        return 0

    def tiles() -> int:
        result[SIDE // 2, SIDE // 2] = 0
        tbb.parallel_for(INSIDE, smooth)
        return int(result[SIDE // 2, SIDE // 2] == 0)

    everything = range(numbers.size)
    yield beside_threads(
        "NumPy reduce",
        lambda: tbb.parallel_reduce(everything, 0, count, operator.add),
        count,
        parts_of(everything),
        count(everything),
    )
    yield beside_threads("NumPy tiled parallel_for", tiles, smooth, parts_of(INSIDE), 0)


def task_cases() -> Iterator[Case]:
    def each() -> int:
        seen: list[int] = []
        tbb.parallel_for_each(iter(range(count)), seen.append)
        return len(seen)

    def chain() -> int:
        seen: list[int] = []
        with tbb.TaskGroup() as group:
            handles = [group.defer(seen.append, number) for number in range(count)]
            for number in range(1, count):
                group.set_task_order(handles[number - 1], handles[number])
            for handle in reversed(handles):
                group.run(handle)
        return len(seen)

    count = 10_000
    ways = {"parallel_for_each": each, "a chain of handles": chain}
    yield Case(
        "Trivial calls", "us a call", {name: timed(way, count, count) for name, way in ways.items()}
    )


def cases() -> Iterator[Case]:
    yield from native_cases()
    yield from numpy_cases()
    yield from task_cases()
