"""An initialised arena, shared by every object that uses it."""

import dataclasses
import threading
import weakref
from typing import Any

from pytbbobs import _core
from pytbbobs._arenas.constraints import ANYWHERE, Constraints, cpus_of, is_pinned, placement_of
from pytbbobs._runtime import registry

PRIORITIES = ("low", "normal", "high")

_this_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Settings:
    constraints: Constraints
    concurrency: int
    reserved_slots: int
    priority: str = "normal"
    leave_policy: str = "automatic"
    name: str | None = None


class ArenaState(_core.Arena):
    scheduler_started = False

    def __init__(self, settings: Settings | None, *, explicit: bool) -> None:
        """Without settings, the calling thread's implicit arena."""
        if settings is None:
            super().__init__()
            settings = Settings(Constraints(), self.concurrency, self.reserved_slots)
            self.cpus = cpus_of(ANYWHERE)
        else:
            placement = placement_of(settings.constraints)
            self.cpus = cpus_of(placement)
            super().__init__(
                *placement,
                settings.concurrency,
                settings.reserved_slots,
                PRIORITIES.index(settings.priority),
                settings.leave_policy == "fast",
                is_pinned(placement),
            )
        ArenaState.scheduler_started = True
        self.settings = settings
        self.explicit = explicit  # made by the user, not by oneTBB or by this library
        self.owner: weakref.ref[Any] | None = None  # the TaskArena that stands for it
        self.observers: dict[_core.Observer, object] = {}  # keeps their owners alive
        self.handle = self.publish()
        registry.add(self)

    def __del__(self) -> None:
        if hasattr(self, "handle") and _core and not _core.stopped():
            for observer in list(self.observers):
                observer.stop_entries()
            registry.note_deleted(self)

    def describe(self) -> dict[str, Any]:
        default_name = "implicit arena" if self.implicit else "arena"
        return {
            "type": "arena",
            "id": self.id,
            "name": self.settings.name or f"{default_name} {self.id}",
            "concurrency": self.concurrency,
            "reserved_slots": self.reserved_slots,
            "explicit": self.explicit,
            "thread_limit": _core.thread_limit(),
            "cpus": list(self.cpus),
        }


def current_arena() -> ArenaState:
    """The arena that this thread is in: its implicit one, if no other."""
    state: ArenaState | None = _core.current_arena()
    if state is None:
        state = _this_thread.implicit = ArenaState(None, explicit=False)
    return state


def current_explicit_arena() -> ArenaState | None:
    state: ArenaState | None = _core.current_arena()
    return state if state is not None and state.explicit else None


def forget_implicit_arena() -> None:
    _this_thread.implicit = None
