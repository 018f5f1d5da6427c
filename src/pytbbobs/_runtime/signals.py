"""Tells an exception that a signal handler raised from one of the code that it interrupted."""

import _signal  # type: ignore[import-not-found]  # `signal` would make an enum of each answer
import sys
from types import FrameType

_CO_VARARGS = 0x04


def _installed_code() -> list[object]:
    found = []
    for handler in filter(callable, map(_signal.getsignal, range(1, _signal.NSIG))):
        function = getattr(handler, "func", handler)  # of a partial
        found.append(getattr(function, "__code__", None))
    return found


def _has_a_handlers_arguments(frame: FrameType) -> bool:
    """A number and its own caller's frame. This finds one that has since been replaced."""
    code = frame.f_code
    has_varargs = bool(code.co_flags & _CO_VARARGS)
    if frame.f_back is None or (code.co_argcount < 2 and not has_varargs):
        return False
    variables = frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if has_varargs:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    pairs = zip(arguments, arguments[1:], strict=False)  # noqa: RUF007
    return any(type(first) is int and second is frame.f_back for first, second in pairs)


def _is_running(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running and running is not frame:
        running = running.f_back
    return running is not None


def came_from_handler(exception: BaseException) -> bool:
    installed, traceback = _installed_code(), exception.__traceback__
    # Reading a running frame's variables would keep their values alive.
    if traceback and _is_running(traceback.tb_frame):
        traceback = traceback.tb_next
    while traceback:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if any(code is frame.f_code for code in installed) or _has_a_handlers_arguments(frame):
            return True
    return False


def is_urgent(exception: object) -> bool:
    """Whether a block that is ending with this should leave stuck bodies behind.

    Ctrl-C is not urgent, since the user can press it again. A timeout's signal comes only once.
    """
    if not isinstance(exception, BaseException) or isinstance(exception, KeyboardInterrupt):
        return False
    return came_from_handler(exception)
