"""A concurrent.futures.Executor whose tasks run in an arena."""

import _thread
import collections
import contextlib
import contextvars
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from concurrent.futures._base import PENDING
from concurrent.futures.thread import BrokenThreadPool
from typing import Any, ParamSpec, TypeVar

from pytbbobs import _core
from pytbbobs._arenas.arena import (
    TaskArena,
    activate,
    check_arena,
    own_arena,
    public_arena,
    warn_if_too_few_slots,
)
from pytbbobs._arenas.control import LimitIncrease, default_limit, when_workers_vanish
from pytbbobs._runtime import checks, process, registry
from pytbbobs._runtime.subclassing import HasState
from pytbbobs._tasks.idle import IdleCallbacks

P = ParamSpec("P")
R = TypeVar("R")
_Task = tuple[
    "_Future[Any]", contextvars.Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]
]

_pools: "weakref.WeakValueDictionary[int, _Pool]" = weakref.WeakValueDictionary()


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of threading.Condition as a Future uses, at a fraction of the cost."""

    latch: _core.Latch | None = None

    def wait(self, timeout: float | None = None) -> None:
        latch = self.latch = self.latch or _core.Latch()
        self.release()
        try:
            latch.wait(None if timeout is None else max(timeout, 0))
        finally:
            self.acquire()

    def notify_all(self) -> None:
        if self.latch:
            self.latch.set()


class _Future(Future[R]):
    def __init__(self, pool: "_Pool", ticket: int) -> None:
        # Future.__init__, without its threading.Condition.
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []
        self._pool: _Pool | None = pool
        self._ticket = ticket

    def result(self, timeout: float | None = None) -> R:
        if (pool := self._pool) and self._state == PENDING:
            pool.before_wait(self._ticket, timeout)
        try:
            return Future.result(self, timeout)
        finally:
            del self  # a raised exception's traceback would close a cycle through this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (pool := self._pool) and self._state == PENDING:
            pool.before_wait(self._ticket, timeout)
        return Future.exception(self, timeout)


class _Pool:
    """A node whose messages are tickets for tasks. It outlives its executor until they are done."""

    def __init__(
        self,
        arena: TaskArena,
        workers: int,
        demand: LimitIncrease | None,
        initialize: Callable[[], object] | None,
    ) -> None:
        self.arena = activate(arena)
        self._concurrency = workers
        self._demand, self._initialize = demand, initialize
        self._initialized = threading.local()
        self._unstarted: dict[int, _Task] = {}
        self._tickets = itertools.count()
        self._lock = threading.RLock()  # keeps submitting apart from shutting down
        self._is_shut_down = self._is_broken = False
        self._drained = _core.Latch()
        core = self._graph = _core.Graph.create(self.arena)
        self._when_idle = IdleCallbacks(core)
        core.isolates_bodies = True
        self._is_running_here = core.is_running_here
        self.find_threads()
        settings = _core.BodySettings(
            None, workers, 0, False, contextvars.copy_context(), self._fail
        )
        node = self._node = core.add_call(settings, self._run, _core.Style.consume)
        self._put = node.input(0).put
        _pools[id(self)] = self
        registry.add(self)

    def describe(self) -> dict[str, Any]:
        node = {"ids": [self._node.id], "name": "tasks", "kind": "executor", "detail": ""}
        nodes = [{**node, "concurrency": self._concurrency}]
        return {"type": "graph", "name": "executor", "nodes": nodes, "edges": []}

    def __del__(self) -> None:
        if hasattr(self, "_put") and _core and not _core.stopped():
            registry.note_deleted(self)

    def submit(
        self, fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[R]:
        _core.require_running()
        ticket = next(self._tickets)
        future: _Future[R] = _Future(self, ticket)
        with self._lock:
            if self._is_broken:
                raise BrokenThreadPool("an initializer failed, so the executor is not usable")
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unstarted[ticket] = (future, contextvars.copy_context(), fn, args, kwargs)
            self._put(ticket)
        return future

    def find_threads(self) -> None:
        """Nobody waits in the arena, so helper threads fill the slots that workers cannot."""
        when = _core.UseHelpers.if_workerless if self._demand else _core.UseHelpers.always
        self._graph.use_helpers_while_busy(when)

    def before_wait(self, ticket: int, timeout: float | None) -> None:
        if self._is_running_here():
            if timeout is None:
                self._run(ticket)
        elif self._demand is None:
            self.arena.require_free_slot()

    def _run(self, ticket: int) -> None:
        if self._initialize and not hasattr(self._initialized, "done"):
            self._run_initializer(self._initialize)
        task = self._unstarted.pop(ticket, None)
        if task is None:
            return
        future, variables, fn, args, kwargs = task
        future._pool = None
        try:
            if not future.set_running_or_notify_cancel():
                return
            result = variables.run(fn, *args, **kwargs)
        except BaseException as exception:
            _core.keep_if_interrupt(exception)
            future.set_exception(exception)
            del future, task, args, kwargs  # the traceback keeps this frame
        else:
            future.set_result(result)

    def _fail(self, message: Any, exception: BaseException) -> None:
        """Only an interrupt between the lines of _run, or in a done callback, comes here."""
        if task := self._unstarted.pop(message, None):
            task[0].cancel()
        _core.report(exception, "an executor's task")

    def _run_initializer(self, initialize: Callable[[], object]) -> None:
        self._initialized.done = True
        try:
            if not self._is_broken:
                initialize()
        except BaseException as exception:
            logging.getLogger("concurrent.futures").critical(
                "Exception in initializer:", exc_info=True
            )
            with self._lock:
                self._is_broken = True
            for future in self._take_unstarted():
                if future.set_running_or_notify_cancel():
                    broken = BrokenThreadPool("an initializer failed, so the task was not run")
                    broken.__cause__ = exception
                    future.set_exception(broken)

    def _take_unstarted(self) -> Iterator[_Future[Any]]:
        for ticket in list(self._unstarted):
            if task := self._unstarted.pop(ticket, None):
                task[0]._pool = None
                yield task[0]

    def shut_down(self, wait: bool, cancel_futures: bool) -> None:
        if _core.stopped():
            return
        with self._lock:
            first_time, self._is_shut_down = not self._is_shut_down, True
        if cancel_futures:
            for future in self._take_unstarted():
                future.cancel()
                future.set_running_or_notify_cancel()
        if first_time:
            self._when_idle.add(self._finish)
        if wait:
            if self._is_running_here():
                raise RuntimeError("a task cannot wait for its own executor: pass wait=False")
            if not self._graph.idle():
                self.arena.require_free_slot()
            self._drained.wait(None)

    def _finish(self) -> None:
        if self._demand:
            self._demand.release()
        self._drained.set()


def _living_pools() -> list[_Pool]:
    return [pool for reference in _pools.valuerefs() if (pool := reference())]


def _find_threads() -> None:
    for pool in _living_pools():
        pool.find_threads()


def _finish_all() -> None:
    while pools := _living_pools():
        for pool in pools:
            pool.shut_down(wait=True, cancel_futures=False)
            _pools.pop(id(pool), None)


when_workers_vanish.append(_find_threads)
process.before_exit.append(_finish_all)
# Where ThreadPoolExecutor finishes: before atexit handlers, and in multiprocessing's children too.
with contextlib.suppress(RuntimeError):  # imported during exit
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


class ArenaExecutor(HasState, Executor):
    """Takes the place of ThreadPoolExecutor, with the tasks run in an arena.

    Without an arena it makes its own, and `max_workers` tasks run at once even on fewer CPUs.
    The threads are oneTBB's and move between executors, so `initializer` runs once on each
    thread that comes, which may be more than `max_workers` times. `thread_name_prefix` names
    the arena in traces, not the threads.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        arena: TaskArena | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        thread_name_prefix: str = "",
    ) -> None:
        check_arena(arena)
        if initializer is not None:
            checks.function("initializer", initializer)
        if max_workers is None:
            max_workers = arena.max_concurrency() if arena else min(32, default_limit() + 4)
        self._max_workers = checks.within("max_workers", max_workers, 1)  # Dask reads this
        demand = None
        if arena is None:
            demand = LimitIncrease("max_workers", self._max_workers)
            arena = own_arena(self._max_workers, 0, thread_name_prefix or "executor")
        else:
            warn_if_too_few_slots("max_workers", self._max_workers, arena)
        arguments = tuple(initargs)
        initialize = (lambda: initializer(*arguments)) if initializer is not None else None
        self._pytbbobs = _Pool(arena, self._max_workers, demand, initialize)
        weakref.finalize(self, self._pytbbobs.shut_down, False, False).atexit = False

    @property
    def arena(self) -> TaskArena:
        """The arena in which the tasks run, for observers."""
        return public_arena(self._pytbbobs.arena)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedules `fn(*args, **kwargs)` in a copy of the caller's context variables.

        Tasks start in this order. From inside one, an untimed `result()` of a task that has not
        started runs it on the spot.
        """
        return self._pytbbobs.submit(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Yields `fn`'s results in order. With `buffersize`, only that many are submitted ahead."""
        if buffersize is not None:
            buffersize = checks.within("buffersize", buffersize, 1)
        deadline = None if timeout is None else time.monotonic() + timeout
        submitted = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
        futures = collections.deque(itertools.islice(submitted, buffersize))

        def results() -> Iterator[R]:
            try:
                while futures:
                    futures[0].exception(None if deadline is None else deadline - time.monotonic())
                    futures.extend(itertools.islice(submitted, 1))
                    yield futures.popleft().result()
            finally:
                for future in futures:
                    future.cancel()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new tasks, and optionally cancels the unstarted ones and waits for the rest."""
        self._pytbbobs.shut_down(wait, cancel_futures)

    def __repr__(self) -> str:
        return f"<pytbbobs.ArenaExecutor max_workers={self._max_workers}>"
