"""Random pipelines give what a plain sequential program does."""

import asyncio
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pytbbobs as tbb


class Planned(Exception):
    pass


def jitter(number):
    time.sleep(random.Random(number).choice([0, 0, 0, 0.0005]))
    return number


FUNCTIONS = {
    "map": lambda n: jitter(n) + 1,
    "filter": lambda n: jitter(n) % 3,
    "flat_map": lambda n: [n + i for i in range(jitter(n) % 3)],
    "map_batches": lambda batch: [jitter(n) + 2 for n in batch],
}


def expansion(kind, function, item):
    result = function([item] if kind == "map_batches" else item)
    return [result] if kind == "map" else [item] * bool(result) if kind == "filter" else result


def dressed(rng, kind, function, executor):
    """The function and options for one of the ways of calling it."""

    async def awaited(item):
        return function(item)

    arenas = [tbb.TaskArena(2, 0, dedicated=True), tbb.Constraints(max_concurrency=1)]
    ways = [(function, {}), (awaited, {}), (function, {"executor": executor})]
    ways += [(function, {"arena": arenas})]
    if kind != "flat_map":
        ways += [(lambda _, item: function(item), {"setup": list})]
    return rng.choice(ways)


class Pair:
    """A pipeline and its model, a chain of generators."""

    def __init__(self, rng, executor, pipeline, model, ordered, may_end_in_failure):
        self.rng, self.executor, self.pipeline, self.model = rng, executor, pipeline, model
        self.ordered, self.may_end_in_failure = ordered, may_end_in_failure
        self.logs = []  # what each in-order stage saw, and what it should have

    def add_call(self, kind):
        rng, seen, expected = self.rng, [], []
        handled = rng.random() < 0.3
        fails = kind != "map_batches" and (handled or self.may_end_in_failure)
        bad, in_order = rng.randrange(5, 80) if fails else None, rng.random() < 0.3

        def call(item, log=seen):
            log += item if kind == "map_batches" else [item]
            if item == bad:
                raise Planned
            return FUNCTIONS[kind](item)

        def model(items):
            for item in items:
                try:
                    yield from expansion(kind, lambda each: call(each, expected), item)
                except Planned:
                    if not handled:
                        raise

        function, options = dressed(rng, kind, call, self.executor)
        options |= {"in_order": True} if in_order else {"concurrency": rng.choice([None, 1, 3])}
        if kind == "map_batches":
            options |= {"size": rng.randint(1, 9), "timeout": rng.choice([None, 0, 0.001])}
        getattr(self.pipeline, kind)(function, on_error=id if handled else None, **options)
        self.model = model(self.model)
        self.logs += [(seen, expected)] * in_order

    def add_any(self):
        rng = self.rng
        match rng.choice([*FUNCTIONS, "batch", "apply", "nest"]):
            case "batch":
                self.pipeline.batch(rng.randint(1, 70), timeout=rng.choice([None, 0.001]))
                self.pipeline.flat_map(iter)
            case "apply":
                function = itertools.accumulate if self.ordered else iter
                self.pipeline.apply(function)
                self.model = function(self.model)
            case "nest" if self.ordered:
                self.pipeline = tbb.Pipeline(self.pipeline)
            case kind if kind in FUNCTIONS:
                self.add_call(kind)


def outcome(items):
    results = []
    try:
        results.extend(items)
    except Planned:
        results.append("failed")
    return results


async def outcome_async(pipeline):
    results = []
    try:
        async for item in pipeline:
            results.append(item)
    except Planned:
        results.append("failed")
    return results


@pytest.fixture(scope="module")
def executor():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def options_for(rng):
    arenas = [tbb.Constraints(), tbb.Constraints()]
    return {
        "max_in_flight": rng.choice([None, 1, 2, 50]),
        "arena": rng.choice([None, None, arenas]),
    }


@pytest.mark.parametrize("seed", range(80))
def test_pipelines(seed, executor):
    rng = random.Random(seed)
    numbers, ordered = range(rng.choice([0, 1, 60, 60])), rng.random() < 0.7
    make = rng.choice([tbb.Pipeline, tbb.Pipeline, tbb.Pipeline.merge])
    pipeline = make(rng.choice([list, iter])(numbers), ordered=ordered, **options_for(rng))
    pair = Pair(rng, executor, pipeline, iter(numbers), ordered, ordered and rng.random() < 0.3)
    for _ in range(rng.randint(0, 5)):
        pair.add_any()
    expected = outcome(pair.model)
    with tbb.trace() as trace, pair.pipeline as pipeline:
        if ordered and rng.random() < 0.15:
            assert outcome(itertools.islice(pipeline, 3))[:3] == expected[:3]
            return
        results = asyncio.run(outcome_async(pipeline)) if rng.random() < 0.3 else outcome(pipeline)
    assert results == expected if ordered else sorted(results) == sorted(expected)
    for seen, should_see in pair.logs:  # it may be ahead of a later stage that failed
        assert seen[: len(should_see) if "failed" in expected else None] == should_see
    assert trace.summary() and all(row.queued == 0 for row in pipeline.stats().values())


@pytest.mark.parametrize("seed", range(20))
def test_services(seed, executor):
    rng, numbers = random.Random(seed), range(60)
    pair = Pair(rng, executor, tbb.Pipeline(**options_for(rng)), iter(numbers), False, False)
    for _ in range(rng.randint(0, 4)):
        pair.add_call(rng.choice(["map", "map_batches"]))
    with pair.pipeline.serve() as service:
        futures = [service.submit(number) for number in numbers]
    assert [each.result(0) for each in futures if not each.exception(0)] == list(pair.model)
    assert all(seen == should_see for seen, should_see in pair.logs)
