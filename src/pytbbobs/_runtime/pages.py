"""The pages of memory that a buffer occupies."""

import contextlib
import mmap
from collections.abc import Iterator

from pytbbobs import _core

# Each system call gets no more than this, so that Ctrl-C is answered between them.
_STEP = 32 * 2**20


@contextlib.contextmanager
def pages_of(buffer: object) -> Iterator[range]:
    """The address of each page that holds any of it. It cannot be resized or closed meanwhile."""
    try:
        exported = _core.ExportedBuffer(buffer)
    except TypeError:
        raise TypeError(
            "buffer must be a NumPy array, bytearray, mmap or other object with the buffer "
            f"protocol, not a {type(buffer).__name__}"
        ) from None
    try:
        yield _pages(exported)
    finally:
        exported.release()


def _pages(exported: _core.ExportedBuffer) -> range:
    if not exported.nbytes():
        return range(0)
    start, size = exported.address(), exported.itemsize()
    for length, stride in sorted(exported.axes(), key=lambda axis: abs(axis[1])):
        if length > 1 and abs(stride) > size:
            raise ValueError(
                "buffer is not contiguous, so its pages also hold other data: pass the array "
                "that it is a view of, or a slice without gaps"
            )
        start += min(stride, 0) * (length - 1)
        size += abs(stride) * (length - 1)
    stop = start + size
    return range(start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE, mmap.PAGESIZE)


def in_steps(pages: range) -> Iterator[tuple[int, int]]:
    """The start and stop of each part. They meet where no huge page is cut."""
    for boundary in range(pages.start - pages.start % _STEP, pages.stop, _STEP):
        yield max(boundary, pages.start), min(boundary + _STEP, pages.stop)
