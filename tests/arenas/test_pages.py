"""tbb.memory on whatever machine this is. tests/numa has what needs several nodes."""

import array
import ctypes
import errno
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
from seccomp import refuse_numa_calls
from support import CPUS, own_process

import pytbbobs as tbb
from pytbbobs.memory import allocate, locate, move

PAGE = mmap.PAGESIZE
HERE = tbb.Constraints(cpus=CPUS[:1])
NODES = list(Path("/sys/devices/system/node").glob("node[0-9]*"))
NODE = next((int(node.name[4:]) for node in NODES if (node / f"cpu{CPUS[0]}").exists()), 0)


def written_pages(count):
    pages = np.frombuffer(allocate(count * PAGE, HERE), np.uint8).reshape(count, PAGE)
    pages[:] = 1
    return pages


@pytest.mark.parametrize("nbytes", [0, 1, PAGE + 1, np.int64(8)])
@pytest.mark.parametrize("make", [lambda: HERE, lambda: tbb.TaskArena(HERE)])
def test_allocate_gives_writable_zeros_that_take_no_memory_yet(nbytes, make):
    buffer = allocate(nbytes, make())
    assert locate(buffer) == {}
    values = np.frombuffer(buffer, np.uint8)
    del buffer
    assert values.tolist() == [0] * nbytes
    values += 1
    assert locate(values) == ({NODE: -(-nbytes // PAGE)} if nbytes else {})


def test_an_arena_is_not_initialised_for_it():
    arena = tbb.TaskArena()
    move(allocate(1, arena), arena)
    assert not arena.is_active()


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data,
        bytearray,
        lambda data: array.array("d", data),
        lambda data: (ctypes.c_int16 * 8 * (len(data) // 16)).from_buffer_copy(data),
        lambda data: np.frombuffer(data, np.int32).reshape(16, -1).T,
        lambda data: (block := mmap.mmap(-1, len(data)), block.write(data))[0],
    ],
)
def test_move_keeps_the_contents_of_any_buffer(make):
    buffer = make(os.urandom(10 * PAGE))
    contents = memoryview(buffer).tobytes()
    move(buffer, HERE)
    assert locate(buffer) in ({NODE: 10}, {NODE: 11})
    assert memoryview(buffer).tobytes() == contents


@pytest.mark.parametrize(
    ("view", "pages"),
    [
        (lambda a: a[1:3], 2),
        (lambda a: a.ravel()[PAGE - 1 : PAGE + 1], 2),
        (lambda a: a[::-1, ::-1][:3], 3),
        (lambda a: a.T, 4),
        (lambda a: a[::4], 1),
        (lambda a: a[1, 1, ...], 1),
        (lambda a: np.broadcast_to(a[0], (100, PAGE)), 1),
        (lambda a: a.view("datetime64[s]"), 4),
        (lambda a: a[:0], 0),
    ],
)
def test_a_view_counts_the_pages_that_it_touches(view, pages):
    part = view(written_pages(4))
    move(part, HERE)
    assert locate(part) == ({NODE: pages} if pages else {})


def test_a_buffer_that_takes_several_calls_is_counted_once():
    assert locate(written_pages(10_000)) == {NODE: 10_000}


def test_a_buffer_is_let_go_even_while_an_exception_is_held():
    buffer = bytearray(10)
    with pytest.raises(TypeError) as held:
        move(buffer, None)
    buffer.extend(bytes(10_000))
    assert held.traceback


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: allocate(-1, HERE), ValueError, "nbytes must be from 0"),
        (lambda: allocate(1.5, HERE), TypeError, "nbytes must be an integer"),
        (lambda: allocate(2**62, HERE), OSError, "Cannot allocate memory"),
        (lambda: allocate(1, 0), TypeError, "where must be a TaskArena or Constraints, not 0"),
        (lambda: allocate(1, tbb.Constraints(numa_id=999)), ValueError, "must be one of"),
        (lambda: move(b"", tbb.Constraints(os_numa_id=999)), ValueError, "must be one of"),
        (lambda: move([1], HERE), TypeError, "buffer protocol, not a list"),
        (lambda: locate("text"), TypeError, "buffer protocol, not a str"),
        (lambda: locate(np.ones((4, 4))[:, :2]), ValueError, "not contiguous"),
        (lambda: move(np.ones(4)[::2], HERE), ValueError, "not contiguous"),
        (lambda: locate((block := mmap.mmap(-1, 1), block.close())[0]), ValueError, "closed"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.skipif(len(NODES) > 1, reason="its subject is a machine with one node")
@own_process
def test_one_node_needs_no_numa_calls():
    for code in (errno.EPERM, errno.ENOSYS):
        refuse_numa_calls(code)
        buffer = allocate(3 * PAGE, HERE)
        buffer[0] = buffer[-1] = 1
        move(buffer, HERE)
        assert locate(buffer) == {NODE: 2}
