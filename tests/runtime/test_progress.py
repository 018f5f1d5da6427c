"""Every wait finishes where oneTBB supplies no worker."""

import asyncio
import contextlib
import contextvars
import os
import sys
import threading

import pytest
from support import CPUS, PATIENCE, Gate, collect, expect, in_thread, mask, own_process

import pytbbobs as tbb
from pytbbobs import flow


def use_every_wait(arena):
    def start():
        g = flow.Graph(arena)
        source = flow.InputNode(g, range(50))
        results = collect(collect(source) >> flow.FunctionNode(g, 1, abs, policy="rejecting"))
        source.activate()
        group = tbb.TaskGroup(arena)
        group.run(results.try_put, 50)
        return g, group, results

    for started in (start, lambda: in_thread(start)()):
        for timeout in (None, PATIENCE):
            g, group, results = started()
            group.wait(timeout)
            g.wait_for_all(timeout)
            assert sorted(results.drain()) == list(range(51))
        g, group, results = started()
        asyncio.run(g.wait_async())
        assert g.stats()["abs"].calls == 50
        group.wait()
    assert list(tbb.Pipeline(iter(range(50)), arena).map(abs)) == list(range(50))
    with tbb.ArenaExecutor(1, arena=arena) as executor:
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.parametrize("shape", [None, (1, 1), (1, 0), (2, 2)])
@pytest.mark.parametrize("limit", [None, 1])
@own_process(cpus=CPUS[:1])
def test_on_one_cpu(shape, limit):
    with tbb.GlobalControl(limit) if limit else contextlib.nullcontext():
        use_every_wait(shape and tbb.TaskArena(*shape))
    assert mask() == set(CPUS)


@pytest.mark.parametrize("shape", [None, (1, 0), (2, 2)])
@own_process
def test_with_a_thread_limit_of_one(shape):
    with tbb.GlobalControl(1):
        use_every_wait(shape and tbb.TaskArena(*shape))
        assert tbb.GlobalControl.active_value("max_allowed_parallelism") == 1


def test_more_waiters_than_slots():
    g, gate = flow.Graph(tbb.TaskArena(1)), Gate()
    node = flow.FunctionNode(g, 0, gate)
    for number in range(20):
        node.try_put(number)
    waiters = [in_thread(g.wait_for_all, timeout) for timeout in [None, PATIENCE] * 4]
    expect(gate.entered)
    gate.open()
    assert [waiter() for waiter in waiters] == [None] * 8


@own_process
def test_a_caller_queued_at_a_full_arena_can_meet_its_own_call_inside_another_task():
    variable, main = contextvars.ContextVar("variable"), threading.get_ident()

    def attempt():
        """True if the caller was queued by the time that the slot came free."""
        arena, stayer, started = tbb.TaskArena(2, 2), Gate(), threading.Event()
        g, group, waiting = flow.Graph(arena), tbb.TaskGroup(arena), []

        def task():
            variable.set("task")
            waiting.append(True)
            g.wait_for_all()

        def leave_a_task_behind():
            group.run(task)
            started.set()
            while sys._current_frames()[main].f_code.co_name != "execute":
                os.sched_yield()

        def call():
            g.release_wait()
            return bool(waiting), variable.get()

        g.reserve_wait()
        stayed = in_thread(arena.execute, stayer)
        expect(stayer.entered)
        left = in_thread(arena.execute, leave_a_task_behind)
        expect(started)
        variable.set("caller")
        was_inside_the_task, seen = arena.execute(call)
        assert seen == "caller"
        arena.wait_for(group)
        stayer.open()
        stayed(), left()
        return was_inside_the_task

    while not attempt():
        pass
