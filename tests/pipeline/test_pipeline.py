import asyncio
import contextvars
import gc
import itertools
import sqlite3
import sys
import threading

import pytest
from support import Gate, Peak, barrier, expect, own_process

import pytbbobs as tbb

variable = contextvars.ContextVar("variable", default="unset")


def invert(number):
    return 1 / number


def until_failure(pipeline, kind):
    results = []
    with pytest.raises(kind) as caught:
        for item in pipeline:
            results.append(item)
    return results, caught.value


def test_batches_none_and_length():
    pipeline = tbb.Pipeline([None] * 5).map(lambda item: item).batch(2)
    assert len(pipeline) == 3
    assert list(pipeline) == [[None, None], [None, None], [None]]
    with pytest.raises(TypeError, match="unknown"):
        len(tbb.Pipeline([1]).filter(bool))


def test_unordered_results_overtake():
    gate = Gate()
    results = iter(tbb.Pipeline([gate, int], ordered=False).map(lambda f: f(), concurrency=2))
    assert next(results) == 0
    gate.open()
    assert list(results) == [None]


def test_each_stage_gets_its_concurrency_on_any_number_of_cpus():
    peaks, meetings = [Peak(), Peak()], [barrier(6), barrier(3)]

    def stage(index):
        def body(item):
            with peaks[index]:
                return meetings[index].wait()

        return body

    tbb.Pipeline(range(36)).map(stage(0), concurrency=6).map(stage(1), concurrency=3).run()
    assert [peak.most for peak in peaks] == [6, 3]


def test_later_stages_go_first():
    order = []
    pipeline = tbb.Pipeline(iter(range(50)), tbb.TaskArena(1), max_in_flight=50)
    pipeline.map(lambda _: order.append("first")).map(lambda _: order.append("second")).run()
    assert order == ["first", "second"] * 50


@pytest.mark.parametrize(("shape", "extra"), [("map", 1), ("flat_map", 2)])
def test_an_endless_source_is_held_back(shape, extra):
    made, full = [], threading.Event()

    def endless(_=None):
        for number in itertools.count():
            made.append(number)
            if len(made) >= (8 if shape == "map" else 2):
                full.set()
            yield number

    if shape == "map":
        pipeline = tbb.Pipeline(endless(), max_in_flight=8).map(abs)
    else:
        pipeline = tbb.Pipeline([0], max_in_flight=8).flat_map(endless).map(abs)
    with pipeline:
        for taken, _ in zip(range(300), pipeline, strict=False):
            expect(full)
            assert len(made) - taken <= 8 + extra


def test_leaving_early_stops_the_work_and_closes_generators():
    closed = [threading.Event(), threading.Event()]

    def endless(index):
        try:
            yield from itertools.repeat(1)
        finally:
            closed[index].set()

    pipeline = tbb.Pipeline(endless(0)).flat_map(endless)
    for _ in pipeline:
        break
    for event in closed:
        expect(event)
    assert pipeline.graph.is_cancelled()


def test_a_with_block_ends_with_every_generator_closed():
    def endless(number):
        opened.append(number)
        try:
            yield from itertools.count()
        finally:
            closed.append(number)

    for _ in range(50):
        opened, closed = [], []
        with tbb.Pipeline(range(100)).flat_map(endless) as pipeline:
            assert next(iter(pipeline)) == 0
        assert sorted(opened) == sorted(closed)


def test_one_thread_that_is_not_the_consumers_reads_the_source():
    def rows():
        connection = sqlite3.connect(":memory:")
        try:
            for _ in range(100):
                yield connection.execute("select 1").fetchone(), threading.get_ident()
        finally:
            connection.close()

    [(row, reader)] = set(tbb.Pipeline(rows()).map(tuple))
    assert row == (1,) and reader != threading.get_ident()


@pytest.mark.parametrize("ordered", [True, False])
def test_a_failure_arrives_while_the_source_is_blocked(ordered):
    gate = Gate()

    def source():
        yield 0
        yield gate()

    _, error = until_failure(tbb.Pipeline(source(), ordered=ordered).map(invert), ZeroDivisionError)
    gate.open()
    assert error.__notes__ == ["in stage 'invert'"]


