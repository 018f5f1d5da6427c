"""Waiting, failing, cancelling and resetting, and every way to get those wrong."""

import asyncio
import contextvars
import dataclasses
import gc
import itertools
import threading
import traceback

import pytest
from support import (
    PATIENCE,
    Gate,
    barrier,
    collect,
    expect,
    in_thread,
    on_worker,
    own_process,
    unraisable,
)

import pytbbobs as tbb
from pytbbobs import flow

variable = contextvars.ContextVar("variable", default="unset")


def invert(number):
    return 1 / number


def test_a_failure_reaches_every_waiter_with_its_traceback_and_node(g):
    gate = Gate()
    node = flow.FunctionNode(g, flow.serial, lambda n: invert(gate(n)), name="divide")
    node.try_put(0)

    def wait():
        with pytest.raises(ZeroDivisionError) as caught:
            g.wait_for_all()
        return caught.value

    waiters = [in_thread(wait) for _ in range(6)]
    gate.open()
    error = wait()
    assert all(waiter() is error for waiter in waiters)
    assert g.errors == [error] and g.is_cancelled() and g.exception_thrown()
    assert error.__notes__ == ["in node 'divide'"]
    assert traceback.extract_tb(error.__traceback__)[-1].name == "invert"


def test_all_failures_are_kept(g):
    meeting = barrier(3)
    node = flow.FunctionNode(g, 3, lambda _: invert(meeting.wait() * 0))
    with pytest.raises(ZeroDivisionError), g:
        for _ in range(3):
            node.try_put(None)
    assert len(g.errors) == g.stats()["function"].failures == 3


def test_awkward_exceptions_arrive_too(g):
    @dataclasses.dataclass(eq=False)
    class Falsy(Exception):
        def __bool__(self):
            return False

    def throw(exception):
        raise exception

    node = flow.FunctionNode(g, 1, throw)
    collect(node.errors)
    for exception in (SystemExit(3), KeyboardInterrupt()):
        node.try_put(exception)
        with pytest.raises(type(exception)):
            g.wait_for_all()
        g.reset()
    g.reset(clear_edges=True)
    node.try_put(Falsy())
    with pytest.raises(Falsy):
        g.wait_for_all()


