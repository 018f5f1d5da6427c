"""oneTBB's task arenas, scheduler observers and flow graphs, for Python."""

from pytbbobs import _loader as _loader  # isort: skip
from pytbbobs import _process as _process
from pytbbobs import _threadpoolctl as _threadpoolctl
from pytbbobs import flow, info, this_task_arena
from pytbbobs._arena import TaskArena, create_numa_task_arenas
from pytbbobs._constraints import Constraints, automatic
from pytbbobs._control import ConcurrencyWarning, GlobalControl, finalize
from pytbbobs._diagnostics import VERSION as _VERSION
from pytbbobs._diagnostics import diagnostics
from pytbbobs._executor import ArenaExecutor
from pytbbobs._group import TaskGroup, TaskGroupStatus, parallel_for
from pytbbobs._observer import PinningObserver, TaskSchedulerObserver
from pytbbobs._pipeline.pipeline import Pipeline
from pytbbobs._text import publish as _publish
from pytbbobs._tracing.findings import Finding
from pytbbobs._tracing.trace import Trace, trace

__version__ = _VERSION

__all__ = [
    "ArenaExecutor",
    "ConcurrencyWarning",
    "Constraints",
    "Finding",
    "GlobalControl",
    "PinningObserver",
    "Pipeline",
    "TaskArena",
    "TaskGroup",
    "TaskGroupStatus",
    "TaskSchedulerObserver",
    "Trace",
    "automatic",
    "create_numa_task_arenas",
    "diagnostics",
    "finalize",
    "flow",
    "info",
    "parallel_for",
    "this_task_arena",
    "trace",
]

_publish(globals())
