"""Lets threadpoolctl, where it is installed, list and limit oneTBB's shared workers.

threadpoolctl ends a block by setting the number that it read at the start. Taken at its word, that
would leave a limit behind whenever the old number was only a default, or blocks overlap. So the
number that it reads remembers its block, and getting that number back ends the block.
"""

import contextlib
import itertools
import threading
import weakref
from typing import Any, NamedTuple

from pytbbobs import _core
from pytbbobs._arenas.limits import limits
from pytbbobs._runtime import checks


class _Limit(NamedTuple):
    serial: int
    threads: int | None


class _Block:
    def __init__(self) -> None:
        self.serial = next(_serials)
        self.unending_before = _unending


class _Reading(int):
    block: _Block

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


# threadpoolctl makes new controllers for each call, so the state is here.
_lock = threading.RLock()  # guards the next two
_open: dict["weakref.ref[_Block]", _Limit] = {}
_unending = _Limit(0, None)  # the latest limit whose block nobody can end any more
_serials = itertools.count(1)
_this_thread = threading.local()


def _collect_unending() -> None:
    global _unending
    for reference in [each for each in _open if each() is None]:
        _unending = max(_unending, _open.pop(reference), key=lambda limit: limit.serial)


def _read() -> _Reading:
    reading = _Reading(limits.thread_limit())
    with _lock:
        _collect_unending()
        reading.block = _Block()
    _this_thread.block = weakref.ref(reading.block)
    return reading


def _set(threads: int) -> None:
    global _unending
    with _lock:
        _collect_unending()
        latest = _this_thread.__dict__.pop("block", None)
        if isinstance(threads, _Reading):
            _open.pop(weakref.ref(threads.block), None)
            if _unending.serial > threads.block.serial:
                _unending = threads.block.unending_before
        else:
            limit = _Limit(next(_serials), checks.within("the thread limit", threads, 1, 2**63))
            if latest and latest():
                _open[latest] = limit
            else:
                _unending = limit
        in_force = max([_unending, *_open.values()], key=lambda limit: limit.serial)
        limits.set_threadpoolctl_limit(in_force.threads)


with contextlib.suppress(ImportError):
    from threadpoolctl import LibController, register

    class OneTBBController(LibController):  # type: ignore[misc]
        user_api = "tbb"
        internal_api = "onetbb"
        filename_prefixes = ("libtbb.so", "libtbb_debug.so")

        def get_num_threads(self) -> int:
            return 1 if _core.stopped() else _read()

        def set_num_threads(self, num_threads: int) -> None:
            if not _core.stopped():
                _set(num_threads)

        def get_version(self) -> str:
            return _core.runtime_version()

    register(OneTBBController)
