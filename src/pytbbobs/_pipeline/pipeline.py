"""The Pipeline class: adding stages, and the ways of reading the results."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, Literal, Self, TypeVar, cast, overload

from pytbbobs._arenas.arena import TaskArena
from pytbbobs._arenas.constraints import MAX_SLOTS, Constraints
from pytbbobs._arenas.private import checked_where, has_fixed_slots, warn_if_too_few_slots
from pytbbobs._arenas.state import current_explicit_arena
from pytbbobs._pipeline.plan import Plan, Stage
from pytbbobs._pipeline.run import IN_FULL, Run, timeouts_after
from pytbbobs._runtime import checks, green_threads
from pytbbobs._runtime.progress import Progress
from pytbbobs._runtime.publishing import public
from pytbbobs._runtime.subclassing import HasState
from pytbbobs._tasks.native import Native
from pytbbobs.flow._body_nodes import check_iterable
from pytbbobs.flow._errors import Failure
from pytbbobs.flow._graph import Graph
from pytbbobs.flow._stats import Stats

T = TypeVar("T", covariant=True)
U = TypeVar("U")
OnError = Callable[[Failure], object] | None


class _PipelineState:
    def __init__(self, plan: Plan, shows_progress: bool) -> None:
        self.plan, self.shows_progress = plan, shows_progress
        self._run: Run | None = None
        self._unused = [True]  # popped, so that only one thread can start the run

    def add(self, stage: Stage) -> None:
        if not self._unused:
            raise RuntimeError("a stage cannot be added to a pipeline that has been started")
        if isinstance(stage.function, Native):
            stage.function._pytbbobs.as_body(filters=stage.kind == "filter")
        elif stage.kind != "batch":
            checks.any_function(f"the {stage.kind} stage", stage.function)
        if stage.on_error is not None:
            checks.function("on_error", stage.on_error)
        checks.text_or_none("name", stage.name)
        stage.arena = checked_where(stage.arena)
        if (
            checks.async_flags(stage.function) & checks.CO_ASYNC_GENERATOR
            and stage.kind != "flat_map"
        ):
            raise TypeError(f"an async generator cannot be a {stage.kind} stage: use flat_map")
        if stage.is_async and stage.arena:
            raise ValueError("an async stage runs on an event loop, so it cannot take an arena")
        if stage.concurrency is not None:
            arena = stage.arena or self.plan.arena
            most = 2**31 - 1
            if not has_fixed_slots(arena) and not stage.is_async:
                most = MAX_SLOTS - (0 if stage.arena else self.plan.threads_asked_for())
            stage.concurrency = checks.within(
                "concurrency", stage.concurrency, 1, most, ", or None for the arena's"
            )
            if not stage.is_async:
                warn_if_too_few_slots("concurrency", stage.concurrency, arena)
        self.plan.stages.append(stage)
        self._run = None

    def built(self) -> Run:
        self._run = self._run or Run(self.plan)
        return self._run

    def claim(self) -> Run:
        green_threads.refuse()
        run = self.built()
        try:
            self._unused.pop()
        except IndexError:
            raise RuntimeError(
                "this pipeline has already been run or closed, and its source is used: make a "
                "new Pipeline"
            ) from None
        return run

    def stop(self) -> Run:
        run = self.built()
        self._unused.clear()
        run.close()
        return run

    def progress(self) -> Progress:
        try:
            return Progress(self.plan.length(), "items")
        except (TypeError, OverflowError):
            return Progress(None, "items")


@public
class Pipeline(HasState, Generic[T]):
    """Passes a source's items through stages that run in parallel, with bounded memory.

    Add stages, and then read the results once, with `for`, `async for` or `run()`. Leaving the
    loop early stops the work; `with` also waits for the calls that are still running.

    Args:
        source: An iterable or async iterable. One thread reads it, not the consumer's.
        arena: Where stages run. By default the pipeline makes an arena that is big enough.
            `Constraints` give it a dedicated one on those CPUs.
        ordered: Whether results keep the source's order, or come as they are finished.
        max_in_flight: The most items between the source and the consumer. By default, four
            times the stages' summed concurrency. "auto" starts there, and holds up to 1,024
            while items come quickly.
        progress: Whether to show a count of results while standard error is a terminal.
    """

    def __init__(
        self,
        source: Iterable[T] | AsyncIterable[T],
        arena: TaskArena | Constraints | None = None,
        ordered: bool = True,
        max_in_flight: int | Literal["auto"] | None = None,
        *,
        progress: bool = False,
    ) -> None:
        if not isinstance(source, AsyncIterable):
            check_iterable("source", source)
        if inspect.isgenerator(source) and inspect.getgeneratorstate(source) == inspect.GEN_CLOSED:
            raise RuntimeError("the source is a generator that has been used up: make a new one")
        where = checked_where(arena)
        if isinstance(max_in_flight, str):
            if max_in_flight != "auto":
                raise ValueError(
                    f'max_in_flight must be a number, "auto" or None, not {max_in_flight!r}'
                )
        elif max_in_flight is not None:
            max_in_flight = checks.within("max_in_flight", max_in_flight, 1)
        plan = Plan(source, where, current_explicit_arena(), bool(ordered), max_in_flight)
        self._pytbbobs = _PipelineState(plan, progress)

    @overload
    def map(
        self,
        fn: Callable[[T], Awaitable[U]],
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> "Pipeline[U]": ...
    @overload
    def map(
        self,
        fn: Callable[[T], U],
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> "Pipeline[U]": ...
    @overload
    def map(
        self,
        fn: Native,
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> "Pipeline[Any]": ...
    def map(
        self,
        fn: object,
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Adds a stage that replaces each item with `fn(item)`, and returns this pipeline.

        Args:
            fn: A function, an `async def` function or a native body.
            concurrency: The most calls at once. By default, the arena's concurrency.
            arena: Where this stage runs, if not in the pipeline's arena. `Constraints` give it a
                dedicated one, with a slot for each call at once.
            on_error: Gets a `flow.Failure` for each item that raises; the others go on. Without
                it, the consumer gets the exception.
            name: For statistics, traces and notes on exceptions. By default, the function's.
        """
        self._pytbbobs.add(Stage("map", fn, concurrency, arena, on_error, name))
        return self

    def filter(
        self,
        fn: Callable[[T], object] | Native,
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> Self:
        """Adds a stage that keeps the items for which `fn(item)` is true. See `map`."""
        self._pytbbobs.add(Stage("filter", fn, concurrency, arena, on_error, name))
        return self

    def flat_map(
        self,
        fn: Callable[[T], Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U]]],
        concurrency: int | None = None,
        arena: TaskArena | Constraints | None = None,
        on_error: OnError = None,
        name: str | None = None,
    ) -> "Pipeline[U]":
        """Adds a stage that replaces each item with those of `fn(item)`. See `map`.

        The call and its first item run in parallel. The rest are read lazily, one iterable
        after another, and not always by the same thread.
        """
        if isinstance(fn, Native):
            raise TypeError("a native body gives one result, so use it with map or filter")
        checks.any_function("the flat_map stage", fn)
        self._pytbbobs.add(Stage("flat_map", fn, concurrency, arena, on_error, name))
        return cast("Pipeline[Any]", self)

    def batch(self, size: int, name: str | None = None) -> "Pipeline[list[T]]":
        """Adds a stage that gathers items into lists of `size`. The last may be shorter."""
        size = checks.within("the batch size", size, 1)
        self._pytbbobs.add(Stage("batch", name=name, batch_size=size))
        return cast("Pipeline[Any]", self)

    @property
    def graph(self) -> Graph:
        """The flow graph underneath, for the stages added so far."""
        run = self._pytbbobs.built()
        run.graph_was_shown = True
        return run.graph

    def stats(self) -> Stats:
        """Each stage's counts. May be read while the pipeline runs."""
        return self._pytbbobs.built().graph.stats()

    def __iter__(self) -> Iterator[T]:
        state = self._pytbbobs
        results = state.claim().results()
        return state.progress().follow(results) if state.shows_progress else results

    def __aiter__(self) -> AsyncIterator[T]:
        state = self._pytbbobs
        results = state.claim().async_results()
        return state.progress().follow_async(results) if state.shows_progress else results

    def run(self) -> None:
        """Runs the pipeline to its end for its effects, and discards the results."""
        results = iter(self)
        del self  # a failure's traceback keeps this frame
        for _ in results:
            pass

    def close(self) -> None:
        """Stops the work, and waits for running calls, but not for a blocked source."""
        self._pytbbobs.stop().wait(IN_FULL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        self._pytbbobs.stop().wait(timeouts_after(exception))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: object, traceback: object) -> None:
        await self._pytbbobs.stop().wait_async(timeouts_after(exception))

    def __len__(self) -> int:
        """The number of results, where the source's length and the stages settle it."""
        return self._pytbbobs.plan.length()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        stages = [stage.name or stage.kind for stage in self._pytbbobs.plan.stages]
        return f"<pytbbobs.Pipeline {' >> '.join(['source', *stages])}>"
