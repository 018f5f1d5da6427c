"""C functions as bodies."""

import ctypes
import re
import sys
from collections.abc import Callable
from typing import Any

from pytbbobs import _core
from pytbbobs._runtime.subclassing import HasState

_SUPPORTED = (
    "the supported signatures are R(int64), R(float64) and R(T*, int64), where R is int64, "
    "float64 or void and T is a number type or void, and void(int64, int64) for parallel_for"
)

# C types by their struct module code; "v" is void.
_CODES = {
    name: code
    for code, names in {
        "v": ["void"],
        "d": ["double"],
        "f": ["float"],
        "q": ["int64_t", "long", "long long", "ssize_t", "intptr_t", "npy_intp", "Py_ssize_t"],
        "Q": ["uint64_t", "unsigned long", "unsigned long long", "size_t"],
        "i": ["int32_t", "int"],
        "I": ["uint32_t", "unsigned int"],
        "h": ["int16_t", "short"],
        "H": ["uint16_t", "unsigned short"],
        "b": ["int8_t", "signed char"],
        "B": ["uint8_t", "unsigned char"],
        "c": ["char"],
    }.items()
    for name in names
}
# What a pointer accepts: buffer formats (none for any bytes), and the size of an element.
_POINTERS = {
    "v*": ("", 1), "c*": ("", 1), "B*": ("Bc", 1), "b*": ("b", 1), "h*": ("h", 2), "H*": ("H", 2),
    "i*": ("i", 4), "I*": ("I", 4), "q*": ("qln", 8), "Q*": ("QLN", 8), "f*": ("f", 4),
    "d*": ("d", 8),
}  # fmt: skip
_INTEGER, _REAL, _BUFFER, _BOUNDS = range(4)
_RETURNS = ("q", "d", "v")

# An address, the result's code, and the arguments' codes.
_Prototype = tuple[int, str, list[str]]


def _code_of_name(c_type: str) -> str:
    name = " ".join(word for word in re.findall(r"\w+", c_type) if word != "const")
    return _CODES.get(name, name) + "*" * c_type.count("*")


def _code_of_ctype(c_type: Any) -> str:
    code = getattr(c_type, "_type_", "v" if c_type is None else repr(c_type))
    if not isinstance(code, str):
        return _code_of_ctype(code) + "*"
    return {"l": "q", "L": "Q", "P": "v*", "z": "c*"}.get(code, code)


def _from_ctypes(function: Any) -> _Prototype:
    if function.argtypes is None:
        raise TypeError(f"set argtypes and restype on the ctypes function first; {_SUPPORTED}")
    if function._flags_ & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        raise TypeError("a PyDLL or PYFUNCTYPE function needs the GIL, so it cannot be native")
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    return address, _code_of_ctype(function.restype), list(map(_code_of_ctype, function.argtypes))


def _from_cffi(function: Any) -> _Prototype:
    import cffi

    ffi = cffi.FFI()
    kind = ffi.typeof(function)
    if kind.kind != "function" or kind.ellipsis:
        raise TypeError(f"{function!r} is not a plain function pointer; {_SUPPORTED}")
    arguments = [_code_of_name(argument.cname) for argument in kind.args]
    return int(ffi.cast("uintptr_t", function)), _code_of_name(kind.result.cname), arguments


def _from_scipy(function: Any) -> _Prototype:
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    address = pointer_of(tuple.__getitem__(function, 0), function.signature.encode())
    result, _, arguments = function.signature.partition("(")
    return address, _code_of_name(result), list(map(_code_of_name, arguments.split(",")))


def _prototype(function: Any) -> _Prototype:
    scipy = sys.modules.get("scipy")
    if scipy and isinstance(function, scipy.LowLevelCallable):
        return _from_scipy(function)
    if type(function).__module__ == "_cffi_backend":
        return _from_cffi(function)
    pointer = getattr(function, "ctypes", function)  # of a numba cfunc
    if isinstance(pointer, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return _from_ctypes(pointer)
    raise TypeError(
        "native() takes a numba cfunc, a ctypes or cffi function pointer, or a SciPy "
        f"LowLevelCallable, not {function!r}"
    )


class _CheckedFunction:
    """A C function whose signature is one that we can call."""

    def __init__(self, function: object) -> None:
        address, result, arguments = _prototype(function)
        if not address:
            raise ValueError("the function pointer is null")
        formats, item_size = "", 1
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
                names = {code: name for name, code in reversed(_CODES.items())}
                shown = [re.sub(r"^\w\b", lambda m: names.get(m[0], m[0]), c) for c in arguments]
                signature = f"{names.get(result, result)}({', '.join(shown)})"
                raise TypeError(f"{signature} cannot be a native body; {_SUPPORTED}")
        self._owner = function
        self._takes, self._returns_value = takes, result != "v"
        self._core = _core.NativeFunction(
            address, takes, _RETURNS.index(result), formats, item_size
        )

    def as_body(self, *, filters: bool = False) -> _core.NativeFunction:
        if self._takes == _BOUNDS:
            raise TypeError(f"void(int64, int64) is for parallel_for only; {_SUPPORTED}")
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
