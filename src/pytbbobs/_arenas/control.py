"""GlobalControl, which sets the thread limit and the stack size, and shutting oneTBB down."""

import gc
import sys
import time
import weakref
from typing import Literal, NamedTuple, Self

from pytbbobs import _core
from pytbbobs._arenas.limits import Request, limits
from pytbbobs._arenas.state import ArenaState, forget_implicit_arena
from pytbbobs._runtime import checks, registry
from pytbbobs._runtime.publishing import public
from pytbbobs._runtime.subclassing import HasState

_MAX_THREADS = 2**16


class _ControlState(NamedTuple):
    request: Request
    finalizer: "weakref.finalize[[Request], GlobalControl]"


@public
class GlobalControl(HasState):
    """Sets process-wide limits from now until it is closed, dropped, or its `with` block ends.

    Among live controls, the lowest thread limit and the largest stack size win. The thread limit
    counts one caller, oneTBB's workers, and the running threads of dedicated arenas.
    """

    def __init__(
        self, max_allowed_parallelism: int | None = None, thread_stack_size: int | None = None
    ) -> None:
        _core.require_running()
        if max_allowed_parallelism is None and thread_stack_size is None:
            raise TypeError("GlobalControl needs max_allowed_parallelism or thread_stack_size")
        if max_allowed_parallelism is not None:
            max_allowed_parallelism = checks.within(
                "max_allowed_parallelism", max_allowed_parallelism, 1, _MAX_THREADS
            )
        if thread_stack_size is not None:
            thread_stack_size = checks.within("thread_stack_size", thread_stack_size, 2**20, 2**30)
            if limits.scheduler_started:
                checks.warn(
                    RuntimeWarning(
                        "thread_stack_size has no effect on the workers of a scheduler that has "
                        "started: set it before the first arena or graph, call finalize() first, "
                        "or use a dedicated arena"
                    )
                )
        request = Request(max_allowed_parallelism, thread_stack_size)
        finalizer = weakref.finalize(self, limits.remove, request)
        finalizer.atexit = False  # executors finish their tasks under it
        self._pytbbobs = _ControlState(request, finalizer)
        limits.add(request)

    @staticmethod
    def active_value(name: Literal["max_allowed_parallelism", "thread_stack_size"]) -> int:
        """The value now in force."""
        checks.one_of("name", name, ("max_allowed_parallelism", "thread_stack_size"))
        return _core.stack_size() if name == "thread_stack_size" else limits.thread_limit()

    def close(self) -> None:
        """Withdraws the limits."""
        # Calling the finalizer would use it up first, and an interrupt could then keep the limit.
        limits.remove(self._pytbbobs.request)
        self._pytbbobs.finalizer.detach()

    def __enter__(self) -> Self:
        if not self._pytbbobs.finalizer.alive:
            raise RuntimeError("this GlobalControl has been closed: make a new one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        threads, stack = self._pytbbobs.request.threads, self._pytbbobs.request.stack_size
        return f"GlobalControl(max_allowed_parallelism={threads}, thread_stack_size={stack})"


@public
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
            limits.scheduler_started = False
            return
        if time.monotonic() > give_up_at:
            break
        time.sleep(0.01)
    if "numba.np.ufunc.tbbpool" in sys.modules:
        raise RuntimeError(
            "numba's tbb threading layer keeps oneTBB's threads until the process ends: set "
            "NUMBA_THREADING_LAYER to omp or workqueue, or do without finalize()"
        )
    arenas = [each.describe()["name"] for each in registry.living() if type(each) is ArenaState]
    raise RuntimeError(
        f"oneTBB is still in use (live arenas: {', '.join(arenas) or 'none'}): terminate arenas, "
        "drop graphs and executors, and end the other threads that have used them"
    )
