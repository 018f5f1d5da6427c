"""Tells an exception that a signal handler raised from one of the code that it interrupted."""

from types import FrameType, TracebackType

_CO_VARARGS = 0x04


def _is_handler(frame: FrameType) -> bool:
    """A handler is given a number and its own caller's frame. It may since have been replaced."""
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


def _passes_through_handler(traceback: TracebackType | None) -> bool:
    while traceback and not _is_handler(traceback.tb_frame):
        traceback = traceback.tb_next
    return traceback is not None


def came_from_handler(exception: BaseException) -> bool:
    return _passes_through_handler(exception.__traceback__)


def is_urgent(exception: object) -> bool:
    """Whether a block that is ending with this should leave stuck bodies behind.

    Ctrl-C is not urgent, since the user can press it again. A timeout's signal comes only once.
    """
    if not isinstance(exception, BaseException) or isinstance(exception, KeyboardInterrupt):
        return False
    # The first frame is still running, and reading its variables would keep their values alive.
    traceback = exception.__traceback__
    return _passes_through_handler(traceback and traceback.tb_next)
