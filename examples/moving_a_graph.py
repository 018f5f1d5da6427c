"""One long-lived graph, moved from arena to arena."""

import os

import pytbbobs as tbb
from pytbbobs import flow

g = flow.Graph()
report = flow.FunctionNode(g, flow.serial, lambda label: print(label, os.sched_getaffinity(0)))

for node in tbb.info.numa_nodes():
    g.reset(arena=tbb.TaskArena(tbb.Constraints(numa_id=node)))
    report.try_put(f"node {node}:")
    g.wait_for_all()

g.reset()  # with no arena named, it stays where it is
report.try_put("still:")
g.wait_for_all()
