"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_file(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. Fails at once if it cannot."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "Not a writable regular file", os.fspath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    process = os.getpid()
    try:
        try:
            file = partial.open("x+b")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        with file:
            yield file
        partial.replace(target)
    except BaseException:
        if os.getpid() == process and os.path.lexists(partial):  # a forked child leaves it alone
            partial.unlink()
        raise
