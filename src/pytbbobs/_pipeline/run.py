"""One run of a pipeline: its start, the reading of its results, and its end."""

import sys
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas.constraints import Constraints
from pytbbobs._arenas.state import ArenaState
from pytbbobs._pipeline.assembly import Assembly
from pytbbobs._pipeline.plan import Plan
from pytbbobs._pipeline.stage import END, NOT_READY
from pytbbobs._runtime import process, signals
from pytbbobs._runtime.failures import is_ordinary

if TYPE_CHECKING:
    from pytbbobs._runtime.loops import Loop

# How long the end of a run waits, in seconds: for running stages, and for a source in mid-read.
Timeouts = tuple[float | None, float]
AFTER_FAILURE: Timeouts = (0.05, 0.05)
AFTER_BREAK: Timeouts = (1.0, 0.25)
AFTER_INTERRUPT: Timeouts = (None, 0.03)
IN_FULL: Timeouts = (None, 0.25)

_with_setup: "weakref.WeakSet[Run]" = weakref.WeakSet()


def _is_in_event_loop() -> bool:
    """There, a stage could not call asyncio.run()."""
    # Another thread may be half way through importing it, and then no loop is running here.
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return bool(running_loop and running_loop())


def timeouts_after(exception: object) -> Timeouts:
    """For a `with` block that is ending."""
    if exception is None:
        return IN_FULL
    return AFTER_FAILURE if signals.is_urgent(exception) else AFTER_INTERRUPT


