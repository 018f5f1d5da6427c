"""numba's tbb layer spawns a task as it starts, and waits for that when the process ends.

In an arena that has no thread left to run the task, the process would never end.
"""

import ctypes
import sys

from pytbbobs import _core


def start_outside_the_arena() -> None:
    """For when the layer has just been imported. numba's own call then finds it started."""
    if _core.in_arena_call() and not _core.stopped():
        address = sys.modules["numba.np.ufunc.tbbpool"].launch_threads
        threads = sys.modules["numba.core.config"].NUMBA_NUM_THREADS
        _core.call_in_scratch_arena(lambda: ctypes.CFUNCTYPE(None, ctypes.c_int)(address)(threads))
