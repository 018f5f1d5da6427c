"""The arena that the calling thread is in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pytbbobs import _core
from pytbbobs._arenas.arena import enqueue_in
from pytbbobs._arenas.defaults import default_limit
from pytbbobs._arenas.state import current_arena
from pytbbobs._runtime import checks, green_threads

__all__ = ["current_thread_index", "enqueue", "isolate", "max_concurrency"]

P = ParamSpec("P")
R = TypeVar("R")


def current_thread_index() -> int | None:
    """The thread's slot, or None until it has joined an arena or been given its implicit one."""
    slot = _core.current_slot()
    return slot if slot >= 0 else None


def max_concurrency() -> int:
    """The number of slots in the arena. `current_thread_index()` is always below it.

    On the extra thread that an arena without workers borrows, it counts that thread too.
    """
    arena = _core.current_arena()
    slots: int = default_limit() if arena is None else arena.concurrency
    return max(slots, _core.current_slot() + 1)


def isolate(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn`. While it waits, the thread runs only tasks that were started inside this call."""
    checks.function("fn", fn)
    current_arena()
    green_threads.refuse_in_greenlet()
    return _core.isolate(functools.partial(fn, *args, **kwargs))


def enqueue(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """As `TaskArena.enqueue`."""
    enqueue_in(current_arena(), fn, args, kwargs)
