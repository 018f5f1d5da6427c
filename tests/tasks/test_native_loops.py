"""parallel_for, parallel_reduce and parallel_scan, with native bodies."""

import ctypes
import itertools
import operator
import os
import signal
import subprocess
import tempfile

import pytest
from support import in_thread, own_process

import pytbbobs as tbb
from pytbbobs import flow

SOURCE = """
#include <stdint.h>
typedef int64_t I;
int PyGILState_Check(void);
volatile I cells[1000], started;
#define EACH(i) for (I i = i##0; i < i##1; ++i)
void cell2(I i, I j) { cells[10 * i + j] += 1; }
void cell3(I i, I j, I k) { cells[100 * i + 10 * j + k] += 1; }
void tile2(I i0, I i1, I j0, I j1) { EACH(i) EACH(j) cell2(i, j); }
void tile3(I i0, I i1, I j0, I j1, I k0, I k1) { EACH(i) EACH(j) EACH(k) cell3(i, j, k); }
I add(I a, I b) { return a + b; }
I sum(I i0, I i1, I total) { EACH(i) total += i; return total; }
I volume(I i0, I i1, I j0, I j1, I k0, I k1, I v) { return v + (i1 - i0) * (j1 - j0) * (k1 - k0); }
double harmonic(I i, double total) { return total + 1.0 / i; }
double add_reals(double a, double b) { return a + b; }
I gil(I a, I b) { return b + PyGILState_Check(); }
I join_gil(I a, I b) { return a + b + PyGILState_Check(); }
I prefix(I i, I total, _Bool is_final) { if (is_final) cells[i] += total + i; return total + i; }
double prefixes(I i0, I i1, double t, I is_final) { EACH(i) t = prefix(i, t, is_final); return t; }
I start(I i, I total) { return started = 1; }
"""
INT, REAL = ctypes.c_int64, ctypes.c_double
SIGNATURES = {
    "cell2": [None, INT, INT], "cell3": [None, *[INT] * 3], "tile2": [None, *[INT] * 4],
    "tile3": [None, *[INT] * 6], "add": [INT] * 3, "sum": [INT] * 4, "volume": [INT] * 8,
    "harmonic": [REAL, INT, REAL], "add_reals": [REAL] * 3, "gil": [INT] * 3,
    "join_gil": [INT] * 3, "prefix": [INT, INT, INT, ctypes.c_bool],
    "prefixes": [REAL, INT, INT, REAL, INT], "start": [INT] * 3,
}  # fmt: skip
PARTITIONERS = ["auto", "simple", "static", tbb.AffinityPartitioner()]


class Bodies:
    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/bodies.so"]
            subprocess.run(command, input=SOURCE.encode(), check=True)
            library = ctypes.CDLL(f"{folder}/bodies.so")
        for name, (result, *arguments) in SIGNATURES.items():
            setattr(self, name, flow.native(ctypes.CFUNCTYPE(result, *arguments)((name, library))))
        self.cells, self.started = (
            (INT * 1000).in_dll(library, "cells"),
            INT.in_dll(library, "started"),
        )

    def take_cells(self):
        cells, self.cells[:] = self.cells[:], [0] * 1000
        return cells


@pytest.fixture(scope="module")
def c():
    return Bodies()


@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
def test_a_body_takes_each_index_or_the_bounds_of_a_tile(c, arena, partitioner):
    for body, space in [
        (c.cell2, (range(9, 0, -2), range(1, 10))),
        (c.cell3, (range(10), range(0, 10, 3), range(7, 2, -1))),
        (c.tile2, (range(2, 9), range(1, 10))),
        (c.tile3, (range(1, 10), range(3, 8), range(10))),
    ]:
        arena.execute(tbb.parallel_for, space, body, partitioner=partitioner)
        wanted = {int("".join(map(str, cell))) for cell in itertools.product(*space)}
        assert c.take_cells() == [cell in wanted for cell in range(1000)]


@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
def test_reductions_are_native_or_pythons(c, arena, partitioner):
    def reduce(indexes, body, reduction):
        return arena.execute(
            tbb.parallel_reduce, indexes, 0, body, reduction, 3, partitioner=partitioner
        )

    for reduction in (c.add, operator.add):
        assert reduce(range(-7, 9999), c.sum, reduction) == sum(range(-7, 9999))
        assert reduce(range(9999, 0, -7), c.add, reduction) == sum(range(9999, 0, -7))
        assert reduce((range(20), range(5, 9), range(30)), c.volume, reduction) == 2400
    assert reduce(range(9999), c.gil, c.join_gil) == 0