class Run:
    """Nothing in the graph refers to this, so a finished run goes with its last reference."""

    _started = closed = _finished = False
    graph_was_shown = is_in_block = _is_a_source = _outer_run_was_left = False
    has_ending = False  # it is known what the stages' resources are to be exited with

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._parts = Assembly(plan)
        self.graph, self.segments = self._parts.graph, self._parts.segments
        self._graph = self.graph._pytbbobs
        self._held: list[object] = []  # helper threads, until the graph is idle
        self._source_runs: list[Run] = []  # their resources end with this run's
        self._stopped = _core.Latch()
        self._lock = threading.RLock()  # keeps starting apart from closing

    def __del__(self) -> None:
        if self._started and _core and not _core.stopped():
            self.close()  # an interrupt may have skipped the call
            if not self.graph_was_shown and self._graph.failures.seen:
                self._graph.forget_failures()  # the graph itself waits for the collector

    def _consumer(self) -> _core.Consumer:
        runs_stages = (
            self.plan.lets_consumer_run_stages()
            and self._graph.arena.settings.constraints == Constraints()
            and not (self._parts.loop or _is_in_event_loop())
        )
        stages = self._parts.stage_cores if runs_stages else []
        with self._graph.lock:
            return _core.add_consumer(self.segments[0].input, self.segments[-1].output, stages)

    def start(self, loop: "Loop | None") -> None:
        with self._lock:
            if self.closed:
                raise RuntimeError("the pipeline has been closed before its first result was read")
            self._started = True
            if self._parts.arenas.with_setup:
                _with_setup.add(self)
            for source in self.plan.source_pipelines:
                source.next_reader = weakref.ref(self)
            self._reserve(1)
            self._held += map(_core.HelperRequest, self._parts.arenas.used)
            self._parts.start(loop)

    def add_source_run(self, run: "Run") -> None:
        with self._lock:
            if not self.closed and (run._holds_resources() or run.plan.source_pipelines):
                self._source_runs.append(run)
                run._is_a_source = True

    def _holds_resources(self) -> bool:
        return bool(self._parts.arenas.with_setup or self._source_runs)

    def _reserve(self, count: int) -> None:
        """Keeps the graph from counting as idle between items."""
        with self._graph.lock:
            self._graph.async_reservations = count
            self._graph.update_reservations()

    def results(self) -> Generator[Any, None, None]:
        return _core.iterate_results(self._around_results())

    def _around_results(self) -> Generator[tuple[_core.Consumer, _core.Graph], None, None]:
        timeouts, was_left = IN_FULL, False
        try:
            self.start(None)
            yield self._consumer(), self._graph.core
            self._finish_or_raise()
        except GeneratorExit:
            timeouts, was_left = AFTER_BREAK, True
            raise
        except BaseException as exception:
            timeouts = self._timeouts_after_failure(exception)
            self.close(exception)
            raise
        finally:
            try:
                if _core:  # None if finalising has cleared this module before closing the loop
                    self._close_after_loop(was_left)
                    self.wait(timeouts)
                    if self._finished and not self._is_a_source:
                        self.raise_closing_failure()
            finally:
                del self  # a traceback keeps this frame

    def is_own_thread(self) -> bool:
        """Whether the run could need this thread in order to go on."""
        loop = self._parts.loop
        on_loop = loop is not None and loop.thread is threading.current_thread()
        return on_loop or self._graph.core.is_running_here()

    def _timeouts_after_failure(self, exception: BaseException) -> Timeouts:
        if not isinstance(exception, Exception):
            return timeouts_after(exception)
        holds_resources = self._holds_resources() and is_ordinary(exception)
        return AFTER_BREAK if holds_resources else AFTER_FAILURE

    async def async_results(self) -> AsyncGenerator[Any, None]:
        from pytbbobs._runtime.loops import running_loop

        last, loop = self.segments[-1].output, running_loop()
        ready, timeouts, was_left = loop.semaphore(0), AFTER_FAILURE, False

        def wake() -> None:
            loop.call(ready.release)

        self._graph.core.keep(wake)
        try:
            self.start(loop)
            turn_ends = 0.0
            while (item := last.poll(NOT_READY, END, wake)) is not END:
                if item is NOT_READY:
                    await ready.acquire()
                    continue
                yield item
                del item
                if time.monotonic() > turn_ends:
                    await loop.let_others_run()
                    turn_ends = time.monotonic() + 0.002
            self._finish_or_raise()
            if self._holds_resources():
                timeouts = IN_FULL
        except GeneratorExit:
            was_left = True
            raise
        except BaseException as exception:
            if isinstance(exception, Exception):
                timeouts = self._timeouts_after_failure(exception)
            # An outer run cancels the task that reads this one, however it has ended.
            self.close(exception, keeps_resources=self._is_a_source)
            raise
        finally:
            try:
                if _core and not _core.stopped():  # a generator closed at exit cannot await
                    self._close_after_loop(was_left)
                    await self.wait_async(timeouts)
                    if self._finished and not self._is_a_source:
                        self.raise_closing_failure()
            finally:
                del self

    def finish(self) -> BaseException | None:
        """For when the output has ended. Gives the exception that cancelled the run, if one did."""
        self._finished = not self.graph.is_cancelled()
        errors = () if self._finished else self.graph.errors
        return next((exception for exception in errors if not is_ordinary(exception)), None)

    def _finish_or_raise(self) -> None:
        if (exception := self.finish()) is not None:
            raise exception

    def _close_after_loop(self, was_left: bool) -> None:
        """A loop cannot tell whether its body raised, but a `with` block or an outer run can."""
        self.close(keeps_resources=self._is_a_source or (was_left and self.is_in_block))

    def close(self, cause: BaseException | None = None, *, keeps_resources: bool = False) -> None:
        """Every step is safe to repeat, since an interrupt can end this anywhere.

        What the stages' `setup` made is exited with the `cause` of the first call that does not
        keep it.
        """
        if _core.stopped():
            return
        parts = self._parts
        with self._lock:
            if not self.has_ending and not keeps_resources:
                if self._holds_resources():
                    parts.ending.exception = cause
                self.has_ending = True
            self.closed = True
            if self._stopped.is_set():
                self._close_source_runs()
                return self._end_threads()
        if not self._finished or not all(each.has_ended for each in parts.upstreams):
            self.graph.cancel()
        self._close_source_runs()  # only now, or a stage would take their end for the input's
        for segment in self.segments:
            segment.input.stop()
        if parts.loop:
            parts.loop.close()
        for source in () if self._started else self.plan.sources:
            if isinstance(source, Generator):
                source.close()
        self._reserve(0)
        self._graph.when_idle.add(self._release)

    def _close_source_runs(self) -> None:
        cause, was_left = (
            self._parts.ending.exception,
            self._outer_run_was_left or not self._finished,
        )
        for run in self._source_runs if self.has_ending else ():
            run._outer_run_was_left = was_left
            run.close(cause, keeps_resources=cause is None and was_left and run.is_in_block)

    def _release(self) -> None:
        with self._lock:
            self._held.clear()
            self._parts.discard()
            self._end_threads()
            self._stopped.set()

    def _ending_arenas(self) -> list[ArenaState]:
        arenas = self._parts.arenas
        return [each for each in arenas.private if self.has_ending or each not in arenas.with_setup]

    def _end_threads(self) -> None:
        for arena in self._ending_arenas():
            arena.end_threads()

    def wait(self, timeouts: Timeouts) -> None:
        if _core.stopped() or self.is_own_thread():
            return
        parts, (for_stages, for_source) = self._parts, timeouts
        if self._stopped.wait(for_stages):
            for arena in self._ending_arenas():
                if not arena.is_own_thread():
                    _core.join_threads(
                        arena, for_stages if arena in parts.arenas.with_setup else 1.0
                    )
            for stage in parts.executor_stages:
                stage.wait(for_stages)
        for run in self._source_runs if self.has_ending else ():
            run.wait(timeouts)
        threads = [(reader.thread, reader.is_reading()) for reader in parts.readers]
        threads += [(parts.loop.thread, True)] if parts.loop and parts.loop.thread else []
        blocked_until = time.monotonic() + for_source
        for thread, may_be_blocked in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, blocked_until - time.monotonic()) if may_be_blocked else 1.0)

    async def wait_async(self, timeouts: Timeouts) -> None:
        from pytbbobs._runtime.loops import running_loop

        parts = self._parts
        if parts.loop and not parts.loop.thread and hasattr(parts.loop, "loop"):
            await parts.loop.loop.join_tasks(timeouts[0])
        if not _core.stopped() and (
            not self._stopped.wait(0)
            or self._holds_resources()
            or any(reader.thread.is_alive() for reader in parts.readers)
            or any(stage.is_busy() for stage in parts.executor_stages)
        ):
            await running_loop().in_thread(self.wait, timeouts)

    def raise_closing_failure(self) -> None:
        """Once: what closing a `setup`'s resource raised, such as a commit that failed."""
        if not (failures := self._parts.ending.failures).seen:
            failures.raise_first()
        for run in self._source_runs:
            run.raise_closing_failure()


def _close_those_with_setup() -> None:
    for run in list(_with_setup):
        run.close()


process.before_exit.append(_close_those_with_setup)
