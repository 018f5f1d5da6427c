"""Process-wide settings: the thread limit, the workers' stack size, and shutting oneTBB down."""

import gc
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

from pytbbobs import _core
from pytbbobs._arenas.constraints import ANYWHERE
from pytbbobs._arenas.state import (
    ArenaState,
    forget_implicit_arena,
)
from pytbbobs._runtime import checks, registry
from pytbbobs._runtime.subclassing import HasState


class ConcurrencyWarning(RuntimeWarning):
    """Fewer threads can run than were asked for."""


class _Parameter:
    """Keeps one native control at the winning value; with several, oneTBB picks wrongly."""

    def __init__(self, make: Callable[[int], _core.Control]) -> None:
        self.requests: dict[int, int] = {}
        self._make = make
        self._value: int | None = None
        self._control: _core.Control | None = None

    def set(self, value: int | None) -> None:
        if value != self._value:
            self._value = value
            self._control = None if value is None else self._make(value)


_lock = threading.RLock()
_tokens = itertools.count()
_limit = _Parameter(_core.Control.parallelism)
_stack = _Parameter(_core.Control.stack_size)
# Python's recursion limits assume its own threads' stack; 3.13 overflows oneTBB's 4 MiB.
_DEFAULT_STACK = 8 * 2**20
_stack.set(_DEFAULT_STACK)
_demands: dict[int, int] = {}

when_workers_vanish: list[Callable[[], None]] = []
"""Called when a GlobalControl brings the thread limit down to one."""


def default_limit() -> int:
    return _core.default_concurrency(*ANYWHERE)


def hard_limit() -> int:
    """The most threads that oneTBB will run: its cap on workers, and one caller."""
    cpus = default_limit()
    return 1 + max(256, cpus * (4 if cpus <= 128 else 2 if cpus <= 256 else 1))


def _apply() -> None:
    demand = sum(list(_demands.values()))
    raised = default_limit() + demand if demand else None
    _limit.set(min(list(_limit.requests.values()), default=raised))
    _stack.set(max(list(_stack.requests.values()), default=_DEFAULT_STACK))


def _withdraw(token: int) -> None:
    if _core.stopped():
        return
    with _lock:
        for requests in (_limit.requests, _stack.requests, _demands):
            requests.pop(token, None)
        _apply()


def _withdrawn_with(owner: object, token: int) -> "weakref.finalize[[int], object]":
    finalizer = weakref.finalize(owner, _withdraw, token)
    finalizer.atexit = False  # executors need their threads to finish at exit
    return finalizer


def _warn_if_demand_is_cut() -> None:
    demand = sum(list(_demands.values()))
    limit = min(list(_limit.requests.values()), default=None)
    if limit is not None and limit <= demand and demand > 1:
        checks.warn(
            ConcurrencyWarning(
                f"executors and pipelines ask for {demand} threads, but a GlobalControl allows "
                f"{limit - 1} workers: raise its max_allowed_parallelism to {demand + 1}"
            )
        )


class LimitIncrease:
    """Raises the thread limit by `threads` until released, unless a GlobalControl is alive."""

    def __init__(self, name: str, threads: int) -> None:
        _core.require_running()
        with _lock:
            room = hard_limit() - default_limit() - sum(list(_demands.values()))
            if threads > room:
                raise ValueError(
                    f"{name} asks for {threads} threads, but oneTBB runs at most {hard_limit()} "
                    f"in a process and {room} are left: ask for fewer, or shut down an executor"
                )
            token = next(_tokens)
            _demands[token] = threads
            self.release = _withdrawn_with(self, token)
            _apply()
        if threads:
            _warn_if_demand_is_cut()


class _ControlState(NamedTuple):
    values: tuple[int | None, int | None]
    close: "weakref.finalize[[int], object]"


class GlobalControl(HasState):
    """Sets process-wide limits from now until it is closed, dropped, or its `with` block ends.

    Among live controls, the lowest thread limit and the largest stack size win.
    """

    def __init__(
        self, max_allowed_parallelism: int | None = None, thread_stack_size: int | None = None
    ) -> None:
        _core.require_running()
        if max_allowed_parallelism is None and thread_stack_size is None:
            raise TypeError("GlobalControl needs max_allowed_parallelism or thread_stack_size")
        if max_allowed_parallelism is not None:
            max_allowed_parallelism = checks.within(
                "max_allowed_parallelism", max_allowed_parallelism, 1, hard_limit()
            )
        if thread_stack_size is not None:
            thread_stack_size = checks.within("thread_stack_size", thread_stack_size, 2**20, 2**30)
            if ArenaState.scheduler_started:
                checks.warn(
                    RuntimeWarning(
                        "thread_stack_size has no effect on a scheduler that has started: set it "
                        "before the first arena or graph, or call finalize() first"
                    )
                )
        values = (max_allowed_parallelism, thread_stack_size)
        token = next(_tokens)
        self._pytbbobs = _ControlState(values, _withdrawn_with(self, token))
        with _lock:
            for parameter, value in zip((_limit, _stack), values, strict=True):
                if value is not None:
                    parameter.requests[token] = value
            _apply()
        if max_allowed_parallelism == 1:
            for callback in when_workers_vanish:
                callback()
        if max_allowed_parallelism is not None:
            _warn_if_demand_is_cut()

    @staticmethod
    def active_value(name: Literal["max_allowed_parallelism", "thread_stack_size"]) -> int:
        """The value now in force."""
        checks.one_of("name", name, ("max_allowed_parallelism", "thread_stack_size"))
        return _core.stack_size() if name == "thread_stack_size" else _core.thread_limit()

    def close(self) -> None:
        """Withdraws the limits."""
        self._pytbbobs.close()

    def __enter__(self) -> Self:
        if not self._pytbbobs.close.alive:
            raise RuntimeError("this GlobalControl has been closed: make a new one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        threads, stack = self._pytbbobs.values
        return f"GlobalControl(max_allowed_parallelism={threads}, thread_stack_size={stack})"


def finalize() -> None:
    """Waits for oneTBB's threads to end. The scheduler starts again when it is next used.

    Raises RuntimeError while an arena or graph is alive, or another thread that has used one.
    """
    _core.require_running()
    if _core.in_arena_call():
        raise RuntimeError(
            "finalize() was called inside an arena, task or hook, and would wait for its own "
            "thread: call it outside them"
        )
    forget_implicit_arena()
    # A thread that has just finished a task, or been joined, lets go of its arena a moment later.
    give_up_at = time.monotonic() + 0.5
    while True:
        gc.collect()
        if _core.finalize():
            ArenaState.scheduler_started = False
            return
        if time.monotonic() > give_up_at:
            break
        time.sleep(0.01)
    arenas = [each.describe()["name"] for each in registry.living() if type(each) is ArenaState]
    raise RuntimeError(
        f"oneTBB is still in use (live arenas: {', '.join(arenas) or 'none'}): terminate arenas, "
        "drop graphs and executors, and end the other threads that have used them"
    )