def test_a_deterministic_sum_has_the_same_bits_on_any_number_of_threads(c, threads):
    def harmonic(part):
        if len(part) > 100:
            return harmonic(part[: len(part) // 2]) + harmonic(part[len(part) // 2 :])
        return [*itertools.accumulate(1 / index for index in part)][-1]

    indexes = range(1, 50_000)
    sums = {
        tbb.TaskArena(slots).execute(
            tbb.parallel_reduce, indexes, 0, c.harmonic, join, 100, deterministic=True
        )
        for slots in (1, 2, 3, 8)
        for join in (c.add_reals, operator.add)
    }
    assert sums == {harmonic(indexes)}


def test_scans(c, arena):
    ways = [(c.prefix, c.add), (c.prefixes, c.add_reals), (c.prefix, operator.add)]
    for scan, combine in ways * 50:
        assert arena.execute(tbb.parallel_scan, range(1000), 0, scan, combine) == 499_500
        assert c.take_cells() == list(itertools.accumulate(range(1000)))


def test_numba_bodies_and_their_exceptions():
    import numba

    invert = flow.native(numba.cfunc("float64(int64, float64)")(lambda i, total: total + 1 / i))
    assert tbb.parallel_reduce(range(1, 3), 0, invert, operator.add) == 1.5
    with pytest.raises(ZeroDivisionError):
        tbb.parallel_reduce(range(2**60), 0, invert, operator.add)
    count = numba.cfunc("int64(int64, int64, boolean)")(lambda i, total, is_final: total + 1)
    assert tbb.parallel_scan(range(99), 0, flow.native(count), operator.add) == 99


def test_functions_that_do_not_suit_the_loop_are_named(c):
    one = range(4)
    for call, error, text in [
        (lambda: tbb.parallel_for(one, c.tile2), TypeError, "each of 1 ranges; it cannot be void"),
        (lambda: tbb.parallel_for((one, one[::2]), c.tile2), ValueError, "step of 1"),
        (lambda: tbb.parallel_reduce(one, 0, c.cell2, max), TypeError, "then a total"),
        (lambda: tbb.parallel_scan(one, 0, c.harmonic, max), TypeError, "then is_final"),
        (lambda: tbb.parallel_reduce(one, 0, c.sum, c.add_reals), TypeError, r"by int64\(int64"),
        (lambda: tbb.parallel_reduce(one, 0, max, c.add), TypeError, "of a native body"),
        (lambda: tbb.parallel_reduce(one, 0.5, c.sum, c.add), TypeError, "identity of"),
        (lambda: tbb.parallel_reduce(one, 2**63, c.sum, c.add), ValueError, "identity of"),
        (lambda: tbb.parallel_reduce(one, None, c.harmonic, max), TypeError, "identity of"),
        (lambda: tbb.parallel_reduce(range(2**62), 0, c.sum, max), OverflowError, "int64"),
        (
            lambda: tbb.parallel_reduce(one, 0, c.sum, lambda *_: "x", deterministic=True),
            TypeError,
            "integer",
        ),
    ]:
        with pytest.raises(error, match=text):
            call()


@own_process
def test_ctrl_c_ends_a_native_loop_on_whichever_thread_it_runs():
    def interrupt():
        while not c.started:
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGINT)

    c, endless = Bodies(), range(2**60)
    loops = [
        lambda: tbb.parallel_for(endless, c.start, partitioner="simple"),
        lambda: tbb.parallel_for((endless[: 2**40], endless[: 2**40]), c.start),
        lambda: tbb.parallel_reduce(endless, 0, c.start, c.add, partitioner="static"),
    ]
    with tbb.GlobalControl(4):
        for arena in (tbb.TaskArena(1), tbb.TaskArena(2), tbb.TaskArena(2, 0, dedicated=True)):
            for loop in loops:
                c.started.value = 0
                with pytest.raises(KeyboardInterrupt):
                    sender = in_thread(interrupt)
                    arena.execute(loop)
                sender()
