"""The living graphs and arenas, so that a trace can name what it recorded."""

import collections
import weakref
from typing import Any, Protocol

from pytbbobs import _core
from pytbbobs._runtime import labels


class Described(Protocol):
    created_at: int

    def describe(self) -> dict[str, Any]: ...


_living: "weakref.WeakValueDictionary[int, Described]" = weakref.WeakValueDictionary()
_deleted: collections.deque[tuple[int, dict[str, Any]]] | None = None


def add(subject: Described) -> None:
    subject.created_at = _core.ticks()
    _living[id(subject)] = subject


def note_deleted(subject: Described) -> None:
    """Only what lived while events were kept is remembered, which bounds the memory."""
    if (deleted := _deleted) is None:
        return
    first, last = _core.complete_span()
    if getattr(subject, "created_at", last) < last:
        deleted.append((_core.ticks(), subject.describe()))
    while len(deleted) > 1 and deleted[0][0] < first:
        deleted.popleft()


def living() -> list[Described]:
    return [subject for reference in _living.valuerefs() if (subject := reference()) is not None]


def start_remembering() -> None:
    global _deleted
    _deleted, labels.tracing = collections.deque(), True


def stop_remembering() -> list[dict[str, Any]]:
    """Describes everything that has been alive since the start."""
    global _deleted
    alive = living()
    deleted, _deleted, labelled = _deleted, None, labels.describe()
    labels.end_tracing()
    described = [description for _, description in deleted.copy()] if deleted else []
    return described + [subject.describe() for subject in alive] + labelled
