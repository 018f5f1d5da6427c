"""A large array split over the NUMA nodes. Each part is allocated and processed on its own node."""

import numpy as np

import pytbbobs as tbb

LENGTH, BLOCK = 10_000_000, 100_000


def sum_of_part(arena: tbb.TaskArena, start: int, stop: int) -> tuple[int, list[int]]:
    part = np.frombuffer(tbb.memory.allocate((stop - start) * 8, arena), np.int64)
    sums = []

    def process(indexes: range) -> None:  # NumPy releases the GIL, so these run in parallel
        block = part[indexes.start : indexes.stop]
        block[:] = np.arange(start + indexes.start, start + indexes.stop)
        sums.append(int(block.sum()))

    tbb.parallel_for(range(len(part)), process, BLOCK)  # in the arena that called this
    return sum(sums), list(tbb.memory.locate(part))


arenas = tbb.create_numa_task_arenas(dedicated=True)
edges = [LENGTH * index // len(arenas) for index in range(len(arenas) + 1)]
executors = [tbb.ArenaExecutor(arena=arena) for arena in arenas]
futures = [
    executor.submit(sum_of_part, executor.arena, start, stop)
    for executor, start, stop in zip(executors, edges, edges[1:], strict=False)
]
for arena, future in zip(arenas, futures, strict=True):
    print(f"CPUs {sorted(arena.cpus)}: pages on nodes {future.result()[1]}")
print("sum:", sum(future.result()[0] for future in futures))
