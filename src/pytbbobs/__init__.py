"""oneTBB's task arenas, scheduler observers and flow graphs, for Python."""

# isort: off
from pytbbobs._runtime import loader as _loader  # noqa: F401
from pytbbobs._runtime import process as _process  # noqa: F401

# isort: on
from pytbbobs import flow, info, this_task_arena
from pytbbobs._arenas.arena import TaskArena, create_numa_task_arenas
from pytbbobs._arenas.constraints import Constraints, automatic
from pytbbobs._arenas.control import GlobalControl, finalize
from pytbbobs._arenas.diagnostics import VERSION as _VERSION
from pytbbobs._arenas.diagnostics import diagnostics
from pytbbobs._arenas.limits import ConcurrencyWarning
from pytbbobs._arenas.observer import PinningObserver, TaskSchedulerObserver
from pytbbobs._arenas.waitable import TaskGroupStatus
from pytbbobs._integrations import joblib as _joblib  # noqa: F401
from pytbbobs._integrations import threadpoolctl as _threadpoolctl  # noqa: F401
from pytbbobs._pipeline.pipeline import Pipeline
from pytbbobs._runtime.formatting import publish as _publish
from pytbbobs._runtime.moved import alias_moved_modules as _alias_moved_modules
from pytbbobs._tasks.executor import ArenaExecutor
from pytbbobs._tasks.group import TaskGroup, parallel_for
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
_alias_moved_modules()