def test_an_errors_edge_keeps_the_graph_going(g):
    source = flow.InputNode(g, (1 // n for n in (1, 2, 0)))
    node = source >> flow.FunctionNode(g, flow.serial, invert)
    results, failures, source_failures = collect(node), collect(node.errors), collect(source.errors)
    source.activate()
    g.wait_for_all()
    [failure] = failures.drain()
    assert (failure.message, type(failure.exception), failure.node) == (0, ZeroDivisionError, node)
    assert (results.drain(), g.errors, len(source_failures.drain())) == ([1], [], 1)


def test_after_a_failure_try_put_raises_until_reset(g):
    node = flow.FunctionNode(g, flow.serial, invert)
    results = collect(node)
    with pytest.raises(ZeroDivisionError), g:
        while True:
            node.try_put(0)
    with pytest.raises(flow.GraphStateError, match=r"reset\(\)") as caught:
        node.try_put(1)
    assert caught.value.__cause__ is g.errors[0]
    g.reset()
    node.try_put(2)
    g.wait_for_all()
    assert (results.drain(), g.errors, g.is_cancelled()) == ([0.5], [], False)


def test_cancel_skips_waiting_bodies_and_running_ones_can_see_it(g):
    gate, seen = Gate(), []
    node = flow.FunctionNode(
        g, 1, lambda _: seen.append((gate(), g.is_cancelled(), node.try_put(0)))
    )
    for number in range(5):
        node.try_put(number)
    expect(gate.entered)
    g.cancel()
    gate.open()
    g.wait_for_all()
    assert seen == [(None, True, False)] and not g.exception_thrown()


def test_an_exception_in_a_with_block_cancels(g):
    source = flow.InputNode(g, itertools.count())
    source >> flow.FunctionNode(g, 0, abs)
    with pytest.raises(KeyError), g:
        source.activate()
        raise KeyError
    assert g.is_cancelled()


def test_reset_empties_nodes_and_keeps_edges_unless_told(g):
    source, limiter = flow.InputNode(g, "abc"), flow.LimiterNode(g, 2)
    results = collect(source >> limiter)
    for _ in range(2):
        source.activate()
        with pytest.warns(flow.StalledWarning, match="limiter"):
            g.wait_for_all()
        assert results.try_get() == "a"
        g.reset()
        with pytest.warns(flow.StalledWarning, match="never activated"):
            g.wait_for_all()
        assert results.drain() == []
    g.reset(clear_edges=True)
    source >> results
    source.activate()
    g.wait_for_all()
    assert results.drain() == list("abc") and not limiter.try_put(1)


def test_a_reservation_outlasts_reset_but_not_cancel(g):
    g.reserve_wait()
    g.reset()
    with pytest.raises(TimeoutError):
        g.wait_for_all(timeout=0.01)
    waiter = in_thread(g.wait_for_all)
    g.cancel()
    waiter()
    g.reset()
    g.wait_for_all()
    g.release_wait()  # the voided one
    with pytest.raises(flow.GraphStateError, match="reserve_wait"):
        g.release_wait()


def test_a_gateway_from_before_a_cancellation_does_nothing(g):
    node = flow.AsyncNode(g, 1, lambda _, gateway: None)
    results, old = collect(node), node.gateway()
    old.reserve_wait()
    with pytest.raises(flow.GraphStateError, match="still running"):
        g.reset()
    g.cancel()
    g.reset()
    assert not old.try_put(1)
    old.release_wait()
    old.reserve_wait()
    g.wait_for_all()
    assert results.drain() == []


@own_process
def test_reset_while_running_is_refused_and_loses_nothing():
    g = flow.Graph(tbb.TaskArena(1))
    node = flow.FunctionNode(g, flow.serial, abs)
    results = collect(node)
    for number in range(10):
        node.try_put(number)
    for arena in (None, tbb.TaskArena(1)):
        with pytest.raises(flow.GraphStateError, match="wait_for_all"):
            g.reset(arena)
    g.wait_for_all()
    assert results.drain() == list(range(10))
    node.try_put(1)
    g.cancel()
    g.reset(tbb.TaskArena(1))
    node.try_put(2)
    g.wait_for_all()
    assert results.drain() == [2]


@own_process
def test_a_body_cannot_wait_for_or_reset_its_own_graph_but_may_another():
    g, other = flow.Graph(), flow.Graph()
    node, inner = flow.FunctionNode(g, 1, lambda call: call()), flow.FunctionNode(other, 1, abs)
    failures, results = collect(node.errors), collect(inner)
    for call in (
        g.wait_for_all,
        lambda: g.wait_for_all(1),
        lambda: tbb.TaskArena(1).execute(g.wait_for_all),
        g.reset,
        lambda: (inner.try_put(-1), other.wait_for_all()),
    ):
        node.try_put(call)
    g.wait_for_all()
    assert ["own bodies" in str(failure.exception) for failure in failures.drain()] == [True] * 4
    assert results.drain() == [1]


@own_process
def test_edges_that_would_hang_or_mislead_are_refused():
    g = flow.Graph()
    a, b, queue = flow.BroadcastNode(g), flow.BroadcastNode(g), flow.QueueNode(g)
    join, constant = flow.JoinNode(g, 2, "reserving"), flow.OverwriteNode(g)
    a >> b >> queue
    constant >> join.inputs[0]
    for source, target, message in [
        (a, flow.QueueNode(flow.Graph()), "different graphs"),
        (a, b, "already an edge"),
        (b, a, "cycle"),
        (queue, a, "cycle"),
        (a, a, "cycle"),
        (constant, join.inputs[1], "for ever"),
        (flow.LimiterNode(g, 1), join.inputs[1], "QueueNode"),
    ]:
        with pytest.raises(ValueError, match=message):
            flow.make_edge(source, target)
    with pytest.raises(ValueError, match="no edge"):
        flow.remove_edge(b, a)
    with pytest.raises(TypeError, match="no inputs"):
        a >> flow.InputNode(g, [])
    a.try_put(1)
    g.wait_for_all()
    assert queue.drain() == [1]


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda g: flow.FunctionNode(g, -1, abs), ValueError, "concurrency"),
        (lambda g: flow.FunctionNode(g, abs, 1), TypeError, "concurrency"),
        (lambda g: flow.FunctionNode(g, 1, 3), TypeError, "body must be callable"),
        (lambda g: flow.FunctionNode(g, 1, abs, policy="lazy"), ValueError, "queueing"),
        (lambda g: flow.FunctionNode(None, 1, abs), TypeError, "Graph"),
        (lambda g: flow.InputNode(g, lambda: 1), TypeError, "iterable"),
        (lambda g: flow.LimiterNode(g, -1), ValueError, "threshold"),
        (lambda g: flow.JoinNode(g, 2, key=[abs]), ValueError, "each of the 2"),
        (lambda g: flow.JoinNode(g, 2, "reserving", abs), ValueError, "no key"),
        (lambda g: flow.QueueNode(g, name=3), TypeError, "name"),
        (lambda g: g.wait_for_all(-1), ValueError, "timeout"),
        (lambda g: g.reset(True), TypeError, "arena"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_trace(g, make, kind, message):
    with pytest.raises(kind, match=message):
        make(g)
    assert "nodes=0" in repr(g)


def test_a_drop_is_counted_and_warned_of_once(g):
    gate, fork = Gate(), flow.BroadcastNode(g, name="fork")
    fork >> flow.FunctionNode(g, 1, gate, policy="rejecting", name="slow")
    with pytest.warns(flow.DroppedMessageWarning, match="'fork'.*'slow'.*QueueNode") as caught:
        assert all(map(fork.try_put, range(4)))
        gate.open()
        g.wait_for_all()
    stats = g.stats()
    assert (len(caught), stats["fork"].dropped, stats["slow"].dropped) == (1, 3, 0)


def test_a_failure_that_nobody_waited_for_is_unraisable():
    arena = tbb.TaskArena(1)
    with unraisable() as seen:
        flow.FunctionNode(flow.Graph(arena), 1, invert).try_put(0)
        with flow.Graph(arena) as later:  # its wait runs the other graph's body too
            later.reserve_wait()
            arena.enqueue(later.release_wait)
        while seen.empty():
            gc.collect()
        assert isinstance(seen.get(), ZeroDivisionError)


@own_process
def test_thousands_of_live_graphs_share_one_arena():
    arena, done = tbb.TaskArena(1, 0), []
    nodes = [flow.FunctionNode(flow.Graph(arena), 1, done.append) for _ in range(4095)]
    assert on_worker(arena, lambda: True)
    nodes += [flow.FunctionNode(flow.Graph(arena), 1, done.append) for _ in range(1000)]
    for node in nodes:
        node.try_put(1)
    for node in nodes:
        node.graph.wait_for_all()
    assert len(done) == 5095


def test_a_graph_first_fed_from_a_task_is_not_cancelled_with_it(g, arena):
    gate = Gate()
    node = flow.FunctionNode(g, 1, gate)
    results = collect(node)
    with tbb.TaskGroup(arena) as group:
        group.run(lambda: (node.try_put(1), node.try_put(2), group.cancel(), gate.open()))
    g.wait_for_all()
    assert results.drain() == [1, 2]


def test_a_timed_wait_runs_no_body_and_leaves_the_graph_running():
    g, gate = flow.Graph(tbb.TaskArena(1)), Gate()
    node = flow.FunctionNode(g, 1, lambda _: gate(threading.get_ident()))
    results = collect(node)
    node.try_put(None)
    with pytest.raises(TimeoutError):
        g.wait_for_all(timeout=0.01)
    gate.open()
    g.wait_for_all(timeout=PATIENCE)
    assert results.try_get() not in (flow.EMPTY, threading.get_ident())


def test_a_timed_wait_that_holds_the_only_slot_raises():
    arena = tbb.TaskArena(1, 0)
    g = flow.Graph(arena)
    node = flow.FunctionNode(g, 1, abs)
    with pytest.raises(RuntimeError, match="another slot"):
        arena.execute(lambda: (node.try_put(1), g.wait_for_all(PATIENCE)))
    g.wait_for_all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 0), (2, 1)])
