"""Batches that have a timeout, and map_batches. The core gathers those that have none."""

import dataclasses
import functools
import inspect
import itertools
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Mapping, Set, Sized
from typing import Any

from pytbbobs import _core
from pytbbobs._pipeline.apply_stage import ItemIterator
from pytbbobs._pipeline.stage import END, NOT_READY, Stage, name_of


class _OpenBatch(list[Any]):
    """A timed batch of map_batches, which goes on filling while it waits for its call to start."""

    def __init__(self) -> None:
        self.lock, self.is_open = threading.Lock(), True


def _try_append(batch: _OpenBatch | None, item: object, size: int) -> bool:
    if batch is None:
        return False
    with batch.lock:
        if fits := batch.is_open and len(batch) < size:
            batch.append(item)
        return fits


def close(batch: list[Any]) -> list[Any]:
    """Gives a copy, since the function may change its list and the count is needed afterwards."""
    if type(batch) is _OpenBatch:
        with batch.lock:
            batch.is_open = False
    return list(batch)


def timed_batches(
    stage: Stage, node: _core.Node, upstream: ItemIterator
) -> Generator[list[Any], None, None]:
    size, timeout, get = stage.batch_size, stage.timeout or 0.0, upstream.get
    sent: weakref.ref[_OpenBatch] | None = None
    while (item := get(None)) is not END:
        if sent and _try_append(sent(), item, size):
            del item
            continue
        batch: list[Any] = _OpenBatch() if stage.maps_batches else []
        sent = weakref.ref(batch) if type(batch) is _OpenBatch else None
        batch.append(item)
        deadline = time.monotonic() + timeout
        try:
            while len(batch) < size:
                _core.set_queued(node, len(batch))
                item = get(max(0.0, deadline - time.monotonic()))
                if item is END or item is NOT_READY:
                    break
                batch.append(item)
        except Exception:
            if not stage.drop_last:
                yield batch
            raise
        finally:
            _core.set_queued(node, 0)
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
        before_call=close,
        after_call=functools.partial(_one_for_each, name),
    )
    return [gathering, calling]


def _one_for_each(name: str, batch: list[Any], returned: object) -> list[Any]:
    if not isinstance(returned, Iterable):
        if inspect.iscoroutine(returned):
            returned.close()
        raise TypeError(
            f"stage {name!r} must return a result for each of its {len(batch)} items, but it "
            f"returned the {type(returned).__name__} {returned!r}"
        )
    # Iterating over these gives keys, characters or column names, of which there may be as many.
    if isinstance(returned, Mapping | Set | str | bytes) or hasattr(returned, "columns"):
        raise TypeError(
            f"stage {name!r} must return its results in the items' order, as a list or array "
            f"does, not as a {type(returned).__name__}"
        )
    results = list(itertools.islice(returned, len(batch) + 1))  # it may be endless
    if len(results) != len(batch):
        count: object = len(returned) if isinstance(returned, Sized) else len(results)
        if len(results) > len(batch) and not isinstance(returned, Sized):
            count = f"{count} or more"
        raise ValueError(
            f"stage {name!r} returned {count} results for a batch of {len(batch)} items"
        )
    return results
