"""Observers hear threads enter and leave an arena."""

import abc
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

from pytbbobs import _core
from pytbbobs._arenas import topology
from pytbbobs._arenas.arena import TaskArena, check_arena, state_or_current
from pytbbobs._arenas.placement import check_cpus
from pytbbobs._arenas.state import ArenaState
from pytbbobs._runtime import checks, cpu_lists
from pytbbobs._runtime.publishing import public
from pytbbobs._runtime.subclassing import HasState, missing_super_init

_HOOKS = ("on_first_entry", "on_scheduler_entry", "on_scheduler_exit")
# Guards switching observers on and off. No hook is called or waited for under it.
_switch = threading.RLock()


class _ObserverType(abc.ABCMeta):
    """Refuses an uninitialised observer when it is made, and not when it is first used."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        observer = super().__call__(*args, **kwargs)
        if "_pytbbobs" not in vars(observer):
            raise missing_super_init(cls)
        return observer


class _ObserverState:
    def __init__(
        self,
        core: _core.Observer,
        arena: TaskArena | None,
        prepare: Callable[[Any, ArenaState], None],
    ) -> None:
        """`prepare` is called with the observer and its arena each time that it is turned on."""
        self.core, self._arena, self._prepare = core, arena, prepare
        self._observed: weakref.ref[ArenaState] | None = None

    def turn_on(self, observer: object) -> None:
        _core.require_running()
        arena = state_or_current(self._arena)
        with _switch:
            if not self.core.is_enabled():
                self._disable()
                self._prepare(observer, arena)
                arena.observers[self.core] = observer
                self._observed = weakref.ref(arena)
                self.core.enable(arena)
        _core.sync_observers()

    def turn_off(self) -> None:
        if _core.stopped():
            return
        with _switch:
            self._disable()
        _core.sync_observers()
        _core.await_hooks(self.core)

    def _disable(self) -> None:
        self.core.disable()
        if arena := self._observed and self._observed():
            arena.observers.pop(self.core, None)
            arena.cpus.set_pinning(self.core, None)


class _Observing(HasState, metaclass=_ObserverType):
    """What the Python observer and the native one share."""

    _pytbbobs: _ObserverState

    def observe(self, state: bool = True) -> None:
        """Turns the observer on or off; any thread may call it.

        Once `observe(False)` returns, no hook is running or will start, and threads that are still
        inside get no exit; `close` gives them one. Inside a hook it does not wait for other hooks.

        Args:
            state: True for on.
        """
        if state:
            self._pytbbobs.turn_on(self)
        else:
            self._pytbbobs.turn_off()

    def is_observing(self) -> bool:
        """Whether the observer is on. It turns itself off when its arena is gone."""
        return not _core.stopped() and self._pytbbobs.core.is_enabled()

    def close(self, timeout: float | None = 1.0) -> bool:
        """Stops new entries, lets the threads inside have their exits, and turns the observer off.

        A caller that is itself inside gets its exit here.

        Args:
            timeout: The most seconds to wait for the exits, or None for no limit.

        Returns:
            Whether every thread had its exit in time.
        """
        timeout = checks.seconds_or_none("timeout", timeout)
        try:
            return not _core.stopped() and _core.await_exits(self._pytbbobs.core, timeout)
        finally:
            self.observe(False)

    def __enter__(self) -> Self:
        """Turns the observer on. The end of the block calls `close()`.

        It gives a RuntimeWarning if that leaves a thread without its `on_scheduler_exit`.
        """
        self.observe(True)
        return self

    def __exit__(self, *exception: object) -> None:
        needs_exits = self.is_observing() and _is_overridden(self, "on_scheduler_exit")
        try:
            had_exits = self.close()
        finally:
            if self.is_observing():  # a subclass has a close() of its own
                had_exits = _Observing.close(self)
        if had_exits is False and needs_exits and not (any(exception[:1]) or _core.stopped()):
            checks.warn(
                RuntimeWarning(
                    "a thread was still busy in the arena a second after the observer's block "
                    "ended, and gets no on_scheduler_exit: wait for the work inside the block, or "
                    "end it with close(timeout=None)"
                )
            )

    def __repr__(self) -> str:
        on = "_pytbbobs" in vars(self) and self.is_observing()
        return f"<{type(self).__module__}.{type(self).__qualname__} {'on' if on else 'off'}>"


@public
class TaskSchedulerObserver(_Observing):
    """Runs your code on each thread as it enters or leaves an arena.

    Subclass it, override the hooks (the `on_` methods) that you need, and turn it on with `with` or
    `observe()`. A subclass's `__init__` must call `super().__init__(arena)`.

    A hook runs on the thread that is entering or leaving, so several can run at once. An exception
    in one goes to `sys.unraisablehook`, and the work goes on.

    Args:
        arena: The one to observe. By default, the one that the caller of `observe()` is in.

    Examples:
        >>> class Note(tbb.TaskSchedulerObserver):
        ...     entered = False
        ...     def on_scheduler_entry(self, is_worker):
        ...         self.entered = True
        >>> arena = tbb.TaskArena(1)
        >>> with Note(arena) as observer:
        ...     arena.execute(lambda: observer.entered)
        True
    """

    def __init__(self, arena: TaskArena | None = None) -> None:
        check_arena(arena)
        self._pytbbobs = _ObserverState(_core.PythonObserver(), arena, _find_overrides)

    def on_first_entry(self, is_worker: bool) -> None:
        """Called once for each thread, before its first `on_scheduler_entry`.

        Put costly preparation here. `is_worker` is as in that hook.
        """

    def on_scheduler_entry(self, is_worker: bool) -> None:
        """Called each time a thread enters the arena, before its first task.

        A shared worker leaves whenever it is idle, so it may enter many times.

        Args:
            is_worker: False for a thread that came in through `execute` or a wait.
        """

    def on_scheduler_exit(self, is_worker: bool) -> None:
        """Called when a thread that had an entry leaves the arena. `is_worker` is as on entry."""


def _is_overridden(observer: object, hook: str) -> bool:
    method = getattr(observer, hook, None)
    inherited = getattr(TaskSchedulerObserver, hook)
    return method is not None and getattr(method, "__func__", None) is not inherited


def _find_overrides(observer: Any, observed: ArenaState) -> None:
    for hook in _HOOKS:
        checks.function(hook, getattr(observer, hook))
    first_entry, entry, exit = (_is_overridden(observer, hook) for hook in _HOOKS)
    if not (first_entry or entry):
        _warn_of_misspelling(observer, "on_scheduler_entry", ("entry", "enter"))
    if not exit:
        _warn_of_misspelling(observer, "on_scheduler_exit", ("exit", "leave"))
    observer._pytbbobs.core.set_overrides(observer, first_entry, entry, exit)


def _warn_of_misspelling(observer: object, hook: str, endings: tuple[str, ...]) -> None:
    for name in dir(type(observer)):
        if name.startswith("on_") and name.endswith(endings) and name not in _HOOKS:
            checks.warn(
                RuntimeWarning(
                    f"{type(observer).__name__}.{name} is not a hook, so the observer will not "
                    f"call it: did you mean {hook}?"
                )
            )


@public
class PinningObserver(_Observing):
    """Keeps threads on chosen CPUs while they are in an arena, and restores them as they leave.

    It is off until `with` or `observe()`, and never takes the GIL.

    Args:
        arena: The one whose threads to pin.
        cpus: The OS's numbers, or text such as "0-3,8". By default all that the arena may use, with
            one from each core before any SMT sibling.
        per_slot: Gives the thread in slot `i` only `cpus[i % len(cpus)]`. Otherwise every thread
            gets them all.

    Raises:
        ValueError: `cpus` is empty, or has one that the arena may not use.
    """

    def __init__(
        self, arena: TaskArena, cpus: Iterable[int] | str | None = None, per_slot: bool = True
    ) -> None:
        if not isinstance(arena, TaskArena):
            raise TypeError(f"arena must be a TaskArena, not {arena!r}")
        chosen = None if cpus is None else cpu_lists.parse("cpus", cpus)
        if chosen is not None:
            check_cpus(chosen, arena.cpus, "this arena")
        core = _core.PinningObserver()

        def set_masks(observer: object, observed: ArenaState) -> None:
            cpus = chosen or _whole_cores_first(observed.cpus.allowed)
            check_cpus(cpus, observed.cpus.allowed, "this arena")
            core.set_masks([[cpu] for cpu in cpus] if per_slot else [cpus])
            observed.cpus.set_pinning(core, cpus)

        self._pytbbobs = _ObserverState(core, arena, set_masks)


def _whole_cores_first(cpus: frozenset[int]) -> list[int]:
    try:
        ranks = topology.sibling_ranks(cpus)
    except ImportError:  # pinning works without hwloc
        return sorted(cpus)
    return sorted(ranks, key=ranks.__getitem__)
