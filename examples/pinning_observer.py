"""An observer that gives each slot a CPU of its own, and restores the thread's mask on exit."""

import os
import threading

import pytbbobs as tbb


class Pin(tbb.TaskSchedulerObserver):
    def __init__(self, arena: tbb.TaskArena) -> None:
        super().__init__(arena)
        self.cpus, self.local = sorted(arena.cpus), threading.local()

    def on_scheduler_entry(self, is_worker: bool) -> None:
        # A stack, since a thread can come back in from another arena before it has left.
        vars(self.local).setdefault("masks", []).append(os.sched_getaffinity(0))
        slot = tbb.this_task_arena.current_thread_index()
        os.sched_setaffinity(0, {self.cpus[slot % len(self.cpus)]})

    def on_scheduler_exit(self, is_worker: bool) -> None:
        os.sched_setaffinity(0, self.local.masks.pop())


arena, sizes = tbb.TaskArena(), set()
before = os.sched_getaffinity(0)
with Pin(arena):
    arena.execute(tbb.parallel_for, range(1000), lambda _: sizes.add(len(os.sched_getaffinity(0))))
print(f"CPUs for each body: {sizes}; restored: {os.sched_getaffinity(0) == before}")
