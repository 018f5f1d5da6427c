"""A dask.distributed plugin that runs each worker's tasks in an arena."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from distributed import WorkerPlugin

from pytbbobs import _checks
from pytbbobs._arena import TaskArena, own_arena
from pytbbobs._constraints import Constraints
from pytbbobs._control import Demand
from pytbbobs._executor import ArenaExecutor
from pytbbobs._observer import PinningObserver, TaskSchedulerObserver

__all__ = ["ArenaPlugin"]

MakeObserver = Callable[[TaskArena], TaskSchedulerObserver | PinningObserver]


@dataclasses.dataclass
class _Installed:
    replaced: Any
    demand: Demand
    executor: ArenaExecutor
    observers: list[TaskSchedulerObserver | PinningObserver]


class ArenaPlugin(WorkerPlugin):
    """Give it to `client.register_plugin`. Each worker gets an arena with a slot for each thread.

    Args:
        constraints: For every worker, or a function that takes the worker and returns its own.
            They are checked on the worker's machine.
        observers: Each takes the arena and returns an observer, as an observer class does.
    """

    name = "pytbbobs-arena"

    def __init__(
        self,
        constraints: Constraints | Callable[[Any], Constraints] | None = None,
        observers: Iterable[MakeObserver] = (),
    ) -> None:
        if constraints is not None and not isinstance(constraints, Constraints):
            _checks.function("constraints, if not Constraints,", constraints)
        self._constraints = constraints or Constraints()
        self._observers = list(observers)
        for make in self._observers:
            _checks.function("an observer", make)
        self._installed: dict[int, _Installed] = {}

    def setup(self, worker: Any) -> None:
        """Called by Dask on each worker."""
        wanted = self._constraints(worker) if callable(self._constraints) else self._constraints
        threads = worker.state.nthreads
        if wanted.max_concurrency > 0:
            threads = min(threads, wanted.max_concurrency)
        demand = Demand("the worker", threads)
        arena = own_arena(threads, 0, f"dask worker {worker.name}", wanted)
        observers = [make(arena) for make in self._observers]
        for observer in observers:
            observer.observe(True)
        executor = ArenaExecutor(arena=arena)
        self._installed[id(worker)] = _Installed(
            worker.executors["default"], demand, executor, observers
        )
        worker.executors["default"] = executor

    async def teardown(self, worker: Any) -> None:
        """Called by Dask when the plugin is removed or the worker closes."""
        if installed := self._installed.pop(id(worker), None):
            worker.executors["default"] = installed.replaced
            installed.executor.shutdown(wait=False)
            for observer in installed.observers:
                await asyncio.to_thread(observer.close)
            installed.demand.release()
