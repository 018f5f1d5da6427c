"""Ties the extension to the interpreter's life: thread set-up and exit."""

import atexit
import concurrent.futures.thread  # noqa: F401  (an atexit handler could no longer import it)
import importlib
import sys
import threading
import time
from collections.abc import Callable

from pytbbobs import _core
from pytbbobs._runtime.signals import came_from_handler

before_exit: list[Callable[[], None]] = []
"""Run last to first, while the scheduler still works."""
after_waiting_at_exit: list[Callable[[], None]] = []
"""Run after those, even if an interrupt has cut them short."""

_installed = threading.local()


def _follow_tracing_hooks() -> None:
    """Gives a native thread what threading.settrace and setprofile give Python's threads."""
    hooks = (threading.gettrace(), threading.getprofile())
    before = _installed.__dict__.get("hooks", (None, None))
    if hooks != before:
        _installed.hooks = hooks
        threading.current_thread()  # debugpy ignores a thread that `threading` has not listed
        if hooks[0] != before[0]:
            # debugpy replaces sys.settrace with one that warns, and has this for new threads.
            getattr(sys.modules.get("pydevd_tracing"), "SetTrace", sys.settrace)(hooks[0])
        sys.setprofile(hooks[1])


def report_failure_of(step: Callable[[], object]) -> None:
    """At exit, one step's failure must not skip the others. An interrupt does."""
    try:
        step()
    except Exception as exception:
        if came_from_handler(exception):
            raise
        _core.report(exception, "closing at exit")


def _run_steps(steps: list[Callable[[], None]]) -> None:
    while steps and not _core.stopped():
        report_failure_of(steps.pop())


def _keep_native_threads_listed() -> None:
    """From 3.13, finalising takes a lock of `threading` to unlist each native thread.

    That hangs if a daemon thread was stopped with the lock, which it takes as it ends. Stopping the
    library makes such threads end at just that time.
    """
    if sys.version_info >= (3, 13):
        threading._DeleteDummyThreadOnDel.__del__ = lambda _: None  # type: ignore[attr-defined]


def _is_another_thread_importing() -> bool:
    # A forked child also has the locks of threads that it lacks.
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident(), None}
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    return any(getattr(lock(), "owner", None) in others for lock in locks.values())


def _wait_for_imports() -> None:
    """The library imports its parts on first use, which may be on a daemon thread.

    Without the GIL, making a class can stop the world with the type lock held. If finalising stops
    the thread there, it then waits for that lock for ever.
    """
    deadline = time.monotonic() + 2
    while _is_another_thread_importing() and time.monotonic() < deadline:
        time.sleep(0.001)


def _shut_down() -> None:
    try:
        try:
            _run_steps(before_exit)
        finally:
            _run_steps(after_waiting_at_exit)
    finally:
        _core.stop_for_exit()
        _keep_native_threads_listed()
        if "t" in sys.abiflags:
            _wait_for_imports()


_threads = threading._active  # type: ignore[attr-defined]
_core.start(
    threading.main_thread().ident or 0,
    _threads,
    _follow_tracing_hooks,
    lambda: None,
    came_from_handler,
)
atexit.register(_shut_down)
