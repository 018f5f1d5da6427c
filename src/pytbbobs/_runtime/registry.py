"""The living graphs and arenas, so that a trace can name what it recorded."""

import weakref
from typing import Any, Protocol


class Described(Protocol):
    def _describe(self) -> dict[str, Any]: ...


_MOST_REMEMBERED = 10_000

_living: "weakref.WeakValueDictionary[int, Described]" = weakref.WeakValueDictionary()
_departed: list[dict[str, Any]] | None = None


def add(subject: Described) -> None:
    _living[id(subject)] = subject


def depart(subject: Described) -> None:
    departed = _departed
    if departed is not None and len(departed) < _MOST_REMEMBERED:
        departed.append(subject._describe())


def living() -> list[Described]:
    return [subject for reference in _living.valuerefs() if (subject := reference()) is not None]


def start_remembering() -> None:
    global _departed
    _departed = []


def stop_remembering() -> list[dict[str, Any]]:
    """Describes everything that has been alive since the start."""
    global _departed
    alive = living()
    departed, _departed = _departed or [], None
    return departed + [subject._describe() for subject in alive]
