"""Stages whose calls go to an executor."""

import concurrent.futures
import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from support import PATIENCE, Gate, expect, in_thread, own_process

import pytbbobs as tbb


class ByHand(Executor):
    """Leaves each call to the test."""

    def __init__(self):
        self.calls = queue.SimpleQueue()

    def submit(self, fn, item):
        self.calls.put((future := Future(), item))
        return future


def every_kind_of_stage(executor):
    failures = []
    pipeline = tbb.Pipeline(["1 2", "x 0", "4 3"]).flat_map(str.split, executor=executor)
    pipeline.map(int, executor=executor, on_error=failures.append).filter(bool, executor=executor)
    pipeline.map_batches(sorted, 2, executor=executor, in_order=True)
    assert list(pipeline) == [1, 2, 3, 4]
    assert [(failure.message, type(failure.exception)) for failure in failures] == [
        ("x", ValueError)
    ]
    assert (pipeline.stats()["int"].calls, pipeline.stats()["int"].failures) == (6, 1)
    assert executor.submit(abs, -1).result() == 1


def test_calls_are_kept_out_without_holding_a_thread():
    executor = ByHand()
    pipeline = tbb.Pipeline(range(9), tbb.TaskArena(1)).map(abs, 3, executor=executor)
    results = in_thread(list, pipeline)
    out = [executor.calls.get(timeout=PATIENCE) for _ in range(3)]
    for left in range(8, -1, -1):
        assert executor.calls.empty()
        future, item = out.pop()
        future.set_result(-item)
        out += [executor.calls.get(timeout=PATIENCE)] if left >= 3 else []
    assert results() == [-number for number in range(9)]


def test_leaving_cancels_the_calls_that_have_not_started_and_waits_for_the_others():
    def call(number):
        started.append(number)
        if number:
            gate()
        return number

    started, gate = [], Gate()
    with ThreadPoolExecutor(1) as executor:
        pipeline = tbb.Pipeline(range(99)).map(call, 5, executor=executor)
        results = iter(pipeline)
        next(results)
        expect(gate.entered)
        closing = threading.Thread(target=pipeline.close)
        closing.start()
        expect(pipeline._pytbbobs.built()._stopped)
        assert closing.is_alive()
        gate.open()
        closing.join()
    assert started == [0, 1]


def test_an_executor_that_has_been_shut_down_fails_the_stage():
    with ThreadPoolExecutor(1) as executor:
        every_kind_of_stage(executor)
    with pytest.raises(RuntimeError, match="after shutdown"):
        tbb.Pipeline([1]).map(abs, executor=executor).run()


def test_processes_with_an_unpicklable_item_and_a_killed_one():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        every_kind_of_stage(executor)
        failures, lock = [], threading.Lock()
        pipeline = tbb.Pipeline([1, lock, 2]).map(str, executor=executor, on_error=failures.append)
        assert list(pipeline) == ["1", "2"]
        assert failures[0].message is lock and "pickle" in str(failures[0].exception)
        killing = tbb.Pipeline([signal.SIGKILL] * 9).map(signal.raise_signal, executor=executor)
        with pytest.raises(concurrent.futures.BrokenExecutor) as caught:
            killing.run()
        assert "in stage 'raise_signal'" in caught.value.__notes__


@pytest.mark.skipif(
    not hasattr(concurrent.futures, "InterpreterPoolExecutor"),
    reason="its subject came with Python 3.14",
)
@own_process
def test_interpreters():
    with concurrent.futures.InterpreterPoolExecutor(2) as executor:
        every_kind_of_stage(executor)


def test_a_dask_cluster():
    from distributed import Client, LocalCluster

    options = {"processes": False, "protocol": "tcp://", "dashboard_address": None}
    with (
        LocalCluster(n_workers=1, host="127.0.0.1", **options) as cluster,
        Client(cluster) as client,
    ):
        every_kind_of_stage(client.get_executor())
        with pytest.raises(TypeError, match=r"client.get_executor\(\)"):
            tbb.Pipeline([]).map(os.getpid, executor=client)


def test_what_an_executor_cannot_do_is_refused():
    def generate(item):
        yield item

    executor = ByHand()
    for options in ({"setup": list}, {"arena": tbb.Constraints()}):
        with pytest.raises(ValueError, match="'abs': executor="):
            tbb.Pipeline([]).map(abs, executor=executor, **options)
    with pytest.raises(ValueError, match="returns a list"):
        tbb.Pipeline([]).flat_map(generate, executor=executor)


def test_an_executor_that_takes_no_more_calls_fails_the_run_despite_on_error():
    pool, handled = ThreadPoolExecutor(1), []
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        tbb.Pipeline(range(9)).map(abs, on_error=handled.append, executor=pool).run()
    assert not handled
