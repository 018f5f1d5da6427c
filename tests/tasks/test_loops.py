"""parallel_for, parallel_reduce and parallel_scan, with Python bodies."""

import itertools
import math
import operator
import random
import threading

import pytest
from support import barrier, expect, in_thread

import pytbbobs as tbb

PARTITIONERS = ["auto", "simple", "static", tbb.AffinityPartitioner()]
SHAPES = [(1, 1, False), (4, 1, False), (2, 2, False), (3, 0, True), (1, 1, True)]


@pytest.fixture(params=SHAPES, ids=str)
def any_arena(request, threads):
    slots, reserved, dedicated = request.param
    yield (arena := tbb.TaskArena(slots, reserved, dedicated=dedicated))
    arena.terminate()


def parts_of(indexes, *args, **options):
    parts = []
    tbb.parallel_for(indexes, parts.append, *args, **options)
    return parts


def random_range(rng, longest):
    start, step = rng.randint(-50, 50), rng.choice([1, 1, 3, -2])
    return range(start, start + step * rng.randint(0, longest), step)


@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
def test_tiles_cover_the_space_once(any_arena, partitioner):
    rng = random.Random(1)
    for _ in range(25):
        space = tuple(random_range(rng, 12) for _ in range(rng.randint(1, 3)))
        grains = tuple(rng.randint(1, 5) for _ in space)
        tiles = any_arena.execute(parts_of, space, grains, partitioner=partitioner)
        assert all(type(tile) is tuple and all(tile) for tile in tiles)
        cells = [cell for tile in tiles for cell in itertools.product(*tile)]
        assert sorted(cells) == sorted(itertools.product(*space))


