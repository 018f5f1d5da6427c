"""Ways to put items through a chain of functions. Each returns the results, in any order."""

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import pytbbobs
from pytbbobs import flow

THREADS = pytbbobs.info.default_concurrency()
Stages = Sequence[Callable]
END = object()
untimed_cleanup = contextlib.ExitStack()


def graph(items: Sequence, stages: Stages, arena: pytbbobs.TaskArena | None = None) -> list:
    """The last node is an extra one that collects; its time counts, but not its calls."""
    results: list = []
    with flow.Graph(arena) as g:
        source = node = flow.InputNode(g, items)
        for stage in [*stages, results.append]:
            node = node >> flow.FunctionNode(g, flow.unlimited, stage)
        source.activate()
    return results


def pipeline(items: Sequence, stages: Stages, max_in_flight: int | None = None) -> list:
    built = pytbbobs.Pipeline(items, max_in_flight=max_in_flight)
    for stage in stages:
        built.map(stage)
    return list(built)


def loop(items: Sequence, stages: Stages) -> list:
    results = list(items)
    for stage in stages:
        results = [stage(item) for item in results]
    return results


def ceiling(items: Sequence, stages: Stages) -> list:
    """The same calls split evenly over plain threads, one for each CPU."""
    shares = [items[start::THREADS] for start in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        return [item for part in pool.map(loop, shares, [stages] * THREADS) for item in part]


def queues(items: Sequence, stages: Stages, bound: int = 0) -> list:
    """A thread for each stage. With a bound, all the queues together hold that many items."""
    size = bound // len(stages)
    links = [queue.Queue(size) if bound else queue.SimpleQueue() for _ in range(len(stages) + 1)]

    def feed() -> None:
        put = links[0].put
        for item in items:
            put(item)
        put(END)

    def work(stage: Callable, get: Callable, put: Callable) -> None:
        while (item := get()) is not END:
            put(stage(item))
        put(END)

    threads = [threading.Thread(target=feed)]
    for stage, inbox, outbox in zip(stages, links, links[1:], strict=False):
        threads.append(threading.Thread(target=work, args=(stage, inbox.get, outbox.put)))
    for thread in threads:
        thread.start()
    return list(iter(links[-1].get, END))


def thread_pool(items: Sequence, stages: Stages) -> list:
    with ThreadPoolExecutor(THREADS) as pool:
        for stage in stages:
            items = list(pool.map(stage, items))
    return list(items)


def tbb4py(items: Sequence, stages: Stages) -> list:
    """A task group, because the caller works in its wait; in `Pool.map` it would sit idle."""
    import tbb

    results, group = list(items), tbb.task_group()

    def advance(stage: Callable, index: int) -> None:
        results[index] = stage(results[index])

    for stage in stages:
        for index in range(len(results)):
            group.run(functools.partial(advance, stage, index))
        group.wait()
    return results


def dask(items: Sequence, stages: Stages) -> list:
    from dask.threaded import get

    tasks: dict = {("item", 0, index): item for index, item in enumerate(items)}
    for depth, stage in enumerate(stages):
        for index in range(len(items)):
            tasks["item", depth + 1, index] = (stage, ("item", depth, index))
    wanted = [("item", len(stages), index) for index in range(len(items))]
    return list(get(tasks, wanted, num_workers=THREADS))


def spdl(items: Sequence, stages: Stages) -> list:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(items)
    for stage in stages:
        builder = builder.pipe(stage, concurrency=THREADS)
    built = builder.add_sink(64).build(num_threads=THREADS)
    # Finding the end of the stream, or stopping, costs a fixed 100 ms that a long run would hide.
    untimed_cleanup.enter_context(built.auto_stop())
    return list(itertools.islice(built, len(items)))


def installed_peers() -> dict[str, Callable]:
    found = {"ThreadPoolExecutor": thread_pool}
    for name, peer in {"tbb4py": tbb4py, "Dask": dask, "SPDL": spdl}.items():
        try:
            with untimed_cleanup:
                peer(range(2), [abs])  # also so that no round pays for the import
        except ImportError:
            print(f"{name} does not import on this interpreter, and is left out.")
        else:
            found[name] = peer
    return found
