"""Lets heat spread over a plate, in tiles that stay with their threads, on one NUMA node."""

import numpy as np

import pytbbobs as tbb

SIZE, STEPS = 1026, 20


def spread(old, new, rows, columns):
    """Updates one tile, and returns its largest change. NumPy releases the GIL as it works."""
    top, bottom, left, right = rows.start, rows.stop, columns.start, columns.stop
    tile = new[top:bottom, left:right]
    np.add(old[top - 1 : bottom - 1, left:right], old[top + 1 : bottom + 1, left:right], out=tile)
    tile += old[top:bottom, left - 1 : right - 1]
    tile += old[top:bottom, left + 1 : right + 1]
    tile *= 0.25
    return float(np.abs(tile - old[top:bottom, left:right]).max())


def simulate():
    plate = np.zeros((SIZE, SIZE))  # made in the arena, so that its pages are on this node
    plate[0] = 100
    spare, inside = plate.copy(), (range(1, SIZE - 1), range(1, SIZE - 1))
    partitioner = tbb.AffinityPartitioner()  # one for all the steps

    def step(tile, largest):
        return max(largest, spread(plate, spare, *tile))

    for _ in range(STEPS):
        change = tbb.parallel_reduce(inside, 0.0, step, max, (128, 512), partitioner=partitioner)
        plate, spare = spare, plate
    return plate, change


arena = tbb.TaskArena(tbb.Constraints(numa_id=tbb.info.numa_nodes()[0], max_threads_per_core=1))
plate, change = arena.execute(simulate)
print(f"{plate[3, SIZE // 2]:.2f} degrees three rows in, and changing by {change:.2f} at most")
