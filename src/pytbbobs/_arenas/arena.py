"""Task arenas: a number of slots for threads, and the CPUs on which they run."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, TypeVar

from pytbbobs import _core
from pytbbobs._arenas.constraints import Constraints, automatic, concurrency_of
from pytbbobs._arenas.control import ConcurrencyWarning
from pytbbobs._arenas.state import (
    PRIORITIES,
    ArenaState,
    Settings,
    current_arena,
)
from pytbbobs._arenas.waitable import BaseTaskGroup, TaskGroupStatus
from pytbbobs._runtime import checks
from pytbbobs._runtime.subclassing import HasState

P = ParamSpec("P")
R = TypeVar("R")
Priority = Literal["low", "normal", "high"]
LeavePolicy = Literal["automatic", "fast"]


def _settings(
    n_or_constraints: int | Constraints,
    reserved_slots: int,
    priority: str,
    leave_policy: str,
    name: str | None,
) -> Settings:
    if isinstance(n_or_constraints, Constraints):
        constraints = dataclasses.replace(n_or_constraints)
    else:
        constraints = Constraints(max_concurrency=n_or_constraints)
    concurrency = concurrency_of(constraints)
    reserved_slots = checks.within("reserved_slots", reserved_slots, 0, concurrency)
    checks.one_of("priority", priority, PRIORITIES)
    checks.one_of("leave_policy", leave_policy, ("automatic", "fast"))
    checks.text_or_none("name", name)
    return Settings(constraints, concurrency, reserved_slots, priority, leave_policy, name)


class ArenaHandle:
    """A TaskArena's settings, and the initialised arena that it stands for, if there is one."""

    def __init__(self, settings: Settings, state: ArenaState | None = None) -> None:
        self.settings, self.state = settings, state
        self.lock = threading.RLock()  # guards initialising, and changes to the settings


