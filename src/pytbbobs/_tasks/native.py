"""C functions as bodies."""

from collections.abc import Callable

from pytbbobs import _core
from pytbbobs._runtime.subclassing import HasState
from pytbbobs._tasks import numba_errors
from pytbbobs._tasks.prototypes import SUPPORTED, prototype_of, spell

# What a pointer accepts: buffer formats (none for any bytes), and the size of an element.
_POINTERS = {
    "v*": ("", 1), "c*": ("", 1), "B*": ("Bc", 1), "b*": ("b", 1), "h*": ("h", 2), "H*": ("H", 2),
    "i*": ("i", 4), "I*": ("I", 4), "q*": ("qln", 8), "Q*": ("QLN", 8), "f*": ("f", 4),
    "d*": ("d", 8),
}  # fmt: skip
_INTEGER, _REAL, _BUFFER, _BOUNDS = range(4)
_RETURNS = ("q", "d", "v")


class _CheckedFunction:
    """A C function whose signature is one that we can call."""

    def __init__(self, function: object) -> None:
        address, result, arguments = prototype_of(function)
        if not address:
            raise ValueError("the function pointer is null")
        formats, item_size = "", 1
        writes = result == "v" or any(code.endswith("!") for code in arguments)
        arguments = [code.rstrip("!") for code in arguments]
        match arguments:
            case ["q"] if result in _RETURNS:
                takes = _INTEGER
            case ["d"] if result in _RETURNS:
                takes = _REAL
            case [pointer, "q" | "Q"] if result in _RETURNS and pointer in _POINTERS:
                takes = _BUFFER
                formats, item_size = _POINTERS[pointer]
            case ["q", "q"] if result == "v":
                takes = _BOUNDS
            case _:
                signature = f"{spell(result)}({', '.join(map(spell, arguments))})"
                raise TypeError(f"{signature} cannot be a native body; {SUPPORTED}")
        self._owner = function
        self._takes, self._returns_value = takes, result != "v"
        inner = numba_errors.address_that_reports_errors(function)
        raise_error = numba_errors.raise_error if inner else None
        self._core = _core.NativeFunction(
            inner or address, takes, _RETURNS.index(result), formats, item_size, writes, raise_error
        )

    def as_body(self, *, filters: bool = False) -> _core.NativeFunction:
        if self._takes == _BOUNDS:
            raise TypeError(f"void(int64, int64) is for parallel_for only; {SUPPORTED}")
        if filters and not self._returns_value:
            raise TypeError("a native filter must return int64 or float64, zero to discard")
        return self._core

    def over(self, indexes: range) -> Callable[[int, int], None]:
        if self._takes not in (_INTEGER, _BOUNDS):
            raise TypeError(
                "a native body of parallel_for takes an int64 index, or an int64 begin and end"
            )
        if self._takes == _BOUNDS and indexes.step != 1:
            raise ValueError(f"a body that takes begin and end needs a step of 1, not {indexes}")
        if not fits_int64(indexes):
            raise OverflowError(f"{indexes} does not fit in int64")
        return lambda begin, end: self._core.run_indexes(indexes[begin], indexes.step, end - begin)


class Native(HasState):
    """A C function that runs as a body without the GIL. Made by `flow.native`."""

    def __init__(self, function: object) -> None:
        self._pytbbobs = _CheckedFunction(function)
        self.__name__: str = getattr(function, "__name__", "native")

    def __repr__(self) -> str:
        return f"<pytbbobs.flow.Native {self.__name__}>"


def fits_int64(numbers: range) -> bool:
    return all(abs(bound) < 2**62 for bound in (numbers.start, numbers.stop, numbers.step))


def native(function: object) -> Native:
    """Makes a body of a numba cfunc, a ctypes or cffi function pointer, or a LowLevelCallable.

    It takes an int64, a float64, or a pointer and a number of elements, and returns an int64,
    a float64 or nothing. One that returns nothing passes its message on. `function` is kept alive.
    """
    return function if isinstance(function, Native) else Native(function)
