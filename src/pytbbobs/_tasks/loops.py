"""The algorithms over ranges: parallel_for, parallel_reduce and parallel_scan."""

import copy
import enum
from collections.abc import Callable
from typing import Any, TypeVar

from pytbbobs._arenas.state import current_arena
from pytbbobs._runtime import checks
from pytbbobs._runtime.publishing import public
from pytbbobs._tasks.group import group_for
from pytbbobs._tasks.native import Native
from pytbbobs._tasks.partitioning import Partitioner, Partitioning, check_partitioning

T = TypeVar("T")
Indexes = TypeVar("Indexes", range, tuple[range], tuple[range, range], tuple[range, range, range])


class _Algorithm(enum.IntEnum):
    parallel_for = 0
    parallel_reduce = 1
    parallel_deterministic_reduce = 2
    parallel_scan = 3


def _needs_copying(identity: object) -> bool:
    if type(identity) is object:  # a sentinel
        return False
    try:
        return copy.deepcopy(identity) is not identity
    except TypeError as error:
        raise TypeError(
            f"each running total starts from a copy of identity, and {identity!r} cannot be "
            "copied: start from None instead"
        ) from error


def _on_a_copy(combine: Callable[[T, T], T], identity: T) -> Callable[[T, T], T]:
    """A scan uses the left total again, so `combine` must not be the one to change it."""

    def combine_copy(left: T, right: T) -> T:
        try:
            own = left if left is identity else copy.deepcopy(left)
        except TypeError as error:
            raise TypeError(f"a scan's totals are copied, and {left!r} cannot be") from error
        return combine(own, right)

    return combine_copy


def _run(
    algorithm: _Algorithm, parts: Partitioning, body: Any, combine: Any = None, identity: Any = None
) -> Any:
    has_total = algorithm is not _Algorithm.parallel_for
    scans = algorithm is _Algorithm.parallel_scan
    native_body = native_combine = copier = None
    takes_bounds = False
    if isinstance(body, Native):
        native_body = body._pytbbobs.core
        takes_bounds = body._pytbbobs.check_for_loop(parts.ranges, has_total, scans)
        identity = body._pytbbobs.check_identity(identity) if has_total else None
    else:
        checks.function("scan" if scans else "body", body)
        copier = copy.deepcopy if has_total and _needs_copying(identity) else None
    if isinstance(combine, Native):
        native_combine = combine._pytbbobs.as_reduction_for(body)
    elif has_total:
        checks.function("combine" if scans else "reduction", combine)
        combine = _on_a_copy(combine, identity) if scans else combine
    if not all(parts.ranges):
        return copier(identity) if copier else identity
    arena = current_arena()
    if not native_body:
        parts = parts.for_python(arena.concurrency)
    totals: list[Any] = []
    with group_for(algorithm.name, body) as group:
        state = group._pytbbobs
        state.core.run_loop(
            arena, state.fail, algorithm, *parts, body, native_body, takes_bounds,
            combine, native_combine, identity, copier, totals,
        )  # fmt: skip
    return totals.pop() if has_total else None


@public
def parallel_for(
    indexes: Indexes,
    body: Callable[[Indexes], object] | Native,
    grainsize: int | tuple[int, ...] = 1,
    *,
    partitioner: Partitioner = "auto",
) -> None:
    """Calls `body` on parts of the range in parallel, in the caller's arena, and waits.

    A tuple of up to three ranges is split into tiles, which are tuples too. A part of `grainsize`
    or fewer is never split. The first exception skips the parts that have not started, and is
    raised here. A native body gets each index, or a part's begin and end.
    """
    parts = check_partitioning("parallel_for", indexes, grainsize, partitioner)
    _run(_Algorithm.parallel_for, parts, body)


@public
def parallel_reduce(
    indexes: Indexes,
    identity: T,
    body: Callable[[Indexes, T], T] | Native,
    reduction: Callable[[T, T], T] | Native,
    grainsize: int | tuple[int, ...] = 1,
    *,
    partitioner: Partitioner = "auto",
    deterministic: bool = False,
) -> T:
    """Returns the total of the range, whose parts are added up in parallel.

    `body(part, value)` returns `value` with the part added. Each running total starts from a copy
    of `identity`, and `reduction(left, right)` joins neighbours in order, so it need not commute.
    With `deterministic`, the splits and joins depend only on the range and `grainsize`, or under
    the "static" partitioner on the arena's size too.
    """
    parts = check_partitioning("parallel_reduce", indexes, grainsize, partitioner)
    algorithm = _Algorithm.parallel_reduce
    if deterministic:
        algorithm, parts = _Algorithm.parallel_deterministic_reduce, parts.deterministic()
    total: T = _run(algorithm, parts, body, reduction, identity)
    return total


@public
def parallel_scan(
    indexes: range,
    identity: T,
    scan: Callable[[range, T, bool], T] | Native,
    combine: Callable[[T, T], T] | Native,
    grainsize: int = 1,
) -> T:
    """Computes running totals in parallel, and returns the last.

    `scan(part, value, is_final)` returns `value` with the part added. Each index is in exactly one
    call with `is_final`, whose `value` is the total of all before the part; only that call should
    store results. `combine(left, right)` joins two totals in order.
    """
    if not isinstance(indexes, range):
        raise TypeError(f"parallel_scan takes a range, not {indexes!r}")
    parts = check_partitioning("parallel_scan", indexes, grainsize, "auto")
    total: T = _run(_Algorithm.parallel_scan, parts, scan, combine, identity)
    return total
