"""Gets at the exception of a numba cfunc.

A cfunc's C entry point prints an exception and returns zero. It is a wrapper around a function in
numba's own calling convention, `status f(result*, exception**, arguments...)`, so we call that.
"""

import ctypes
import pickle
from typing import Any, NoReturn


class _ExceptionRecord(ctypes.Structure):
    """The start of `excinfo_t`, in numba.core.callconv."""

    _fields_ = (("pickled", ctypes.c_void_p), ("size", ctypes.c_int32))


def address_that_reports_errors(function: Any) -> int | None:
    if type(function).__module__ != "numba.core.ccallback":
        return None
    name = function.native_name.removeprefix("cfunc.")
    address: int = function._library.get_pointer_to_function(name)
    return address


def raise_error(address: int) -> NoReturn:
    if not address:
        raise RuntimeError("the numba cfunc raised an exception")
    record = _ExceptionRecord.from_address(address)
    kind, arguments, _ = pickle.loads(ctypes.string_at(record.pickled, record.size))
    # An argument that was known only at run time is a placeholder.
    known = [each for each in arguments or () if not type(each).__module__.startswith("llvmlite")]
    raise (kind or RuntimeError)(*known)
