"""Lets threadpoolctl, where it is installed, list and limit oneTBB."""

import contextlib

from pytbbobs import _core
from pytbbobs._arenas.control import GlobalControl, hard_limit

# threadpoolctl makes new controllers for each call, so the state is here.
_control: GlobalControl | None = None


def _set_limit(threads: int) -> None:
    global _control
    if _control:
        _control.close()
    # threadpoolctl undoes a limit by setting the old value, which must not leave a control behind.
    _control = (
        None if threads == _core.thread_limit() else GlobalControl(min(threads, hard_limit()))
    )


with contextlib.suppress(ImportError):
    from threadpoolctl import LibController, register

    class OneTBBController(LibController):  # type: ignore[misc]
        user_api = "tbb"
        internal_api = "onetbb"
        filename_prefixes = ("libtbb.so", "libtbb_debug.so")

        def get_num_threads(self) -> int:
            return 1 if _core.stopped() else _core.thread_limit()

        def set_num_threads(self, num_threads: int) -> None:
            if not _core.stopped():
                _set_limit(num_threads)

        def get_version(self) -> str:
            return _core.runtime_version()

    register(OneTBBController)
