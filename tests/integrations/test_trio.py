"""Consumers under trio, and under anyio on either of its backends."""

import contextlib
import functools
import math

import anyio
import pytest
import trio
from support import PATIENCE, Gate, collect, expect

import pytbbobs as tbb
from pytbbobs import flow

RUNNERS = {
    "trio": trio.run,
    "anyio-trio": functools.partial(anyio.run, backend="trio"),
    "anyio-asyncio": functools.partial(anyio.run, backend="asyncio"),
}


@pytest.fixture(params=RUNNERS)
def run(request):
    async def with_timeout(main):
        with anyio.fail_after(PATIENCE):
            return await main()

    return functools.partial(RUNNERS[request.param], with_timeout)


def test_async_sources_and_stages_run_on_the_consumers_loop(run):
    async def main():
        arrived, everyone = [], anyio.Event()

        async def source():
            for number in range(6):
                await anyio.lowlevel.checkpoint()
                yield -number

        async def meet(number):
            arrived.append(number)
            if len(arrived) == 3:
                everyone.set()
            await everyone.wait()
            return number

        async def twice(number):
            yield number
            yield number

        pipeline = tbb.Pipeline(source()).map(abs).map(meet, concurrency=3).flat_map(twice)
        async with pipeline:
            return [number async for number in pipeline]

    assert run(main) == sorted([*range(6)] * 2)


def test_the_loop_runs_while_a_stage_blocks_and_a_failure_reaches_the_consumer(run):
    gate, results = Gate(), []

    async def invert(number):
        return 1 / number

    async def open_gate():
        await anyio.to_thread.run_sync(expect, gate.entered)
        gate.open()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(open_gate)
            with pytest.raises(ZeroDivisionError):
                async for result in tbb.Pipeline(iter([1, 0])).map(gate).map(invert):
                    results.append(result)

    run(main)
    assert results == [1]


@pytest.mark.parametrize("how", ["cancel", "break"])
def test_leaving_early_cancels_stages_and_closes_the_source(run, how):
    async def main():
        started, cancelled, closed = anyio.Event(), anyio.Event(), anyio.Event()

        async def source():
            try:
                yield 0
                yield 1
                await anyio.sleep(math.inf)
            finally:
                closed.set()

        async def stage(number):
            if number == 0:
                return await started.wait()
            try:
                started.set()
                await anyio.sleep(math.inf)
            finally:
                cancelled.set()

        pipeline = tbb.Pipeline(source()).map(stage, concurrency=2)
        with anyio.CancelScope() as scope:
            async with contextlib.aclosing(aiter(pipeline)) as results:
                async for _ in results:
                    if how == "break":
                        break
                    scope.cancel()
        await cancelled.wait()
        await closed.wait()

    run(main)


def test_wait_async_waits_and_cancelling_it_cancels_the_graph(run, g):
    gate = Gate()
    node = flow.FunctionNode(g, 1, gate)
    results = collect(node)

    async def main():
        node.try_put(1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(g.wait_async)
            await anyio.wait_all_tasks_blocked()
            gate.open()
        assert results.drain() == [1]
        g.reserve_wait()
        with anyio.move_on_after(0):
            await g.wait_async()
        assert g.is_cancelled()

    run(main)


def test_a_trio_stage_without_a_trio_consumer_is_told_the_route():
    with pytest.raises(RuntimeError) as raised:
        tbb.Pipeline([1]).map(trio.sleep).run()
    assert "`async for` under trio.run()" in raised.value.__notes__[0]


def test_an_unknown_event_loop_is_told_the_route(g):
    for awaitable in (g.wait_async(), anext(aiter(tbb.Pipeline([1])))):
        with pytest.raises(RuntimeError, match="asyncio, trio or anyio"):
            awaitable.send(None)
