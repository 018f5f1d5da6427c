"""Batches that have a timeout, and map_batches. The core gathers those that have none."""

import dataclasses
import functools
import inspect
import time
from collections.abc import Generator, Iterable
from typing import Any

from pytbbobs._pipeline.apply_stage import Upstream
from pytbbobs._pipeline.stage import END, NOT_READY, Stage, name_of


def timed_batches(stage: Stage, upstream: Upstream) -> Generator[list[Any], None, None]:
    size, timeout, get = stage.batch_size, stage.timeout or 0.0, upstream.get
    while (item := get(None)) is not END:
        batch, deadline = [item], time.monotonic() + timeout
        try:
            while len(batch) < size:
                item = get(max(0.0, deadline - time.monotonic()))
                if item is END or item is NOT_READY:
                    break
                batch.append(item)
        except Exception:
            if not stage.drop_last:
                yield batch
            raise
        if item is not END or not stage.drop_last:
            yield batch
        del batch, item  # the next may be long in coming


def split(stage: Stage) -> list[Stage]:
    """A map_batches, as the two stages that do its work."""
    name = stage.name or name_of(stage.function, "map_batches")
    gathering = Stage(
        "batch",
        name=f"{name} (batching)",
        batch_size=stage.batch_size,
        timeout=stage.timeout,
        maps_batches=True,
    )
    calling = dataclasses.replace(
        stage,
        name=name,
        timeout=None,
        before_call=list,  # the function may change its list, and the count is needed afterwards
        after_call=functools.partial(_one_for_each, name),
    )
    return [gathering, calling]


def _one_for_each(name: str, batch: list[Any], returned: object) -> list[Any]:
    if not isinstance(returned, Iterable):
        if inspect.iscoroutine(returned):
            returned.close()
        raise TypeError(
            f"stage {name!r} must return a result for each of its {len(batch)} items, not "
            f"{returned!r}"
        )
    results = list(returned)
    if len(results) != len(batch):
        raise ValueError(
            f"stage {name!r} returned {len(results)} results for a batch of {len(batch)} items"
        )
    return results
