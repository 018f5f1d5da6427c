"""One run of a pipeline: its graph, its start and its end."""

import dataclasses
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from pytbbobs import _core
from pytbbobs._arenas import private
from pytbbobs._arenas.arena import TaskArena, activate, public_arena
from pytbbobs._arenas.constraints import Constraints, automatic
from pytbbobs._arenas.defaults import default_limit
from pytbbobs._arenas.state import ArenaState
from pytbbobs._pipeline.async_stage import NOT_READY
from pytbbobs._pipeline.plan import Plan, Stage
from pytbbobs._pipeline.reader import Reader
from pytbbobs._pipeline.segment import Segment
from pytbbobs._runtime import signals
from pytbbobs._runtime.failures import is_ordinary
from pytbbobs.flow._body_nodes import starter
from pytbbobs.flow._graph import Graph

if TYPE_CHECKING:
    from pytbbobs._pipeline.event_loop import EventLoop
    from pytbbobs._runtime.loops import Loop

# How long the end of a run waits, in seconds: for running stages, and for a source in mid-read.
Timeouts = tuple[float | None, float]
AFTER_FAILURE: Timeouts = (0.05, 0.05)
AFTER_BREAK: Timeouts = (1.0, 0.25)
AFTER_INTERRUPT: Timeouts = (None, 0.03)
IN_FULL: Timeouts = (None, 0.25)

