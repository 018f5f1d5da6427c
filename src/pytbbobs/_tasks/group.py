"""Task groups and parallel_for."""

import _thread
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Self

from pytbbobs import _core
from pytbbobs._arenas.arena import TaskArena, activate, check_arena
from pytbbobs._arenas.state import ArenaState, current_arena
from pytbbobs._arenas.waitable import BaseTaskGroup, TaskGroupStatus
from pytbbobs._runtime import checks, green_threads, signals
from pytbbobs._runtime.failures import Failures, add_note
from pytbbobs._runtime.publishing import public
from pytbbobs._tasks.native import Native

P = ParamSpec("P")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.key = object()  # an ident is given to a later thread too


_this_thread = _ThisThread()


class _Round:
    """The tasks up to the first wait that finds the group cancelled."""

    failures: Failures | None = None
    cancelled = False
    abandoned = False  # a wait has left it cancelled, and not yet idle

    def __init__(self) -> None:
        self.owed_to: set[object] = set()  # the threads that have used it, and not waited since


class _GroupState:
    _previous: _Round | None = None

    def __init__(self, arena: TaskArena | None) -> None:
        green_threads.refuse()
        self._arena = arena
        self.core = _core.Group.create()
        self._lock = _thread.RLock()  # guards the change from one round to the next
        self._round = _Round()

    def join_round(self) -> None:
        if self.core.is_running_here():
            return
        if (current := self._round).abandoned:  # new tasks would be skipped with the old
            self.core.wait(None, None, False)
            self._end(current, current)
        self._round.owed_to.add(_this_thread.key)

    def start(
        self, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any], enqueued: bool
    ) -> None:
        checks.function("fn", fn)
        if _this_thread.key not in self._round.owed_to:
            self.join_round()
        arena = current_arena() if self._arena is None else activate(self._arena)
        _core.run_task(self.core, arena, fn, args, kwargs, self.fail, enqueued, True)

    def fail(self, exception: BaseException) -> None:
        with self._lock:
            current = self._round
            current.failures = current.failures or Failures("a TaskGroup that nobody waited for")
            current.failures.add(exception)
            self.core.cancel()

    def wait(self, timeout: float | None, preferred: ArenaState | None) -> TaskGroupStatus:
        green_threads.refuse_in_greenlet()
        current, previous = self._round, self._previous
        # This thread's tasks may have been skipped, even though another's wait came first.
        awaited = previous if previous and _this_thread.key in previous.owed_to else current
        try:
            try:
                cancelled = _core.wait_for_group(self.core, timeout, preferred)
            except BaseException:
                self._leave(current)
                raise
            if cancelled is None:
                raise TimeoutError(f"the task group was still running after {timeout} seconds")
            if not (cancelled or current.cancelled):
                current.owed_to.clear()
                if awaited is current:
                    return TaskGroupStatus.complete
            self._end(current, awaited)
            if awaited.failures:
                awaited.failures.raise_first()
            return TaskGroupStatus.canceled
        finally:
            del current, previous, awaited  # a traceback keeps this frame

    def _end(self, current: _Round, reported: _Round) -> None:
        with self._lock:
            if current is self._round and (current.cancelled or self.core.cancelled()):
                current.cancelled = True
                self.core.uncancel()
                self._previous, self._round = current, _Round()
                if current.failures and len(current.failures.exceptions) > 1:
                    first, second, *rest = current.failures.exceptions
                    note = f"{1 + len(rest)} more of the group's tasks failed, as {second!r}"
                    add_note(first, note)
            reported.owed_to.discard(_this_thread.key)
            if self._previous and not self._previous.owed_to:
                self._previous = None

    def _leave(self, current: _Round) -> None:
        """For a caller that has an exception of its own to raise."""
        if _core.stopped():
            return
        if self.core.idle():
            self._end(current, current)
        elif self.core.cancelled() and not self.core.is_running_here():
            current.abandoned = True
            current.owed_to.discard(_this_thread.key)

    def abandon(self, briefly: bool) -> None:
        current = self._round
        try:
            self.core.abandon(None, briefly)
        finally:
            self._leave(current)
        if current.failures:
            current.failures.report_if_unseen()


@public
class TaskGroup(BaseTaskGroup):
    """Tasks that are waited for, or cancelled, together. It can be used again after a wait.

    With no arena, each task runs in the arena of the thread that starts it. `with` waits at the
    end, and cancels first if the block raises.
    """

    _pytbbobs: _GroupState

    def __init__(self, arena: TaskArena | None = None) -> None:
        check_arena(arena)
        self._pytbbobs = _GroupState(arena)

    def run(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Starts a task. In an arena without a worker, it runs once somebody waits."""
        self._pytbbobs.start(fn, args, kwargs, False)

    def enqueue(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Starts a task behind the arena's other work; oneTBB lends a thread if there is none."""
        self._pytbbobs.start(fn, args, kwargs, True)

    def cancel(self) -> None:
        """Skips the tasks that have not started, until the end of the next wait."""
        self._pytbbobs.join_round()
        self._pytbbobs.core.cancel()

    def is_cancelled(self) -> bool:
        """Whether the group has been cancelled, or a task has raised, since the last wait."""
        return self._pytbbobs.core.cancelled()

    def wait(self, timeout: float | None = None) -> TaskGroupStatus:
        """Waits for every task, and raises the first exception that any raised.

        TimeoutError leaves the tasks running.
        """
        return self._pytbbobs.wait(checks.seconds_or_none("timeout", timeout), None)

    def __enter__(self) -> Self:
        self._pytbbobs.join_round()
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if exception is None:
            self.wait()
        elif not _core.stopped():
            self._pytbbobs.abandon(signals.is_urgent(exception))

    def __repr__(self) -> str:
        return f"<pytbbobs.TaskGroup {'idle' if self._pytbbobs.core.idle() else 'running'}>"


@public
def parallel_for(
    indexes: range, body: Callable[[range], object] | Native, grainsize: int = 1
) -> None:
    """Calls `body` on parts of the range in parallel, in the caller's arena, and waits.

    A part of `grainsize` or fewer is never split. The first exception skips the parts that have
    not started, and is raised here. A native body gets each index, or a part's begin and end.
    """
    if not isinstance(indexes, range):
        raise TypeError(f"parallel_for takes a range, not {indexes!r}")
    grainsize = checks.within("grainsize", grainsize, 1, 2**63 - 1)
    if isinstance(body, Native):
        run = body._pytbbobs.over(indexes)
    else:
        checks.function("body", body)

        def run(begin: int, end: int) -> None:
            body(indexes[begin:end])

    if not indexes:
        return
    arena = current_arena()
    # Enough parts to even out the load, and few enough that a call for each costs nothing.
    grainsize = max(grainsize, len(indexes) // (16 * arena.concurrency))
    with TaskGroup() as group:
        state = group._pytbbobs
        state.core.run_range(arena, run, state.fail, len(indexes), grainsize)
