"""Shared arenas take turns at a worker when there are too few to go round."""

import contextlib
import itertools
import threading
import time

import pytest
from support import Peak, barrier, expect, on_worker, own_process

import pytbbobs as tbb
from pytbbobs import flow


def pause(message):
    time.sleep(0.0005)
    return message


def busy_graph(arena, body=pause):
    g, running = flow.Graph(arena), threading.Event()
    node = flow.FunctionNode(g, flow.unlimited, lambda message: running.set() or body(message))
    node >> node
    for number in range(8):
        node.try_put(number)
    expect(running)
    return g


@contextlib.contextmanager
def one_worker_busy_with(work):
    with tbb.GlobalControl(2):
        arena, running, done = tbb.TaskArena(2), threading.Event(), threading.Event()
        if work == "tasks":
            group = tbb.TaskGroup(arena)

            def again():
                pause(running.set())
                if not done.is_set():
                    group.enqueue(again)

            for _ in range(4):
                group.enqueue(again)
            expect(running)
            yield
            done.set()
            group.wait()
        else:
            g = busy_graph(arena, {"slow bodies": pause, "brief bodies": abs}[work])
            yield
            g.cancel()
            g.wait_for_all()


@pytest.mark.parametrize("work", ["slow bodies", "brief bodies", "tasks"])
@pytest.mark.parametrize("shape", [(2, 1), (1, 0), (1, 1), (4, 3)])
@own_process
def test_an_enqueued_task_runs_while_an_older_arena_is_busy(work, shape):
    with one_worker_busy_with(work):
        arena = tbb.TaskArena(*shape)
        for _ in range(3):
            assert on_worker(arena, threading.get_ident) != threading.get_ident()


@own_process
def test_an_enqueued_task_runs_beside_a_pipeline():
    running = threading.Event()
    with (
        tbb.GlobalControl(2),
        tbb.Pipeline(itertools.count()).map(lambda _: pause(running.set())) as pipeline,
    ):
        reader = threading.Thread(target=pipeline.run)
        reader.start()
        expect(running)
        assert on_worker(tbb.TaskArena(2), lambda: "ran") == "ran"
    reader.join()


@own_process
def test_five_busy_graphs_share_one_worker_within_the_limit():
    peak, reached = Peak(), [threading.Event() for _ in range(5)]

    def counting(event):
        calls = itertools.count()

        def body(message):
            with peak:
                if next(calls) == 100:
                    event.set()
                return pause(message)

        return body

    with tbb.GlobalControl(2):
        graphs = [busy_graph(tbb.TaskArena(2), counting(event)) for event in reached]
        for event in reached:
            expect(event)
        assert peak.most == 1
        for g in graphs:
            g.cancel()
        for g in graphs:
            g.wait_for_all()


@own_process
def test_a_visiting_worker_is_a_worker_in_a_worker_slot():
    entries = []

    class Entries(tbb.TaskSchedulerObserver):
        def on_scheduler_entry(self, is_worker):
            entries.append((is_worker, tbb.this_task_arena.current_thread_index()))

    with one_worker_busy_with("slow bodies"):
        arena = tbb.TaskArena(3, 2)
        observer = Entries(arena)
        observer.observe()
        assert on_worker(arena, tbb.this_task_arena.current_thread_index) == 2
        assert set(entries) == {(True, 2)}
        assert arena.execute(threading.get_ident) == threading.get_ident()


@own_process
def test_an_arena_without_workers_gets_no_visitor():
    with one_worker_busy_with("slow bodies"):
        group, threads = tbb.TaskGroup(tbb.TaskArena(1)), []
        group.run(lambda: threads.append(threading.get_ident()))
        for _ in range(5):  # each takes at least one look at all the arenas that have tasks
            on_worker(tbb.TaskArena(2), int)
        group.wait()
        assert threads == [threading.get_ident()]


@own_process
def test_a_higher_priority_takes_the_worker_from_a_busy_arena():
    with one_worker_busy_with("slow bodies"):
        assert on_worker(tbb.TaskArena(2, priority="high"), lambda: "ran") == "ran"


@contextlib.contextmanager
def two_workers_blocked_in_an_idle_arena():
    def blocked():
        meeting.wait()
        expect(released)

    meeting, released = barrier(3), threading.Event()
    with tbb.TaskGroup(tbb.TaskArena(4)) as group:
        group.enqueue(blocked), group.enqueue(blocked)
        meeting.wait()
        time.sleep(0.05)  # so that the arena's spare worker gives up its request
        yield released
        expect(released)


@own_process
def test_workers_that_are_blocked_elsewhere_keep_none_from_new_work():
    with tbb.GlobalControl(8):
        for arena in (tbb.TaskArena(1, 0), tbb.TaskArena(1), tbb.TaskArena(2)):
            with two_workers_blocked_in_an_idle_arena() as released:
                arena.enqueue(released.set)
        with tbb.TaskGroup(arena) as group, two_workers_blocked_in_an_idle_arena() as released:
            group.run(released.set)
        with flow.Graph(arena) as g, two_workers_blocked_in_an_idle_arena() as released:
            flow.FunctionNode(g, 1, lambda _: released.set()).try_put(None)


@own_process
def test_workers_that_are_blocked_elsewhere_leave_an_arena_all_its_slots():
    meeting = barrier(5)
    with tbb.GlobalControl(8), tbb.TaskGroup(tbb.TaskArena(4, 0)) as group:
        with two_workers_blocked_in_an_idle_arena() as released:
            for _ in range(4):
                group.run(meeting.wait)
            meeting.wait()
            released.set()
