"""Observers hear threads enter and leave an arena."""

import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from pytbbobs import _checks, _core
from pytbbobs._arena import TaskArena, check_arena, live_or_current
from pytbbobs._constraints import cpus_of, placement_of
from pytbbobs._live_arena import LiveArena

# Guards switching observers on and off. No hook is called or waited for under it.
_switch = threading.RLock()


if TYPE_CHECKING:
    _Pybind11Type = _core._Pybind11Type
else:
    _Pybind11Type = type(_core.Observer)


class _ObserverType(_Pybind11Type):
    """pybind11's metaclass cannot be imported, so cloudpickle could not send a subclass to Dask."""


class _Observing(_core.Observer, metaclass=_ObserverType):
    """What the Python observer and the native one share."""

    __arena: TaskArena | None
    __observed: "weakref.ref[LiveArena] | None"

    def _start(self, arena: TaskArena | None) -> None:
        self.__arena, self.__observed = arena, None

    def _prepare(self, live: LiveArena) -> None:
        raise NotImplementedError

    def __require_initialised(self) -> None:
        if "_Observing__arena" not in self.__dict__:
            raise TypeError(f"{type(self).__name__}.__init__() must call super().__init__() first")

    def observe(self, state: bool = True) -> None:
        """Turns the observer on or off; any thread may call it.

        Once `observe(False)` returns, no hook is running or will start, and threads that are
        still inside get no exit. Inside a hook it does not wait for other hooks.
        """
        self.__require_initialised()
        if state:
            _core.require_running()
            live = live_or_current(self.__arena)
            with _switch:
                if not self._is_enabled():
                    self.__switch_off()
                    self._prepare(live)
                    live.observers[id(self)] = self
                    self.__observed = weakref.ref(live)
                    self._enable(live)
            _core.catch_up()
        elif not _core.stopped():
            with _switch:
                self.__switch_off()
            _core.catch_up()
            self._await_hooks()

    def __switch_off(self) -> None:
        self._disable()
        if live := self.__observed and self.__observed():
            live.observers.pop(id(self), None)

    def is_observing(self) -> bool:
        """Whether the observer is on. It turns itself off when its arena is gone."""
        self.__require_initialised()
        return not _core.stopped() and self._is_enabled()

    def close(self, timeout: float | None = 1.0) -> bool:
        """Stops new entries, lets the threads inside have their exits, and turns the observer off.

        Returns whether all of them did in time. A caller that is itself inside gets its exit here.
        """
        self.__require_initialised()
        timeout = _checks.seconds_or_none("timeout", timeout)
        try:
            return not _core.stopped() and self._await_exits(timeout)
        finally:
            self.observe(False)

    def __enter__(self) -> Self:
        self.observe(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        on = "_Observing__arena" in self.__dict__ and self.is_observing()
        return f"<{type(self).__module__}.{type(self).__qualname__} {'on' if on else 'off'}>"


class TaskSchedulerObserver(_Observing):
    """Subclass this, and override the hooks that you need. It is off until `observe()`.

    With no arena, it observes the one that the caller of `observe()` is in. Hooks run on the
    thread that is entering or leaving; an exception in one goes to sys.unraisablehook.
    """

    def __init__(self, arena: TaskArena | None = None) -> None:
        check_arena(arena)
        super().__init__()
        self._start(arena)

    def _prepare(self, live: LiveArena) -> None:
        def is_overridden(hook: str) -> bool:
            function = getattr(getattr(self, hook), "__func__", None)
            return function is not getattr(TaskSchedulerObserver, hook)

        hooks = ("on_first_entry", "on_scheduler_entry", "on_scheduler_exit")
        self._set_overrides(*map(is_overridden, hooks))

    def on_first_entry(self, is_worker: bool) -> None:
        """Called once for each thread, before its first `on_scheduler_entry`."""

    def on_scheduler_entry(self, is_worker: bool) -> None:
        """Called each time a thread joins the arena, before its first task."""

    def on_scheduler_exit(self, is_worker: bool) -> None:
        """Called when a thread that had an entry leaves the arena."""


class PinningObserver(_Observing, _core.Pinner):
    """Pins threads while they are in the arena, and restores them after, without the GIL.

    `cpus` defaults to all that the arena may use. With `per_slot`, the thread in slot `i` gets
    `cpus[i % len(cpus)]`; without, every thread gets them all. It is off until `observe()`.
    """

    def __init__(
        self, arena: TaskArena, cpus: Iterable[int] | None = None, per_slot: bool = True
    ) -> None:
        if not isinstance(arena, TaskArena):
            raise TypeError(f"arena must be a TaskArena, not {arena!r}")
        _core.Pinner.__init__(self)
        self._cpus = None if cpus is None else [_checks.integer("a CPU", cpu) for cpu in cpus]
        self._per_slot = per_slot
        self._choose_from(cpus_of(placement_of(arena.constraints)))
        self._start(arena)

    def _choose_from(self, allowed: tuple[int, ...]) -> list[int]:
        if self._cpus is None:
            return list(allowed)
        if not self._cpus or not set(self._cpus) <= set(allowed):
            raise ValueError(
                f"cpus must be one or more of {list(allowed)}, the CPUs that this arena may use, "
                f"not {self._cpus}"
            )
        return self._cpus

    def _prepare(self, live: LiveArena) -> None:
        cpus = self._choose_from(live.cpus)
        self._set_masks([[cpu] for cpu in cpus] if self._per_slot else [cpus])