def test_items_before_a_failure_come_first_even_through_a_batch():
    failed = threading.Event()

    def stage(number):
        if number == 5:
            failed.set()
            raise KeyError(number)
        expect(failed)
        return number

    pipeline = tbb.Pipeline(range(100)).map(stage, concurrency=6).batch(2).map(tuple)
    results, error = until_failure(pipeline, KeyError)
    assert (results, error.__notes__) == ([(0, 1), (2, 3), (4,)], ["in stage 'stage'"])


def test_failures_of_sources_and_expansions():
    class Unopenable:
        def __iter__(self):
            raise OSError("no such table")

    def two_and_fail(_=None):
        yield from (1, 2)
        raise KeyError

    assert until_failure(tbb.Pipeline(two_and_fail()).map(abs), KeyError)[0] == [1, 2]
    assert until_failure(tbb.Pipeline([0, 0]).flat_map(two_and_fail), KeyError)[0] == [1, 2]
    assert until_failure(tbb.Pipeline(Unopenable()).batch(2), OSError)[0] == []
    assert until_failure(tbb.Pipeline([1]).flat_map(abs), TypeError)[0] == []
    _, error = until_failure(tbb.Pipeline([iter([])]).map(next), RuntimeError)
    assert isinstance(error.__cause__, StopIteration)
    until_failure(tbb.Pipeline([1]).map(sys.exit), SystemExit)


def test_on_error_gets_the_item_and_returns_the_slot():
    failures = []
    pipeline = tbb.Pipeline([0, 1] * 20, max_in_flight=1).map(invert, on_error=failures.append)
    assert list(pipeline) == [1.0] * 20
    assert [(f.message, f.node.name) for f in failures] == [(0, "invert")] * 20
    assert (pipeline.stats()["invert"].calls, pipeline.stats()["invert"].failures) == (40, 20)
    _, error = until_failure(tbb.Pipeline([0]).map(invert, on_error=lambda _: {}[1]), KeyError)
    assert isinstance(error.__context__, ZeroDivisionError)


async def numbers(count):
    for number in range(count):
        await asyncio.sleep(0)
        yield number


async def is_odd(number):
    return number % 2


async def collected(pipeline):
    return [item async for item in pipeline]


@pytest.mark.parametrize("consume", [list, lambda pipeline: asyncio.run(collected(pipeline))])
def test_async_sources_and_stages(consume):
    meeting = asyncio.Barrier(20)

    async def meet(number):
        await meeting.wait()
        return number

    pipeline = tbb.Pipeline(numbers(40)).map(meet, 20).filter(is_odd).flat_map(numbers).map(str)
    assert consume(pipeline) == [str(i) for n in range(1, 40, 2) for i in range(n)]

    async def fail(number):
        return 1 / (number - 3)

    with pytest.raises(ZeroDivisionError, match="stage 'fail'"):
        consume(tbb.Pipeline(range(9)).map(fail))


def test_async_for_leaves_the_loop_responsive_and_cancelling_stops_the_work():
    async def main():
        gate, started, cancelled = Gate(), asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().call_soon(gate.open)
        assert await collected(tbb.Pipeline([1]).map(gate)) == [1]

        async def forever(_):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        pipeline = tbb.Pipeline(itertools.count()).map(forever)
        task = asyncio.create_task(collected(pipeline))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await cancelled.wait()
        assert pipeline.graph.is_cancelled()

    asyncio.run(main())


def test_stages_see_the_context_of_the_code_that_added_them():
    async def read_async(seen):
        return [*seen, variable.get()]

    def build():
        variable.set("source")
        pipeline = tbb.Pipeline([variable.get()] for _ in range(1))
        variable.set("sync")
        pipeline.map(lambda seen: [*seen, variable.get()])
        variable.set("async")
        return pipeline.map(read_async)

    assert list(contextvars.Context().run(build)) == [["source", "sync", "async"]]


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda p: tbb.Pipeline([], max_in_flight=0), ValueError, "max_in_flight"),
        (lambda p: tbb.Pipeline(numbers), TypeError, "source must be iterable"),
        (lambda p: p.map(abs, concurrency=-1), ValueError, "concurrency"),
        (lambda p: p.map(abs, concurrency=100_000), ValueError, "concurrency"),
        (lambda p: p.filter(None), TypeError, "filter stage must be callable"),
        (lambda p: p.map(abs, on_error="skip"), TypeError, "on_error"),
        (lambda p: p.map(is_odd, arena=tbb.TaskArena()), ValueError, "event loop"),
        (lambda p: p.map(numbers), TypeError, "use flat_map"),
        (lambda p: p.batch(0), ValueError, "batch size"),
        (lambda p: (p.run(), iter(p)), RuntimeError, "already been run"),
        (lambda p: (p.run(), p.map(abs)), RuntimeError, "has been started"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, kind, message):
    with pytest.raises(kind, match=message):
        make(tbb.Pipeline(iter([1])))


