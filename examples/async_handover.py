"""An async node hands work to another arena. No thread of the graph's waits for it."""

import math

import pytbbobs as tbb
from pytbbobs import flow

elsewhere = tbb.TaskArena(1, reserved_slots=0)


def compute(number: int, gateway: flow.Gateway) -> None:
    try:
        gateway.try_put(math.factorial(number))
    finally:
        gateway.release_wait()


def hand_over(number: int, gateway: flow.Gateway) -> None:
    gateway.reserve_wait()
    elsewhere.enqueue(compute, number, gateway)


with flow.Graph() as g:
    numbers = flow.InputNode(g, range(6))
    results = numbers >> flow.AsyncNode(g, flow.unlimited, hand_over) >> flow.QueueNode(g)
    numbers.activate()
print(sorted(results.drain()))
