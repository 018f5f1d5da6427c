"""Under gevent's monkey-patching every call works, or is refused by name."""

import importlib.util

import pytest
from support import python

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("gevent"), reason="gevent is installed only before Python 3.14"
)

IMPORT = """
import asyncio, concurrent.futures, faulthandler, time
import pytbbobs as tbb
from pytbbobs import flow
faulthandler.dump_traceback_later(30, exit=True)
"""
OBJECTS = """
arena, group, executor, g = tbb.TaskArena(2), tbb.TaskGroup(), tbb.ArenaExecutor(2), flow.Graph()
node, pipeline = flow.FunctionNode(g, 0, abs), tbb.Pipeline(iter([1])).map(abs)
arena.initialize(); pipeline.graph
"""
CALLS = """
async def coroutine(item):
    await asyncio.sleep(0)

async def consume():
    async with tbb.Pipeline(iter(range(9))).map(coroutine) as pipeline:
        async for _ in pipeline:
            break

def new_graph():
    with flow.Graph() as g:
        flow.FunctionNode(g, 0, abs).try_put(1)

def new_group():
    with tbb.TaskGroup() as group:
        group.run(int)

def new_executor():
    with tbb.ArenaExecutor(2) as executor:
        concurrent.futures.wait([executor.submit(int) for _ in range(4)])

def attempt(*calls):
    outcomes = set()
    for call in calls:
        try:
            call()
            outcomes.add("works")
        except RuntimeError as error:
            outcomes.add("refused" if "gevent" in str(error) else repr(error))
    print(*outcomes)

attempt(
    new_graph, new_group, new_executor,
    lambda: tbb.TaskArena(2).execute(int),
    lambda: tbb.TaskArena(2).enqueue(int),
    lambda: tbb.parallel_for(range(9), len),
    lambda: tbb.TaskArena(2, 0, dedicated=True).execute(time.sleep, 0),
    lambda: asyncio.run(consume()),
    lambda: tbb.Pipeline([1]).map(abs).run(),
    lambda: tbb.Pipeline(iter([1])).map(abs, concurrency=3).run(),
    lambda: tbb.Pipeline(iter([1])).map(coroutine).run(),
)
"""
OLD_CALLS = """
attempt(pipeline.run, lambda: tbb.ArenaExecutor(arena=arena), lambda: flow.Graph(arena))
attempt(
    lambda: arena.execute(int),
    lambda: (group.run(int), group.wait()),
    lambda: (node.try_put(1), g.wait_for_all()),
    lambda: list(executor.map(abs, range(9))),
    executor.shutdown, pipeline.close,
)
"""
IN_GREENLETS = """
import gevent

def sleep_in_bodies():
    tbb.parallel_for(range(8), lambda part: time.sleep(0))

def in_greenlets(call, *args):
    return lambda: gevent.joinall([gevent.spawn(call, *args) for _ in range(3)], raise_error=True)

gevent.get_hub().exception_stream = None
attempt(
    in_greenlets(sleep_in_bodies), in_greenlets(group.wait), in_greenlets(g.wait_for_all),
    in_greenlets(arena.execute, int), in_greenlets(tbb.this_task_arena.isolate, int),
)
attempt(in_greenlets(gevent.get_hub().threadpool.apply, sleep_in_bodies))
"""


def patch(arguments=""):
    return f"import gevent.monkey; gevent.monkey.patch_all({arguments})\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (patch() + IMPORT + CALLS, "refused"),
        (IMPORT + OBJECTS + patch() + CALLS + OLD_CALLS, "refused refused works"),
        (IMPORT + OBJECTS + patch("thread=False") + CALLS + OLD_CALLS, "works works works"),
        (patch("thread=False") + IMPORT + OBJECTS + CALLS + IN_GREENLETS, "works refused works"),
    ],
    ids=["before", "after", "after-without-threads", "before-without-threads"],
)
def test_patching(source, expected):
    result = python("-W", "ignore", "-c", source)
    assert (result.stdout.split(), result.stderr) == (expected.split(), "")
