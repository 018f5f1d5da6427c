"""Loads libtbb, and then the extension module."""

import ctypes
import glob
import importlib
import os
import sys

_SONAME = "libtbb.so.12"


def _lines(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).splitlines()


def loaded_libraries(prefix: str) -> list[str]:
    """The paths of the shared libraries in this process whose file names start with `prefix`."""
    lines = _lines("/proc/self/maps")
    paths = (line.split(maxsplit=5)[-1] for line in lines)
    return sorted({path for path in paths if os.path.basename(path).startswith(prefix)})


def _wheel_library() -> str | None:
    """The tbb wheel puts libtbb under the environment's prefix, where no loader looks.

    Importing importlib.metadata for this would take longer than all the rest of our import.
    """
    for folder in sys.path:
        for record in glob.iglob("tbb-[0-9]*.dist-info/RECORD", root_dir=folder or "."):
            for line in _lines(os.path.join(folder, record)):
                path = os.path.join(folder, line.rsplit(",", 2)[0])
                if os.path.basename(path) == _SONAME and os.path.exists(path):
                    return os.path.realpath(path)
    return None


def _refuse_subinterpreter() -> None:
    def interpreter(function: str) -> object:
        return ctypes.PYFUNCTYPE(ctypes.c_void_p)((function, ctypes.pythonapi))()

    if interpreter("PyInterpreterState_Get") != interpreter("PyInterpreterState_Main"):
        raise ImportError(
            "pytbbobs cannot be imported in a subinterpreter, because oneTBB's threads belong to "
            "the whole process: import it in the main interpreter"
        )


def _load() -> None:
    _refuse_subinterpreter()
    already_loaded = loaded_libraries(_SONAME)
    ours = _wheel_library()
    # A second copy would be a second scheduler.
    if ours and not already_loaded:
        ctypes.CDLL(ours)
    try:
        importlib.import_module("pytbbobs._core")
    except ImportError as error:
        if error.path is None or "tbb" not in str(error).replace("pytbbobs", ""):
            raise
        if already_loaded:
            raise ImportError(
                f"an older oneTBB is already loaded in this process, {already_loaded[0]}, in place "
                f"of {ours or 'the one that pytbbobs was built against'}: import pytbbobs before "
                "the package that loads it, or upgrade that copy"
            ) from error
        raise ImportError(
            f"pytbbobs found no {_SONAME} as new as the one it was built against. Run "
            "`pip install -U 'tbb<2024'` in this environment. `pip install --target` discards that "
            "package's libraries, so use a virtual environment, or name a folder that has them "
            "in LD_LIBRARY_PATH"
        ) from error


_load()
