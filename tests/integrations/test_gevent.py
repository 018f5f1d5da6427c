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
faulthandler.dump_traceback_later(60, exit=True)
"""
OBJECTS = """
arena, group, executor, g = tbb.TaskArena(2), tbb.TaskGroup(), tbb.ArenaExecutor(2), flow.Graph()
node, pipeline = flow.FunctionNode(g, 0, abs), tbb.Pipeline(iter([1])).map(abs)
arena.initialize(); pipeline.graph
"""
CALLS = """
async def coroutine(item):
    await asyncio.sleep(0)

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


def patch(arguments=""):
    return f"import gevent.monkey; gevent.monkey.patch_all({arguments})\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (patch() + IMPORT + CALLS, "refused"),
        (IMPORT + OBJECTS + patch() + CALLS + OLD_CALLS, "refused refused works"),
        (patch("thread=False") + IMPORT + CALLS, "works"),
        (IMPORT + OBJECTS + patch("thread=False") + CALLS + OLD_CALLS, "works works works"),
    ],
    ids=["before", "after", "before-without-threads", "after-without-threads"],
)
def test_patching(source, expected):
    result = python("-W", "ignore", "-c", source)
    assert (result.stdout.split(), result.stderr) == (expected.split(), "")
