"""Counts the paths across a grid. Each cell waits for the one above and the one to its left."""

import functools
import itertools

from pytbbobs import flow

SIZE = 12
paths: dict[tuple[int, int], int] = {}


def count(row: int, column: int) -> None:
    paths[row, column] = paths[row - 1, column] + paths[row, column - 1] if row and column else 1


with flow.Graph() as g:
    cells = {}
    for row, column in itertools.product(range(SIZE), repeat=2):
        cell = cells[row, column] = flow.ContinueNode(g, functools.partial(count, row, column))
        for neighbour in {(row - 1, column), (row, column - 1)} & cells.keys():
            cells[neighbour] >> cell
    cells[0, 0].try_put()
print(paths[SIZE - 1, SIZE - 1], "paths")
