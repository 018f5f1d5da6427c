"""The batches of one joblib.Parallel call, and the threads that run them."""

import collections
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from pytbbobs import _core
from pytbbobs._arenas.arena import activate
from pytbbobs._arenas.private import Where
from pytbbobs._tasks.executor import ArenaExecutor

_this_thread = threading.local()


class Threads(NamedTuple):
    """What an outermost call shares with those nested in it. They end when it is dropped."""

    where: Where | None
    slots: int
    executor: ArenaExecutor

    def include_caller(self) -> bool:
        return enclosing_threads() is self or _core.current_arena() is activate(self.executor.arena)


def enclosing_threads() -> Threads | None:
    """Those of the batch that this thread is running, if any."""
    return getattr(_this_thread, "threads", None)


class Outcome(NamedTuple):
    results: Any
    exception: BaseException | None = None


class Batches:
    """Runs at most `limit` at once. joblib collects the results inside its `with` block."""

    def __init__(self, threads: Threads, limit: int, wants_all_at_once: bool) -> None:
        self._threads, self._limit, self._wants_all_at_once = threads, limit, wants_all_at_once
        self._changed = threading.Condition()  # guards all below
        self._unstarted: collections.deque[tuple[Callable[[], Any], Callable[[Outcome], object]]]
        self._unstarted = collections.deque()
        self._running = self._runners = 0
        self._is_cancelled = False
        self._failures: list[tuple[BaseException, TracebackType | None]] = []

    def add(self, batch: Callable[[], Any], on_done: Callable[[Outcome], object]) -> None:
        with self._changed:
            if self._is_cancelled:
                return
            self._unstarted.append((batch, on_done))
            self._changed.notify()
            if self._runners < self._limit:
                self._threads.executor.submit(self._run_until_empty)
                self._runners += 1

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._unstarted.clear()
            self._changed.notify()

    def __enter__(self) -> None:
        """joblib waits by sleeping, which would deadlock once nested calls held every slot."""
        takes_part = self._threads.include_caller()
        if not takes_part and not self._wants_all_at_once:
            return
        with self._changed:
            while (self._unstarted or self._running) and not self._is_cancelled:
                if not (takes_part and self._run_next()):
                    self._changed.wait()

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        """Gives a task's exception back the traceback that joblib takes off."""
        for failure, original in self._failures:
            if failure is exception:
                failure.with_traceback(original)
        self._failures.clear()

    def _run_until_empty(self) -> None:
        with self._changed:
            while self._run_next():
                pass
            self._runners -= 1

    def _run_next(self) -> bool:
        """Called with the lock, which it lets go of while the batch runs."""
        if not self._unstarted or self._running >= self._limit:
            return False
        batch, on_done = self._unstarted.popleft()
        self._running += 1
        self._changed.release()
        try:
            self._run(batch, on_done)
        finally:
            self._changed.acquire()
            self._running -= 1
            self._changed.notify()
        return True

    def _run(self, batch: Callable[[], Any], on_done: Callable[[Outcome], object]) -> None:
        outer, _this_thread.threads = enclosing_threads(), self._threads
        try:
            on_done(Outcome(batch()))  # which reads more of the input, and may raise too
        except BaseException as exception:
            self._failures.append((exception, exception.__traceback__))
            on_done(Outcome(None, exception))
            self.cancel()
        finally:
            _this_thread.threads = outer
