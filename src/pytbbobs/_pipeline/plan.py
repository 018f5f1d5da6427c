"""What a pipeline has been asked to do, and how it divides threads and room."""

import contextvars
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pytbbobs._arenas.private import Where, has_fixed_slots, slots_of
from pytbbobs._arenas.state import ArenaState
from pytbbobs._runtime import checks
from pytbbobs._runtime.variables import copy_for_later_calls
from pytbbobs._tasks.native import Native
from pytbbobs.flow._errors import Failure

LARGEST_AUTO_WINDOW = 1024


class Window(NamedTuple):
    """How many items one segment may hold. Between the two, that follows their rate."""

    least: int
    most: int


@dataclasses.dataclass
class Stage:
    kind: Literal["map", "filter", "flat_map", "batch"]
    function: Any = None
    concurrency: int | None = None
    arena: Where | None = None
    on_error: Callable[[Failure], object] | None = None
    name: str | None = None
    batch_size: int = 0
    variables: contextvars.Context = dataclasses.field(default_factory=copy_for_later_calls)

    @property
    def is_async(self) -> bool:
        return bool(checks.async_flags(self.function)) or inspect.iscoroutinefunction(self.function)


@dataclasses.dataclass
class Plan:
    source: Any
    arena: Where | None
    enclosing_arena: ArenaState | None
    ordered: bool
    max_in_flight: int | Literal["auto"] | None
    stages: list[Stage] = dataclasses.field(default_factory=list)
    variables: contextvars.Context = dataclasses.field(default_factory=copy_for_later_calls)

    def threads_asked_for(self) -> int:
        """By stages that have a concurrency and leave the arena to the pipeline."""
        if has_fixed_slots(self.arena):
            return 0
        return sum(s.concurrency or 0 for s in self.stages if not s.arena and not s.is_async)

    def concurrency_of(self, stage: Stage, default: int) -> int:
        return stage.concurrency or (slots_of(stage.arena) if stage.arena else default)

    def windows(self, default_concurrency: int) -> list[Window]:
        """One for each segment. flat_map and batch each start a new one.

        With one shared pool, the first segment could take it all and starve the rest.
        """
        weights = [0]
        summed = 0
        for stage in self.stages:
            if stage.kind == "batch":
                weights.append(0)
                continue
            concurrency = self.concurrency_of(stage, default_concurrency)
            summed += concurrency
            weights[-1] += concurrency
            if stage.kind == "flat_map":
                weights.append(concurrency)
        least = most = 4 * (summed or default_concurrency)
        if self.max_in_flight == "auto":
            most = max(least, LARGEST_AUTO_WINDOW)
        elif self.max_in_flight:
            least = most = self.max_in_flight
        if not any(weights):
            weights[0] = 1
        return [
            Window(*(max(1, total * weight // sum(weights)) for total in (least, most)))
            for weight in weights
        ]

    def lets_consumer_run_stages(self) -> bool:
        """Whether nothing says where the stages run, and all are plain Python calls."""
        return (
            self.ordered
            and not (self.arena or self.enclosing_arena or self.threads_asked_for())
            and not any(
                stage.arena or stage.is_async or isinstance(stage.function, Native)
                for stage in self.stages
            )
        )

    def length(self) -> int:
        """Raises TypeError unless the number of results is known in advance."""
        count = len(self.source)
        for stage in self.stages:
            if stage.kind == "batch":
                count = -(-count // stage.batch_size)
            elif stage.kind != "map" or stage.on_error:
                raise TypeError("the pipeline's length is unknown, since a stage may change it")
        return count
