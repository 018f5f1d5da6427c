"""What release 0.1.0 pickled still loads. `python test_pickles.py FILE` under it made the file."""

import pickle
import sys
from pathlib import Path

import pytbbobs as tbb
from pytbbobs import flow
from pytbbobs.distributed import ArenaPlugin

DATA = Path(__file__).parents[1] / "data"


def samples():
    trace = tbb.Trace()
    with trace, flow.Graph(tbb.TaskArena(1)) as g:
        flow.FunctionNode(g, 1, abs).try_put(1)
    return {
        "equal": [
            tbb.Constraints(numa_id=0, max_concurrency=3),
            tbb.TaskGroupStatus.canceled,
            tbb.Finding("drops", "a", "b", "c", "d"),
            flow.EMPTY,
            flow.Failure(1, None, None),
            flow.Stats([flow.NodeStats("a", 1, 2, 3, 4, 5, 0.5)]),
            *[tbb.TaskArena, tbb.TaskArena.execute, tbb.Constraints.set_numa_id, tbb.TaskGroup.run],
            *[tbb.GlobalControl.active_value, tbb.ArenaExecutor.submit, tbb.parallel_for],
            *[tbb.TaskSchedulerObserver.observe, type(tbb.TaskSchedulerObserver), flow.Graph.reset],
            *[tbb.Pipeline.map, flow.QueueNode.drain, flow.native, flow.GraphStateError],
        ],
        "diagnostics": tbb.diagnostics().__class__(python="3.11"),
        "trace": (trace, trace.summary()),
        "plugin": ArenaPlugin(tbb.Constraints(numa_id=0), [tbb.PinningObserver]),
    }


def test_pickles_of_the_release_and_of_today_load_whole():
    today = samples()
    for data in ((DATA / "objects-0.1.0.pickle").read_bytes(), pickle.dumps(today)):
        loaded = pickle.loads(data)
        assert loaded["equal"] == today["equal"]
        assert str(loaded["diagnostics"]).split() == ["python", "3.11"]
        trace, summary = loaded["trace"]
        assert trace.summary() == summary and "had no worker" in summary
        assert vars(loaded["plugin"]) == vars(today["plugin"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(samples()))