def test_simple_splits_down_to_the_grain_and_no_further(arena):
    tiles = arena.execute(
        parts_of, (range(100), range(64), range(3)), (10, 16, 3), partitioner="simple"
    )
    assert {tuple(map(len, tile)) for tile in tiles} == {(6, 16, 3), (7, 16, 3)}


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_static_gives_each_slot_an_even_share(threads, slots):
    parts = tbb.TaskArena(slots).execute(parts_of, range(120), partitioner="static")
    assert list(map(len, parts)) == [120 // slots] * slots


@pytest.mark.parametrize("indexes", [range(10**15), (range(10**7), range(10**5))])
@pytest.mark.parametrize("partitioner", ["auto", tbb.AffinityPartitioner()], ids=str)
def test_a_python_body_gets_a_bounded_number_of_parts(arena, indexes, partitioner):
    assert 16 * 4 <= len(arena.execute(parts_of, indexes, partitioner=partitioner)) <= 64 * 4


@pytest.mark.parametrize("dedicated", [False, True])
@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
def test_every_thread_of_the_arena_joins(threads, dedicated, partitioner):
    arena, meeting = tbb.TaskArena(4, dedicated=dedicated), barrier(4)
    for _ in range(5):
        arena.execute(tbb.parallel_for, range(4), lambda _: meeting.wait(), partitioner=partitioner)


def test_by_default_a_part_that_blocks_holds_up_no_other(arena):
    others, done = itertools.count(2), threading.Event()

    def body(part):
        if part[0] == 0:
            expect(done)
        elif next(others) == 64:
            done.set()

    arena.execute(tbb.parallel_for, range(64), body)


@pytest.mark.parametrize("partitioner", ["static", tbb.AffinityPartitioner()], ids=str)
def test_the_first_part_stays_with_the_caller(arena, partitioner):
    def body(part):
        assert part[0] != 0 or threading.current_thread() is threading.main_thread()

    for _ in range(50):
        arena.execute(tbb.parallel_for, range(64), body, partitioner=partitioner)


def test_one_affinity_partitioner_may_serve_several_loops_at_once(threads):
    shared, cells = tbb.AffinityPartitioner(), []

    def outer(rows):
        for row in rows:
            tbb.TaskArena(1 + row % 4).execute(
                tbb.parallel_for, range(20), cells.extend, partitioner=shared
            )

    tbb.TaskArena(3).execute(tbb.parallel_for, range(12), outer, partitioner=shared)
    assert sorted(cells) == sorted([*range(20)] * 12)


def yielding(fn):
    """Lets other threads steal, which a brief body that keeps the GIL would not."""
    return lambda *args: (threading.Event().wait(1e-5), fn(*args))[1]


@pytest.mark.parametrize("partitioner", PARTITIONERS, ids=str)
def test_a_reduction_need_not_commute(any_arena, partitioner):
    rng, body = random.Random(2), yielding(lambda part, value: value + tuple(part))
    for _ in range(6):
        indexes, grain = random_range(rng, 60), rng.randint(1, 6)
        total = any_arena.execute(
            tbb.parallel_reduce, indexes, (), body, operator.add, grain, partitioner=partitioner
        )
        assert total == tuple(indexes)


def test_reducing_over_tiles(arena):
    def volume(tile, value):
        return value + math.prod(map(len, tile))

    space = (range(30), range(0, 40, 2), range(7))
    assert arena.execute(tbb.parallel_reduce, space, 0, volume, operator.add) == 30 * 20 * 7


class Bag:
    def __init__(self):
        self.items = []

    def add(self, items):
        self.items += items
        return self


@pytest.mark.parametrize("deterministic", [False, True])
def test_totals_may_be_changed_in_place_and_the_identity_never_is(arena, deterministic):
    empty, add = Bag(), yielding(lambda part, bag: bag.add(part))
    total = arena.execute(
        tbb.parallel_reduce, range(50), empty, add, lambda a, b: a.add(b.items),
        deterministic=deterministic,
    )  # fmt: skip
    assert (total.items, empty.items) == (list(range(50)), [])


def test_an_empty_range_gives_the_identity_and_calls_nothing():
    sentinel, identity = object(), []
    assert tbb.parallel_reduce((range(5), range(0)), sentinel, pytest.fail, pytest.fail) is sentinel
    total = tbb.parallel_scan(range(3, 3), identity, pytest.fail, pytest.fail)
    assert total == [] and total is not identity


def test_a_deterministic_reduction_has_one_shape_on_any_number_of_threads(any_arena):
    def halves(part):
        middle = len(part) // 2
        return (part, None) if len(part) <= 3 else (halves(part[:middle]), halves(part[middle:]))

    def pair(*both):
        return both

    shape = any_arena.execute(
        tbb.parallel_reduce, range(77), None, yielding(pair), pair, 3, deterministic=True
    )
    assert shape == halves(range(77))


def test_a_static_deterministic_reduction_repeats_in_one_arena(arena):
    def run():
        return tbb.parallel_reduce(
            range(1000), 0, lambda part, _: part, lambda *both: both,
            partitioner="static", deterministic=True,
        )  # fmt: skip

    quarters = ((range(250), range(250, 500)), (range(500, 750), range(750, 1000)))
    assert {arena.execute(run) for _ in range(20)} == {quarters}


def test_a_scan_finishes_each_index_once_with_all_that_precede_it(any_arena):
    def scan(part, value, is_final):
        for index in part:
            value += [index]
            if is_final:
                finals.append((index, tuple(value)))
        return value

    rng = random.Random(3)
    for _ in range(10):
        indexes, finals = random_range(rng, 60), []
        total = any_arena.execute(
            tbb.parallel_scan, indexes, [], yielding(scan), operator.iadd, rng.randint(1, 4)
        )
        assert total == list(indexes)
        assert sorted(finals) == sorted((i, tuple(indexes[: n + 1])) for n, i in enumerate(indexes))


def test_a_scan_on_one_thread_makes_one_pass():
    calls = []

    def scan(part, value, is_final):
        calls.append((*part, value, is_final))
        return value + 1

    assert tbb.TaskArena(1).execute(tbb.parallel_scan, range(4), 0, scan, pytest.fail) == 4
    assert calls == [(index, index, True) for index in range(4)]


def test_a_scan_makes_a_second_pass_over_what_ran_early(arena):
    calls, meeting = [], barrier(2)

    def scan(part, value, is_final):
        calls.append((*part, value, is_final))
        if part[0] == 0 or not is_final:
            meeting.wait()
        return value + 1

    assert arena.execute(tbb.parallel_scan, range(3), 0, scan, operator.add) == 3
    assert sorted(calls) == [(0, 0, True), (1, 0, False), (1, 1, True), (2, 2, True)]


def test_loops_nest_deeply(any_arena):
    def leaves(depth):
        def body(part, value):
            return value + sum(leaves(depth - 1) if index else 1 for index in part)

        return tbb.parallel_reduce(range(2), 0, body, operator.add) if depth else 1

    assert any_arena.execute(leaves, 30) == 31


def test_a_failing_reduction_or_combine_is_raised(arena):
    with pytest.raises(ZeroDivisionError):
        arena.execute(tbb.parallel_reduce, range(9), 0, lambda *_: 0, divmod, deterministic=True)
    meeting = barrier(3)

    def scan(part, value, is_final):
        return 0 if part[0] == 3 else 0 * meeting.wait()

    with pytest.raises(ZeroDivisionError):
        arena.execute(tbb.parallel_scan, range(4), 0, scan, divmod)


def test_a_failure_ends_a_loop_that_could_never_finish(arena):
    with pytest.raises(ZeroDivisionError):
        in_thread(lambda: tbb.parallel_for(range(2**60), lambda _: 1 / 0, partitioner="simple"))()


async def coroutine(*_):
    pass


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: tbb.parallel_for((), len), TypeError, "one to three"),
        (lambda: tbb.parallel_for((range(1),) * 4, len), TypeError, "one to three"),
        (lambda: tbb.parallel_for((range(1), 5), len), TypeError, "takes a range"),
        (lambda: tbb.parallel_for((range(2**51), range(1)), len), OverflowError, "at most"),
        (lambda: tbb.parallel_for(range(1), len, (1, 1)), ValueError, "one for each"),
        (lambda: tbb.parallel_for((range(1),) * 2, len, (1, 0)), ValueError, "grainsize"),
        (lambda: tbb.parallel_for(range(1), len, 1.5), TypeError, "grainsize"),
        (lambda: tbb.parallel_for(range(1), len, partitioner="affinity"), ValueError, "Affinity"),
        (lambda: tbb.parallel_reduce(range(0), 0, max, None), TypeError, "reduction must be"),
        (lambda: tbb.parallel_reduce(range(1), 0, coroutine, max), TypeError, "async def"),
        (lambda: tbb.parallel_reduce(range(1), threading.Lock(), max, max), TypeError, "identity"),
        (lambda: tbb.parallel_scan((range(1),), 0, max, max), TypeError, "takes a range"),
        (lambda: tbb.parallel_scan(range(1), 0, max, 3), TypeError, "combine must be"),
        (
            lambda: tbb.parallel_reduce(
                range(1), 0, max, max, partitioner=tbb.AffinityPartitioner(), deterministic=True
            ),
            ValueError,
            "cannot be deterministic",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("identity", [None, {"seen": []}])
def test_a_scan_may_change_nested_totals_in_place(threads, identity):
    def scan(part, total, is_final):
        total = total or {"seen": []}
        if not is_final:
            visited_twice.set()
        elif part.start == 0:
            expect(visited_twice)
        for index in part:
            total["seen"].append(index)
            assert not is_final or total["seen"] == list(range(index + 1))
        return total

    def combine(left, right):
        if left and right:
            left["seen"] += right["seen"]
        return left or right

    visited_twice = threading.Event()
    total = tbb.TaskArena(4).execute(tbb.parallel_scan, range(256), identity, scan, combine)
    assert total == {"seen": list(range(256))}
