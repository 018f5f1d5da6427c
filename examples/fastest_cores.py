"""A graph that runs only on the fastest kind of core."""

import os

import pytbbobs as tbb
from pytbbobs import flow

# The list is [-1], which constrains nothing, where the cores cannot be told apart.
arena = tbb.TaskArena(tbb.Constraints(core_type=tbb.info.core_types()[-1]))
with flow.Graph(arena) as g:
    report = flow.FunctionNode(g, flow.serial, lambda _: print("on", os.sched_getaffinity(0)))
    report.try_put(None)