def test_a_consumer_that_holds_the_only_slot_is_told():
    arena = tbb.TaskArena(1, 0)
    with pytest.raises(RuntimeError, match="only slot"):
        arena.execute(list, tbb.Pipeline([1], arena).map(abs))


def test_tqdm_knows_the_length():
    import io

    from tqdm import tqdm

    output = io.StringIO()
    assert list(tqdm(tbb.Pipeline(range(7)).map(abs), file=output)) == list(range(7))
    assert "7/7" in output.getvalue()


@own_process
def test_an_async_source_may_outlive_its_pipeline():
    async def main():
        closing, may_end, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def source():
            try:
                yield 1
                await asyncio.Event().wait()
            finally:
                closing.set()
                await may_end.wait()
                ended.set()

        async for _ in tbb.Pipeline(source()).map(abs):
            break
        await closing.wait()
        await asyncio.wait(
            asyncio.all_tasks() - {asyncio.current_task()}, return_when="FIRST_COMPLETED"
        )
        gc.collect()
        may_end.set()
        await ended.wait()

    asyncio.run(main())


def test_pipelines_nest_and_say_when_they_would_fill_their_arena(threads):
    arena, meeting = tbb.TaskArena(2), barrier(2)
    nested = tbb.Pipeline(range(6), arena).map(lambda n: sum(tbb.Pipeline(range(n)).map(abs)))
    assert list(nested) == [0, 0, 1, 3, 6, 10]

    def in_the_same_arena(_):
        meeting.wait()
        return list(tbb.Pipeline([1], arena).map(abs))

    failures = []
    results = list(tbb.Pipeline("ab", arena).map(in_the_same_arena, on_error=failures.append))
    assert results == [[1]] * (2 - len(failures))
    assert failures and all("another slot" in str(failure.exception) for failure in failures)


def test_a_coroutine_that_nothing_would_await_is_refused():
    with pytest.raises(TypeError, match="returned a coroutine"):
        tbb.Pipeline([1]).filter(lambda n: is_odd(n)).run()
    with pytest.raises(TypeError, match="on_error cannot be an `async def`"):
        tbb.Pipeline([1]).map(abs, on_error=is_odd)
    with pytest.raises(TypeError, match="async def"):
        tbb.TaskGroup().run(is_odd, 1)


def test_expansions_start_in_parallel_and_keep_one_context():
    meeting, async_meeting = barrier(3), asyncio.Barrier(3)

    def expand(number):
        token = variable.set(number)
        meeting.wait()
        yield from (variable.get() for _ in range(2))
        variable.reset(token)

    async def expand_async(number):
        await async_meeting.wait()
        yield number

    pipeline = tbb.Pipeline(range(3)).flat_map(expand, 3).flat_map(expand_async, 3)
    assert list(pipeline) == [0, 0, 1, 1, 2, 2]


def test_a_falsy_exception_and_a_used_generator_do_not_pass_for_the_end():
    class Empty(Exception):
        def __len__(self):
            return 0

    def fail(_):
        raise Empty

    until_failure(tbb.Pipeline([1]).map(fail).batch(2), Empty)
    source = (n for n in range(2))
    assert list(tbb.Pipeline(source)) == [0, 1]
    with pytest.raises(RuntimeError, match="used up"):
        tbb.Pipeline(source)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="its subject came with Python 3.12")
def test_eager_tasks_that_never_suspend_do_not_nest():
    last_waits = threading.Event()

    async def stage(number):
        if number == 0:
            await asyncio.to_thread(expect, last_waits)
        return number

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        pipeline = tbb.Pipeline(range(2000), max_in_flight=2000)
        pipeline.map(lambda n: (n == 1999 and last_waits.set()) or n).map(stage, concurrency=1)
        return [number async for number in pipeline]

    assert asyncio.run(main()) == list(range(2000))
