"""A graph on each NUMA node, all running at once, each on memory that it touched first."""

import os
import zlib

import pytbbobs as tbb
from pytbbobs import flow


def checksum(block: bytes) -> set[int]:
    zlib.crc32(block)
    return os.sched_getaffinity(0)


outputs = []
for arena in tbb.create_numa_task_arenas():
    g = flow.Graph(arena)
    blocks = flow.InputNode(g, (os.urandom(100_000) for _ in range(20)))
    outputs.append(blocks >> flow.FunctionNode(g, flow.unlimited, checksum) >> flow.QueueNode(g))
    blocks.activate()

for output in outputs:
    output.graph.wait_for_all()
    print(f"node {output.graph.arena.constraints.numa_id}:", set().union(*output.drain()))
