"""Loads libtbb, and then the extension module."""

import ctypes
import importlib
import importlib.metadata
import os
from pathlib import Path

_SONAME = "libtbb.so.12"


def loaded_libraries(prefix: str) -> list[str]:
    """The paths of the shared libraries in this process whose file names start with `prefix`."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    paths = (line.split(maxsplit=5)[-1] for line in lines)
    return sorted({path for path in paths if os.path.basename(path).startswith(prefix)})


def _wheel_library() -> Path | None:
    """The tbb wheel puts libtbb under the environment's prefix, where no loader looks."""
    try:
        files = importlib.metadata.files("tbb") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = (Path(str(file.locate())).resolve() for file in files if file.name == _SONAME)
    return next((path for path in paths if path.exists()), None)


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
        ctypes.CDLL(str(ours))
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
