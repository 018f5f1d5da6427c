"""Two ways to leave SMT siblings idle: pinned, or with the same number of free threads."""

import os

import pytbbobs as tbb

one_each = tbb.Constraints(max_threads_per_core=1)
arenas = {
    "pinned": tbb.TaskArena(one_each),
    "free": tbb.TaskArena(tbb.info.default_concurrency(one_each)),  # cheaper to enter
}
for name, arena in arenas.items():
    print(f"{name}: {arena.max_concurrency()} on", arena.execute(os.sched_getaffinity, 0))
