"""A task holds a lock while it waits for its children.

Without isolate(), the waiting thread could pick up a sibling that wants the same lock.
"""

import threading

import pytbbobs as tbb

lock, squares = threading.Lock(), []


def fill() -> None:
    tbb.parallel_for(range(100), lambda part: squares.extend(n * n for n in part))


def sibling() -> None:
    with lock:
        tbb.this_task_arena.isolate(fill)


with tbb.TaskGroup() as group:
    for _ in range(20):
        group.run(sibling)
print(len(squares), "squares")
