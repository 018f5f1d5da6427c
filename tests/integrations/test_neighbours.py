"""Other libraries, each the real one."""

import warnings

import pytest
from support import CPUS, barrier, own_process, python, release_libtbb, topology_env, two_cpus

import pytbbobs as tbb


def test_none_of_them_is_imported_or_needed():
    result = python(
        "-c",
        "import sys; sys.modules['threadpoolctl'] = None; import pytbbobs\n"
        "print({'dask', 'numba', 'numpy', 'plotly', 'cffi'} & set(sys.modules))",
    )
    assert result.stdout == "set()\n"


def test_dask_computes_on_the_executor():
    import dask

    meeting = barrier(5)
    parts = [dask.delayed(lambda n: (meeting.wait(), n)[1])(n) for n in range(5)]
    with tbb.ArenaExecutor(5) as executor:
        assert dask.delayed(sum)(parts).compute(scheduler=executor) == 10


@own_process(topology="two-numa")
def test_the_distributed_plugin_runs_tasks_in_a_constrained_observed_arena():
    warnings.simplefilter("ignore")
    from distributed import Client, LocalCluster

    from pytbbobs.distributed import ArenaPlugin

    class Mark(tbb.TaskSchedulerObserver):
        def on_scheduler_entry(self, is_worker):
            import threading

            threading.current_thread().observed = True

    def where():
        import os
        import threading

        return os.sched_getaffinity(0), hasattr(threading.current_thread(), "observed")

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        with Client(cluster) as client:
            plugin = ArenaPlugin(lambda worker: tbb.Constraints(numa_id=worker.name), [Mark])
            client.register_plugin(plugin)
            for name in range(2):
                seen = client.submit(where, workers=[name], pure=False).result()
                assert seen == ({CPUS[name]}, True)
            client.unregister_worker_plugin(plugin.name)
            assert client.submit(where, pure=False).result() == (set(CPUS), False)


@release_libtbb
@two_cpus
@pytest.mark.parametrize("imports", ["numba, pytbbobs", "pytbbobs, numba"])
def test_numba_shares_our_libtbb_but_not_the_callers_arena(imports):
    source = f"""import {imports}
import ctypes, numpy as np, pytbbobs as tbb
libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
affinity, meet = libc.sched_getaffinity, libc.pthread_barrier_wait
affinity.argtypes, meet.argtypes = [ctypes.c_int, ctypes.c_size_t, pointer], [pointer]

@numba.njit(parallel=True)
def masks_of_two_threads(barrier):
    masks = np.zeros((2, 128), np.uint8)
    for row in numba.prange(2):
        meet(barrier)
        affinity(0, 128, masks[row].ctypes.data)
    return masks

barrier = ctypes.create_string_buffer(64)
libc.pthread_barrier_init(barrier, None, 2)
arena = tbb.TaskArena(tbb.Constraints(numa_id=1))
masks_of_two_threads(ctypes.addressof(barrier))
masks = arena.execute(masks_of_two_threads, ctypes.addressof(barrier))
print(numba.threading_layer(), tbb.diagnostics()["libtbb"].count("libtbb"))
print(sorted(np.unpackbits(masks, axis=1).sum(axis=1).tolist()))
"""
    with topology_env("two-numa") as env:
        result = python("-c", source, env={**env, "NUMBA_THREADING_LAYER": "tbb"}, cpus=CPUS[:2])
    # The caller keeps its one CPU; the thread that joins it has both.
    assert result.stdout == "tbb 1\n[1, 2]\n", result.stderr