def test_an_endless_graph_does_not_starve_another(threads, shape):
    arena = tbb.TaskArena(*shape)
    finite, endless = flow.Graph(arena), flow.Graph(arena)
    node, source = flow.FunctionNode(finite, 1, abs), flow.InputNode(endless, itertools.count())
    source >> flow.FunctionNode(endless, 0, abs)
    arena.execute(lambda: (node.try_put(1), source.activate()))
    finite.wait_for_all()
    endless.cancel()
    endless.wait_for_all()
    assert finite.stats()["abs"].calls == 1


def test_bodies_that_wait_do_not_nest_without_limit(g):
    def body(number):
        inner = flow.Graph()
        inner.reserve_wait()
        helper.enqueue(inner.release_wait)
        inner.wait_for_all()

    helper, node = tbb.TaskArena(1, 0), flow.FunctionNode(g, flow.unlimited, body)
    for number in range(1500):
        node.try_put(number)
    g.wait_for_all()
    assert g.stats()["body"].calls == 1500


def test_bodies_see_their_builders_context_and_cannot_change_it(g):
    def build(value):
        variable.set(value)
        return flow.FunctionNode(g, 1, lambda seen: [*seen, variable.get(), variable.set(0)][:-1])

    first, second = (contextvars.Context().run(build, value) for value in "ab")
    results = collect(first >> second)
    for _ in range(3):
        first.try_put([])
    g.wait_for_all()
    assert results.drain() == [["a", "b"]] * 3


