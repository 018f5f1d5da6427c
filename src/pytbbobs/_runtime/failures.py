"""The exceptions of one run of a graph or task group."""

import weakref

from pytbbobs import _core
from pytbbobs._runtime import process

_unseen: "weakref.WeakValueDictionary[int, Failures]" = weakref.WeakValueDictionary()


def add_note(exception: BaseException, note: str) -> None:
    """As BaseException.add_note, which a frozen dataclass refuses, but never twice."""
    notes = exception.__dict__.setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


class Failures:
    """Goes to sys.unraisablehook if nobody has looked by the time it is dropped."""

    def __init__(self, where: str) -> None:
        self.exceptions: list[BaseException] = []
        self.seen = False
        self._where = where

    def add(self, exception: BaseException) -> None:
        # Each raise lengthens the traceback, so every waiter starts from this one.
        self.__dict__.setdefault("_first", (exception, exception.__traceback__))
        self.exceptions.append(exception)
        _unseen[id(self)] = self

    def first(self) -> BaseException | None:
        if not self.exceptions:
            return None
        self.seen = True
        first: BaseException = self.__dict__["_first"][0]
        return first

    def raise_first(self) -> None:
        if (exception := self.first()) is not None:
            raise exception.with_traceback(self.__dict__["_first"][1])

    def report_if_unseen(self) -> None:
        if self.exceptions and not self.seen:
            self.seen = True
            for exception in self.exceptions:
                if isinstance(exception, Exception):
                    _core.report(exception, self._where)

    __del__ = report_if_unseen


def _report_all() -> None:
    for reference in _unseen.valuerefs():
        if failures := reference():
            failures.report_if_unseen()


process.before_exit.insert(0, _report_all)  # after the executors have finished
