"""What an arena needs to know of task groups, which are a layer above it."""

import enum
from typing import Protocol

from pytbbobs._arenas.state import ArenaState
from pytbbobs._runtime.publishing import public
from pytbbobs._runtime.subclassing import HasState


@public
class TaskGroupStatus(enum.StrEnum):
    """How a group's tasks ended, as `TaskGroup.wait` returns it.

    Attributes:
        complete: Every task ran.
        canceled: The group was cancelled, so some may have been skipped.
    """

    complete = "complete"
    canceled = "canceled"


class _Waitable(Protocol):
    def wait(self, timeout: float | None, preferred: ArenaState | None) -> TaskGroupStatus: ...


class BaseTaskGroup(HasState):
    _pytbbobs: _Waitable
