"""What a pipeline has been asked to do, and how it divides threads and room."""

import contextvars
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

from pytbbobs._arenas.private import Where, has_fixed_slots, slots_of
from pytbbobs._arenas.state import ArenaState
from pytbbobs._runtime.variables import copy_for_later_calls
from pytbbobs.flow._errors import Failure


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
        return any(
            inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
            for function in (self.function, type(self.function).__call__)
        )


@dataclasses.dataclass
class Plan:
    source: Any
    arena: Where | None
    enclosing_arena: ArenaState | None
    ordered: bool
    max_in_flight: int | None
    stages: list[Stage] = dataclasses.field(default_factory=list)
    variables: contextvars.Context = dataclasses.field(default_factory=copy_for_later_calls)

    def threads_asked_for(self) -> int:
        """By stages that have a concurrency and leave the arena to the pipeline."""
        if has_fixed_slots(self.arena):
            return 0
        return sum(s.concurrency or 0 for s in self.stages if not s.arena and not s.is_async)

    def concurrency_of(self, stage: Stage, default: int) -> int:
        return stage.concurrency or (slots_of(stage.arena) if stage.arena else default)

    def tokens(self, default_concurrency: int) -> list[int]:
        """How many items each segment may hold. flat_map and batch each start a new segment.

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
        window = self.max_in_flight or 4 * (summed or default_concurrency)
        if not any(weights):
            weights[0] = 1
        return [max(1, window * weight // sum(weights)) for weight in weights]

    def length(self) -> int:
        """Raises TypeError unless the number of results is known in advance."""
        count = len(self.source)
        for stage in self.stages:
            if stage.kind == "batch":
                count = -(-count // stage.batch_size)
            elif stage.kind != "map" or stage.on_error:
                raise TypeError("the pipeline's length is unknown, since a stage may change it")
        return count
