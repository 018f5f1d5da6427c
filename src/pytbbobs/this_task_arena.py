"""The arena that the calling thread is in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pytbbobs import _checks, _core, _live_arena
from pytbbobs._arena import enqueue_in
from pytbbobs._control import default_limit

__all__ = ["current_thread_index", "enqueue", "isolate", "max_concurrency"]

P = ParamSpec("P")
R = TypeVar("R")


def current_thread_index() -> int | None:
    """The thread's slot, or None until it has joined an arena or been given its implicit one."""
    slot = _core.current_slot()
    return slot if slot >= 0 else None


def max_concurrency() -> int:
    """The number of slots in the arena."""
    live = _core.current_arena()
    return default_limit() if live is None else int(live.concurrency)


def isolate(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn`. While it waits, the thread runs only tasks that were started inside this call."""
    _checks.function("fn", fn)
    _live_arena.current()
    return _core.isolate(functools.partial(fn, *args, **kwargs))


def enqueue(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """As `TaskArena.enqueue`."""
    enqueue_in(_live_arena.current(), fn, args, kwargs)
