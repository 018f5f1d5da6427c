"""The living graphs and arenas, so that a trace can name what it recorded."""

import weakref
from typing import Any, Protocol


class Described(Protocol):
    def describe(self) -> dict[str, Any]: ...


_MOST_REMEMBERED = 10_000

_living: "weakref.WeakValueDictionary[int, Described]" = weakref.WeakValueDictionary()
_deleted: list[dict[str, Any]] | None = None


def add(subject: Described) -> None:
    _living[id(subject)] = subject


def note_deleted(subject: Described) -> None:
    deleted = _deleted
    if deleted is not None and len(deleted) < _MOST_REMEMBERED:
        deleted.append(subject.describe())


def living() -> list[Described]:
    return [subject for reference in _living.valuerefs() if (subject := reference()) is not None]


def start_remembering() -> None:
    global _deleted
    _deleted = []


def stop_remembering() -> list[dict[str, Any]]:
    """Describes everything that has been alive since the start."""
    global _deleted
    alive = living()
    deleted, _deleted = _deleted or [], None
    return deleted + [subject.describe() for subject in alive]