class TaskArena(HasState):
    """A place for tasks to run, with a slot for each thread that may work there at once.

    `reserved_slots` of the slots are for your own threads; oneTBB's workers take the others.
    The settings are checked at once, and the arena is initialised when it is first used.
    """

    def __init__(
        self,
        n_or_constraints: int | Constraints = automatic,
        reserved_slots: int = 1,
        *,
        priority: Priority = "normal",
        leave_policy: LeavePolicy = "automatic",
        name: str | None = None,
    ) -> None:
        settings = _settings(n_or_constraints, reserved_slots, priority, leave_policy, name)
        self._pytbbobs = ArenaHandle(settings)

    @staticmethod
    def attach() -> "TaskArena":
        """A new handle to the arena that the calling thread is in."""
        return _attached_to(current_arena())

    def initialize(
        self,
        n_or_constraints: int | Constraints | None = None,
        reserved_slots: int | None = None,
        *,
        priority: Priority | None = None,
        leave_policy: LeavePolicy | None = None,
    ) -> None:
        """Initialises the arena now. Any settings given replace the constructor's."""
        _core.require_running()
        handle = self._pytbbobs
        with handle.lock:
            old = handle.settings
            new = _settings(
                old.constraints if n_or_constraints is None else n_or_constraints,
                old.reserved_slots if reserved_slots is None else reserved_slots,
                old.priority if priority is None else priority,
                old.leave_policy if leave_policy is None else leave_policy,
                old.name,
            )
            if new != old and handle.state is not None:
                raise RuntimeError(
                    "an active arena's settings cannot change: call terminate() first, or make "
                    "a new arena"
                )
            handle.settings = new
            activate(self)

    def terminate(self) -> None:
        """Lets go of the arena without waiting. Work and graphs that are in it carry on there."""
        self._pytbbobs.state = None

    def is_active(self) -> bool:
        """Whether the arena has been initialised, and not terminated since."""
        return self._pytbbobs.state is not None

    def max_concurrency(self) -> int:
        """The number of slots. Does not initialise the arena."""
        return self._pytbbobs.settings.concurrency

    @property
    def constraints(self) -> Constraints:
        """A copy of the arena's constraints."""
        return dataclasses.replace(self._pytbbobs.settings.constraints)

    @property
    def name(self) -> str | None:
        """The name that traces show."""
        return self._pytbbobs.settings.name

    def execute(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `fn` inside the arena, and returns its result or raises its exception.

        If every slot is taken, `fn` runs on another thread, with the caller's context variables.
        """
        state = self._pytbbobs.state or activate(self)
        return _core.execute(state.handle, fn, args, kwargs)

    def enqueue(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Has another thread call `fn` in the arena. An exception goes to sys.unraisablehook."""
        enqueue_in(activate(self), fn, args, kwargs)

    def wait_for(self, group: BaseTaskGroup) -> TaskGroupStatus:
        """As `group.wait()`, with the caller working in this arena."""
        if not isinstance(group, BaseTaskGroup):
            raise TypeError(f"group must be a TaskGroup, not {group!r}")
        return group._pytbbobs.wait(None, activate(self))

    @contextlib.contextmanager
    def parallel_phase(self, *, fast_leave: bool = False) -> Iterator[None]:
        """Hints that more work is coming, so that idle workers span for the `with` block.

        With `fast_leave`, they leave at once when it ends.
        """
        state = activate(self)
        state.start_phase()
        try:
            yield
        finally:
            state.end_phase(fast_leave)

    def __repr__(self) -> str:
        settings = self._pytbbobs.settings
        shown = [] if settings.name is None else [repr(settings.name)]
        fields = dataclasses.asdict(settings.constraints)
        fields["max_concurrency"] = settings.concurrency
        shown += [f"{name}={value}" for name, value in fields.items() if value != automatic]
        shown += [f"reserved_slots={settings.reserved_slots}"]
        shown += ["active" if self._pytbbobs.state else "inactive"]
        return f"<pytbbobs.TaskArena {' '.join(shown)}>"


def _warn_if_over_limit(settings: Settings) -> None:
    limit = _core.thread_limit()
    asked = settings.constraints.max_concurrency
    if asked > limit and asked - settings.reserved_slots >= limit:
        checks.warn(
            ConcurrencyWarning(
                f"the arena has {asked} slots but oneTBB's thread limit is {limit}: raise it "
                f"with GlobalControl(max_allowed_parallelism={asked})"
            )
        )


def warn_if_too_few_slots(name: str, wanted: int, arena: TaskArena) -> None:
    if wanted > arena.max_concurrency():
        checks.warn(
            ConcurrencyWarning(
                f"{name} is {wanted}, but the arena has {arena.max_concurrency()} slots: give "
                "the arena more, or leave out arena="
            )
        )


def activate(arena: TaskArena) -> ArenaState:
    handle = arena._pytbbobs
    if (state := handle.state) is not None:
        return state
    _core.require_running()
    with handle.lock:
        if (state := handle.state) is None:
            _warn_if_over_limit(handle.settings)
            state = handle.state = ArenaState(handle.settings, explicit=True)
            state.owner = weakref.ref(arena)
        return state


def _attached_to(state: ArenaState) -> TaskArena:
    arena = TaskArena.__new__(TaskArena)
    arena._pytbbobs = ArenaHandle(state.settings, state)
    return arena


def public_arena(state: ArenaState) -> TaskArena:
    """The user's own object for this arena, if it still stands for it."""
    arena: TaskArena | None = state.owner() if state.owner else None
    if arena is None or arena._pytbbobs.state is not state:
        arena = _attached_to(state)
        state.owner = weakref.ref(arena)
    return arena


def check_arena(arena: object) -> None:
    if arena is not None and not isinstance(arena, TaskArena):
        hint = ": pass TaskArena(constraints)" if isinstance(arena, Constraints) else ""
        raise TypeError(f"arena must be a TaskArena or None, not {arena!r}{hint}")


def state_or_current(arena: TaskArena | None) -> ArenaState:
    return current_arena() if arena is None else activate(arena)


def own_arena(
    threads: int,
    reserved_slots: int,
    name: str,
    constraints: Constraints | None = None,
    *,
    has_demand: bool = True,
) -> TaskArena:
    """An arena for an executor or pipeline, by default on the CPUs of the caller's arena."""
    if constraints is None:
        outer: ArenaState | None = _core.current_arena()
        constraints = outer.settings.constraints if outer else Constraints()
    constraints = dataclasses.replace(constraints, max_concurrency=threads)
    concurrency_of(constraints)
    # Where the thread limit has been raised for these workers, high priority keeps them ours.
    settings = Settings(
        constraints, threads, reserved_slots, "high" if has_demand else "normal", name=name
    )
    return public_arena(ArenaState(settings, explicit=False))


def _report_failure(fn: object, exception: BaseException) -> None:
    _core.report(exception, fn)


def enqueue_in(
    state: ArenaState, fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    checks.function("fn", fn)
    if len(args) == 1 and not kwargs and isinstance(args[0], BaseTaskGroup):
        raise TypeError(
            "enqueue(fn, group) would pass the group to fn and never wait for it: write "
            "TaskGroup(arena).enqueue(fn)"
        )
    task = _core.Group.create()
    # oneTBB lends no thread to an arena of several slots that are all reserved.
    if state.reserved_slots == state.concurrency > 1:
        task.use_helpers_while_busy(_core.UseHelpers.always)
    task.run(state, fn, args, kwargs, functools.partial(_report_failure, fn), True, False)


def create_numa_task_arenas(
    constraints: Constraints | None = None, reserved_slots: int = 0
) -> list[TaskArena]:
    """One uninitialised arena for each NUMA node, each with the other constraints given."""
    if constraints is None:
        constraints = Constraints()
    if not isinstance(constraints, Constraints):
        raise TypeError(f"constraints must be Constraints or None, not {constraints!r}")
    if constraints.numa_id != automatic:
        raise ValueError("numa_id must be automatic (-1) here, since each arena gets its own")
    # Without tbbbind the list is [-1]; asking for node 0 then gives the error that says so.
    return [
        TaskArena(dataclasses.replace(constraints, numa_id=max(node, 0)), reserved_slots)
        for node in _core.numa_nodes()
    ]