def test_wait_async_leaves_the_loop_responsive_and_raises_failures():
    async def main():
        g, gate = flow.Graph(tbb.TaskArena(1)), Gate()
        flow.FunctionNode(g, 1, lambda n: invert(gate(n))).try_put(0)
        asyncio.get_running_loop().call_soon(gate.open)
        with pytest.raises(ZeroDivisionError):
            await g.wait_async()

    asyncio.run(main())


def test_cancelling_wait_async_cancels_the_graph(g):
    async def main():
        source = flow.InputNode(g, itertools.count())
        source >> flow.FunctionNode(g, 0, abs)
        source.activate()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(g.wait_async(), 0.01)
        assert g.is_cancelled()
        await g.wait_async()

    asyncio.run(main())


def test_a_context_variable_set_to_an_equal_value_does_not_reach_the_next_body():
    def build():
        variable.set(1)
        return flow.FunctionNode(g, 1, lambda _: (variable.get(), variable.set(True))[0])

    g = flow.Graph(tbb.TaskArena(1))
    node = contextvars.Context().run(build)
    results = collect(node)
    for _ in range(3):
        node.try_put(None)
    g.wait_for_all()
    assert repr(results.drain()) == "[1, 1, 1]"


def test_a_buffer_cannot_feed_a_reserving_join_twice_nor_limiters_follow_without_end(g):
    queue, join = flow.QueueNode(g), flow.JoinNode(g, 2, "reserving")
    queue >> join.inputs[0]
    with pytest.raises(ValueError, match="a buffer of its own"):
        queue >> join.inputs[1]
    first = last = flow.LimiterNode(g, 1)
    for _ in range(499):
        last = last >> flow.LimiterNode(g, 1)
    with pytest.raises(ValueError, match="at most 500"):
        flow.OverwriteNode(g) >> first
    results = collect(last)
    assert on_worker(g.arena, lambda: first.try_put(1))
    g.wait_for_all()
    assert results.drain() == [1]
