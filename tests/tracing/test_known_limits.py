"""Real runs that are built to have one limit. Its finding names it, and the remedy removes it.

The limit is a sleep, and all else is far briefer, so that a slow machine changes no verdict.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CPUS, own_process

import pytbbobs as tbb

LIMITS = {"bottleneck", "source", "consumer", "max_in_flight", "thread limit", "stuck"}
ITEMS = range(12)


def slow(item=None):
    time.sleep(0.05)
    return item


async def fetch(item):
    await asyncio.sleep(0.05)


async def slow_async_source():
    for item in ITEMS:
        yield await fetch(item)


def parts(_):
    return map(slow, range(4))


def consume_slowly():
    for item in tbb.Pipeline(ITEMS).map(abs):
        slow(item)


def in_executor(workers):
    with ThreadPoolExecutor(workers) as pool:
        tbb.Pipeline(ITEMS).map(slow, executor=pool).run()


def in_pool(workers):
    with tbb.ArenaExecutor(workers, "io") as pool:
        list(pool.map(slow, ITEMS))


def in_two_phases(workers):
    with tbb.ArenaExecutor(workers, "io") as pool:
        list(pool.map(slow, range(6))), time.sleep(0.2), list(pool.map(slow, range(6)))


def waiting_for_a_pool(workers):
    with tbb.ArenaExecutor(workers, "io") as pool:
        tbb.Pipeline(ITEMS).map(
            lambda item: pool.submit(slow, item).result(), 16 if workers > 1 else 2
        ).run()


def limited_to(threads):
    with tbb.GlobalControl(threads):
        tbb.Pipeline(ITEMS, tbb.TaskArena(16, name="wide")).map(slow).run()


def wide():
    return tbb.Pipeline(ITEMS).map(slow, 16).run()


# The finding's kind, its subject, words of its remedy, the run, and the run with that remedy.
CASES = {
    "stage": ("bottleneck", "slow", "Raise its concurrency",
              lambda: tbb.Pipeline(ITEMS).map(abs).map(slow, 1).run(), wide),
    "default concurrency": ("bottleneck", "slow", "concurrency above",
                            lambda: tbb.Pipeline([*ITEMS] * len(CPUS)).map(slow).run(), wide),
    "in order": ("bottleneck", "slow", "stage before it",
                 lambda: tbb.Pipeline(ITEMS).map(slow, in_order=True).run(),
                 lambda: tbb.Pipeline(ITEMS).map(slow, 16).map(abs, in_order=True).run()),
    "async": ("bottleneck", "fetch", "Raise its concurrency",
              lambda: tbb.Pipeline(ITEMS).map(fetch, 1).map(str, 1).run(),
              lambda: tbb.Pipeline(ITEMS).map(fetch, 50).map(str, 1).run()),
    "executor": ("bottleneck", "slow", "more workers",
                 lambda: in_executor(1), lambda: in_executor(16)),
    "flat_map": ("bottleneck", "parts (reading)", "return a list",
                 lambda: tbb.Pipeline(range(5)).flat_map(parts, 8).run(),
                 lambda: tbb.Pipeline(range(5)).flat_map(lambda n: list(parts(n)), 8).run()),
    "apply": ("bottleneck", "all", "map stage",
              lambda: tbb.Pipeline(ITEMS).apply(iter).apply(lambda i: map(slow, i), "all").run(),
              wide),
    "source": ("source", "source", "map stage",
               lambda: tbb.Pipeline(map(slow, ITEMS)).apply(iter).batch(2, timeout=9).run(), wide),
    "async source": ("source", "source", "map stage",
                     lambda: tbb.Pipeline(slow_async_source()).map(str).run(),
                     lambda: tbb.Pipeline(ITEMS).map(fetch, 50).run()),
    "consumer": ("consumer", "results", "last stage", consume_slowly, wide),
    "window": ("max_in_flight", "pipeline", "Raise max_in_flight",
               lambda: tbb.Pipeline(ITEMS, max_in_flight=1).map(slow, 16).run(), wide),
    "pool": ("bottleneck", "io: slow", "max_workers", lambda: in_pool(1), lambda: in_pool(16)),
    "phases": ("bottleneck", "io: slow", "max_workers",
               lambda: in_two_phases(1), lambda: in_two_phases(16)),
    "inner work": ("bottleneck", "io: slow", "max_workers",
                   lambda: waiting_for_a_pool(1), lambda: waiting_for_a_pool(16)),
    "control": ("thread limit", "wide", "GlobalControl",
                lambda: limited_to(1), lambda: limited_to(16)),
}  # fmt: skip


def limits_of(run, times=1):
    with tbb.trace() as trace:
        for _ in range(times):
            run()
    return [finding for finding in trace.findings() if finding.kind in LIMITS], trace.summary()


@pytest.mark.filterwarnings("ignore::pytbbobs.ConcurrencyWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_finding_names_the_limit_and_its_remedy_removes_it(case):
    kind, subject, words, limited, remedied = CASES[case]
    limited()  # so that the trace has no imports in it
    found, summary = limits_of(limited, 2)
    assert [(finding.kind, finding.subject) for finding in found] == [(kind, subject)], summary
    assert words in found[0].remedy and found[0].gain > 1
    found, summary = limits_of(remedied)
    assert (kind, subject) not in [(finding.kind, finding.subject) for finding in found], summary


@own_process
def test_no_node_loses_its_name_however_many_graphs_came_first():
    def run():
        for _ in range(5100):  # each has a graph and an arena
            tbb.Pipeline(range(1)).run()
        tbb.Pipeline(ITEMS).map(slow, 1).run()

    found, summary = limits_of(run)
    assert (
        "slow" in [finding.subject for finding in found]
        and "node " not in summary.split("running\n")[-1]
    )
