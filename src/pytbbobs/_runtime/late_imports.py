"""Keeps other threads out of the library's lazy imports while free-threaded Python finalises.

Making a NamedTuple, a dataclass or an abstract class stops the world with the type lock held. If
finalising stops a daemon thread at that point, the main thread waits for the lock for ever.
"""

import importlib
import sys
import threading
import time

_SECONDS_TO_FINISH = 2


def _is_imported_lazily(name: str) -> bool:
    return name.partition(".")[0] in ("pytbbobs", "threadpoolctl", "cffi")


class _Refusal:
    def __init__(self) -> None:
        self._exiting_thread = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if _is_imported_lazily(name) and threading.get_ident() != self._exiting_thread:
            raise SystemExit("pytbbobs has shut down because the interpreter is exiting")


def _is_another_thread_importing() -> bool:
    """Only a module's lock covers the whole import, from the search on."""
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    return any(
        getattr(lock(), "owner", None) not in (None, threading.get_ident())
        for name, lock in locks.items()
        if _is_imported_lazily(name)
    )


def stop_on_other_threads() -> None:
    sys.meta_path.insert(0, _Refusal())
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    while _is_another_thread_importing() and time.monotonic() < deadline:
        time.sleep(0.001)