_END = object()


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

    _started = _closed = _finished = False
    graph_was_shown = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._private: list[ArenaState] = []  # the dedicated arenas that end with this run
        arena, default = self._choose_arena()
        self.graph = Graph(public_arena(arena), "pipeline")
        self._graph = self.graph._pytbbobs
        self._graph.core.is_pipeline = self._graph.core.isolates_bodies = True
        self._arenas = {self._graph.arena}
        self._stages: list[_core.Node] = []
        self._loop: EventLoop | None = None
        if isinstance(plan.source, AsyncIterable) or any(s.is_async for s in plan.stages):
            from pytbbobs._pipeline import event_loop

            self._loop = event_loop.EventLoop([arena.cpus])
        self._segments = self._build(default)
        self._reader: threading.Thread | None = None
        self._held: list[object] = []  # helper threads, until the graph is idle
        self._stopped = _core.Latch()
        self._lock = threading.RLock()  # keeps starting apart from closing

    def __del__(self) -> None:
        if self._started and _core and not _core.stopped():
            self.close()  # an interrupt may have skipped the call
            if not self.graph_was_shown and self._graph.failures.seen:
                self._graph.forget_failures()  # the graph itself waits for the collector

    def _choose_arena(self) -> tuple[ArenaState, int]:
        """Also gives the concurrency of a stage that names none."""
        plan, enclosing = self._plan, self._plan.enclosing_arena
        if isinstance(plan.arena, TaskArena):
            return activate(plan.arena), plan.arena.max_concurrency()
        if plan.arena:
            constraints, default = plan.arena, private.slots_of(plan.arena)
        elif enclosing:
            constraints = dataclasses.replace(
                enclosing.settings.constraints, max_concurrency=automatic
            )
            default = enclosing.concurrency
        else:
            constraints, default = private.enclosing_constraints(), default_limit()
        asked = plan.threads_asked_for()
        if asked or plan.arena:
            slots = default + asked
            self._private.append(private.dedicated_arena(constraints, slots, "pipeline", callers=1))
            return self._private[-1], default
        # Tasks that each read a pipeline would fill the arena that they are in with idle readers.
        if enclosing and enclosing.has_free_slot() and not _core.in_task():
            return enclosing, default
        return private.shared_arena(constraints, default, "pipeline"), default

    def _arena_of(self, stage: Stage) -> ArenaState | None:
        if stage.arena is None:
            return None
        arena = private.arena_for(stage.arena, stage.concurrency, stage.name or "pipeline")
        if not isinstance(stage.arena, TaskArena):
            self._private.append(arena)
        return arena

    def _build(self, default: int) -> list[Segment]:
        plan, graph = self._plan, self.graph
        windows = iter(plan.windows(default))
        shared = (plan.ordered, self._loop)
        segments = [Segment(graph, next(windows), *shared, plan.variables)]
        for stage in plan.stages:
            upstream = segments[-1]
            arena = self._arena_of(stage)
            self._arenas.add(arena or self._graph.arena)
            if stage.kind != "batch":
                self._stages.append(upstream.add(stage, plan.concurrency_of(stage, default), arena))
                if stage.kind != "flat_map":
                    continue
            segment = Segment(
                graph,
                next(windows),
                *shared,
                stage.variables,
                upstream=upstream,
                stage=stage,
                arena=arena,
            )
            self._stages.append(segment.input)
            upstream.finish(segment)
            segments.append(segment)
        segments[-1].finish(None)
        return segments

    def _consumer(self) -> _core.Consumer:
        plan = self._plan
        runs_stages = (
            plan.lets_consumer_run_stages()
            and self._graph.arena.settings.constraints == Constraints()
            and not (self._loop or _is_in_event_loop())
        )
        stages = self._stages if runs_stages else []
        with self._graph.lock:
            return _core.add_consumer(self._segments[0].input, self._segments[-1].output, stages)

    def _start(self, loop: "Loop | None") -> None:
        plan, first = self._plan, self._segments[0]
        source = plan.source
        is_async = isinstance(source, AsyncIterable) and not (
            loop is None and isinstance(source, Iterable)
        )
        with self._lock:
            if self._closed:
                raise RuntimeError("the pipeline has been closed")
            self._started = True
            self._reserve(1)
            self._held += map(_core.HelperRequest, self._arenas)
            if self._loop and (is_async or any(stage.is_async for stage in plan.stages)):
                self._loop.open(loop)
            for segment in self._segments[1:]:
                segment.input.start(None)
            if self._loop and is_async:
                first.input.start(self._loop.read(source, NOT_READY, first.wake))
            elif type(source) in (list, tuple, range):
                starter(first.input, source)()
            else:
                reader = Reader(
                    self._graph.core, first, source, plan.variables, [self._graph.arena.cpus]
                )
                self._reader = reader.thread
                reader.start()

    def _reserve(self, count: int) -> None:
        """Keeps the graph from counting as idle between items."""
        with self._graph.lock:
            self._graph.async_reservations = count
            self._graph.update_reservations()

    def results(self) -> Generator[Any, None, None]:
        return _core.iterate_results(self._around_results())

    def _around_results(self) -> Generator[tuple[_core.Consumer, _core.Graph], None, None]:
        timeouts = IN_FULL
        try:
            self._start(None)
            yield self._consumer(), self._graph.core
            self._finish()
        except GeneratorExit:
            timeouts = AFTER_BREAK
            raise
        except Exception:
            timeouts = AFTER_FAILURE
            raise
        except BaseException as exception:
            timeouts = timeouts_after(exception)
            raise
        finally:
            self.close()
            self.wait(timeouts)
            del self  # a traceback keeps this frame

    async def async_results(self) -> AsyncGenerator[Any, None]:
        from pytbbobs._runtime.loops import running_loop

        last, loop = self._segments[-1].output, running_loop()
        ready = loop.semaphore(0)

        def wake() -> None:
            loop.call(ready.release)

        self._graph.core.keep(wake)
        try:
            self._start(loop)
            turn_ends = 0.0
            while (item := last.poll(NOT_READY, _END, wake)) is not _END:
                if item is NOT_READY:
                    await ready.acquire()
                    continue
                yield item
                del item
                if time.monotonic() > turn_ends:
                    await loop.let_others_run()
                    turn_ends = time.monotonic() + 0.002
            self._finish()
        finally:
            self.close()
            await self.wait_async(AFTER_FAILURE)
            del self

    def _finish(self) -> None:
        """The output has ended: because all is done, or after a cancellation."""
        if self.graph.is_cancelled():
            for exception in self.graph.errors:
                if not is_ordinary(exception):
                    raise exception
        else:
            self._finished = True

    def close(self) -> None:
        """Every step is safe to repeat, since an interrupt can end this anywhere."""
        if _core.stopped() or self._stopped.is_set():
            return
        with self._lock:
            self._closed = True
        if not self._finished:
            self.graph.cancel()
        for segment in self._segments:
            segment.input.stop()
        if self._loop:
            self._loop.close()
        if not self._started and isinstance(self._plan.source, Generator):
            self._plan.source.close()
        self._reserve(0)
        self._graph.when_idle.add(self._release)

    def _release(self) -> None:
        with self._lock:
            self._held.clear()
            for segment in self._segments:
                segment.discard()
            self._graph.core.forget_bodies()
            for arena in self._private:
                arena.end_threads()
            self._stopped.set()

    def wait(self, timeouts: Timeouts) -> None:
        if _core.stopped() or self._graph.core.is_running_here():
            return
        for_stages, for_source = timeouts
        if self._stopped.wait(for_stages):
            for arena in self._private:
                _core.join_threads(arena, 1.0)
        for thread in (self._reader, self._loop.thread if self._loop else None):
            if thread and thread.is_alive() and thread is not threading.current_thread():
                blocked = thread is not self._reader or self._segments[0].input.is_reading()
                thread.join(for_source if blocked else 1.0)

    async def wait_async(self, timeouts: Timeouts) -> None:
        from pytbbobs._runtime.loops import running_loop

        if self._loop and not self._loop.thread and hasattr(self._loop, "loop"):
            await self._loop.loop.join_tasks(timeouts[0])
        reading = self._reader is not None and self._reader.is_alive()
        if not _core.stopped() and (reading or not self._stopped.wait(0)):
            await running_loop().in_thread(self.wait, timeouts)
