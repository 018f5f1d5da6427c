"""Raises KeyboardInterrupt at a chosen line of the library's own code."""

import contextlib
import inspect
import linecache
import os
import sys

import pytbbobs

PACKAGE = os.path.dirname(pytbbobs.__file__)


def is_in_finalizer(frame):
    """Python prints and loses an exception there, whatever we do."""
    while frame:
        code = frame.f_code
        if code.co_name == "__del__" or code.co_filename.endswith("weakref.py"):
            return True
        frame = frame.f_back
    return False


class Interrupter:
    """Counts the distinct lines that this thread reaches, and raises at one of them."""

    def __init__(self, is_target):
        self.is_target, self.where = is_target, None

    def on_call(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name == "<module>":
            return None
        if code.co_name == "<genexpr>" and code.co_flags & inspect.CO_GENERATOR:
            return None  # it may be closed by its finalizer
        if is_in_finalizer(frame):
            return None
        open_blocks = set()

        def on_line(frame, event, argument):
            line = frame.f_lineno
            if event != "line" or self.where:
                return on_line
            # The end of a block is reported on its `with` line, where no signal is looked for.
            if linecache.getline(code.co_filename, line).lstrip().startswith("with "):
                open_blocks.symmetric_difference_update({line})
                if line not in open_blocks:
                    return on_line
            if self.is_target(place := (code.co_filename, line)):
                self.where = place
                raise KeyboardInterrupt
            return on_line

        return on_line

    @contextlib.contextmanager
    def armed(self):
        sys.settrace(self.on_call)
        try:
            yield
        finally:
            sys.settrace(None)
