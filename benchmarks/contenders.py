"""Ways to put items through a chain of functions. Each returns the results, in any order.

Every peer runs an item's whole chain in one call, and takes items in chunks if it offers that.
"""

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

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


def pipeline(items: Sequence, stages: Stages, max_in_flight: int | str | None = None) -> list:
    built = pytbbobs.Pipeline(items, max_in_flight=max_in_flight)
    for stage in stages:
        built.map(stage)
    return list(built)


@functools.cache
def _fused(template: str, stages: tuple[Callable, ...]) -> Callable:
    """The nested calls as they would be typed, with no loop over the stages."""
    names = {f"stage{index}": stage for index, stage in enumerate(stages)}
    calls = functools.reduce(lambda inner, name: f"{name}({inner})", names, "item")
    return eval(template.format(calls), names)


def for_item(stages: Stages) -> Callable:
    return stages[0] if len(stages) == 1 else _fused("lambda item: {}", tuple(stages))


def for_chunk(stages: Stages) -> Callable:
    return _fused("lambda items: [{} for item in items]", tuple(stages))


def chunk_size(items: Sequence) -> int:
    return max(1, min(256, len(items) // (8 * THREADS)))


def chunks(items: Sequence) -> list[Sequence]:
    size = chunk_size(items)
    return [items[first : first + size] for first in range(0, len(items), size)]


def joined(parts: Iterable[list]) -> list:
    return list(itertools.chain.from_iterable(parts))


def loop(items: Sequence, stages: Stages) -> list:
    return for_chunk(stages)(items)


def split(items: Sequence, stages: Stages) -> list:
    """The same calls split evenly over plain threads, one for each CPU."""
    shares = [items[start::THREADS] for start in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        return joined(pool.map(for_chunk(stages), shares))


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


def chunked_pool(items: Sequence, stages: Stages, size: int = 0) -> list:
    pool = untimed_cleanup.enter_context(ThreadPool(THREADS))
    return list(pool.imap(for_item(stages), items, size or chunk_size(items)))


def executor(items: Sequence, stages: Stages) -> list:
    """Its `chunksize` has no effect on threads."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(for_item(stages), items))


def tbb4py(items: Sequence, stages: Stages) -> list:
    """A task group, because the caller works in its wait; in `Pool.map` it would sit idle."""
    import tbb

    parts, group, run = [], tbb.task_group(), for_chunk(stages)
    for chunk in chunks(items):
        group.run(lambda chunk=chunk: parts.append(run(chunk)))
    group.wait()
    return joined(parts)


def dask(items: Sequence, stages: Stages) -> list:
    from dask.threaded import get

    run = for_chunk(stages)
    tasks = {
        ("chunk", n): (functools.partial(run, chunk),) for n, chunk in enumerate(chunks(items))
    }
    return joined(get(tasks, list(tasks), num_workers=THREADS))


def spdl(items: Sequence, stages: Stages) -> list:
    from spdl.pipeline import PipelineBuilder

    parts = chunks(items)
    builder = PipelineBuilder().add_source(parts).pipe(for_chunk(stages), concurrency=THREADS)
    built = builder.add_sink(64).build(num_threads=THREADS)
    # Finding the end of the stream, or stopping, costs a fixed 100 ms that a long run would hide.
    untimed_cleanup.enter_context(built.auto_stop())
    return joined(itertools.islice(built, len(parts)))


def installed_peers() -> dict[str, Callable]:
    found = {"chunked pool": chunked_pool, "ThreadPoolExecutor": executor}
    for name, peer in {"tbb4py": tbb4py, "Dask": dask, "SPDL": spdl}.items():
        try:
            with untimed_cleanup:
                peer(range(2), [abs])  # also so that no round pays for the import
        except ImportError:
            print(f"{name} does not import on this interpreter, and is left out.")
        else:
            found[name] = peer
    return found
