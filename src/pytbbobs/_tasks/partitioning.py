"""A loop's indexes, and how they are to be split into parts."""

from typing import Literal, NamedTuple

from pytbbobs import _core
from pytbbobs._runtime import checks
from pytbbobs._runtime.publishing import public
from pytbbobs._runtime.subclassing import HasState

_NAMES = ("auto", "simple", "static")
_AUTO, _SIMPLE, _STATIC, _AFFINITY = range(4)
# Enough to even out the load, and few enough that a Python call for each costs nothing.
_PARTS_PER_THREAD = 16
# oneTBB compares dimensions as doubles, and with longer ones can choose one that it cannot split.
_LONGEST_SIDE = 2**50


@public
class AffinityPartitioner(HasState):
    """Sends each part of a loop to the thread that ran it last time, whose cache may still hold it.

    Pass the same one as `partitioner=` to each loop over the same data. An idle thread may still
    take another's part, and in a dedicated arena any free thread does.
    """

    _pytbbobs: _core.AffinityRecord

    def __init__(self) -> None:
        self._pytbbobs = _core.AffinityRecord()

    def __repr__(self) -> str:
        return "<pytbbobs.AffinityPartitioner>"


Partitioner = Literal["auto", "simple", "static"] | AffinityPartitioner


class Partitioning(NamedTuple):
    ranges: tuple[range, ...]
    gives_tuples: bool
    grains: tuple[int, ...]
    partitioner: int
    affinity: _core.AffinityRecord | None

    def deterministic(self) -> "Partitioning":
        if self.affinity:
            raise ValueError(
                "an AffinityPartitioner splits by timing, so it cannot be deterministic: use the "
                "default partitioner"
            )
        return self._replace(partitioner=_SIMPLE) if self.partitioner == _AUTO else self

    def for_python(self, concurrency: int) -> "Partitioning":
        """oneTBB's adaptive partitioners save tasks, but with a Python body the calls cost more.

        So parts are made larger, and under "auto" each is a task that another thread can steal.
        """
        ranges, gives_tuples, grains, partitioner, affinity = self
        if partitioner in (_SIMPLE, _STATIC):
            return self
        wanted = _PARTS_PER_THREAD * concurrency
        if len(ranges) == 1:
            grains = (max(grains[0], len(ranges[0]) // wanted),)
        else:
            sides = list(map(len, ranges))
            for _ in range((wanted - 1).bit_length()):
                longest = max(range(len(sides)), key=lambda axis: sides[axis] / grains[axis])
                sides[longest] -= sides[longest] // 2
            grains = tuple(map(max, grains, sides))
        partitioner = _SIMPLE if partitioner == _AUTO else partitioner
        return Partitioning(ranges, gives_tuples, grains, partitioner, affinity)


def _check_ranges(algorithm: str, indexes: object) -> tuple[range, ...]:
    if isinstance(indexes, range):
        return (indexes,)
    ranges = indexes if isinstance(indexes, tuple) else ()
    if not 1 <= len(ranges) <= 3 or not all(isinstance(each, range) for each in ranges):
        raise TypeError(f"{algorithm} takes a range, or a tuple of one to three, not {indexes!r}")
    if max(map(len, ranges)) > _LONGEST_SIDE:
        raise OverflowError(f"each range of a tuple may have 2**50 indexes at most: {indexes}")
    return ranges


def _check_grains(grainsize: object, count: int) -> tuple[int, ...]:
    if not isinstance(grainsize, tuple):
        return (checks.within("grainsize", grainsize, 1, 2**63 - 1),) * count
    if len(grainsize) != count:
        raise ValueError(
            f"grainsize must be one number, or one for each of {count} ranges, not {grainsize}"
        )
    return tuple(checks.within("grainsize", each, 1, 2**63 - 1) for each in grainsize)


def check_partitioning(
    algorithm: str, indexes: object, grainsize: object, partitioner: object
) -> Partitioning:
    ranges = _check_ranges(algorithm, indexes)
    grains = _check_grains(grainsize, len(ranges))
    if isinstance(partitioner, AffinityPartitioner):
        return Partitioning(ranges, ranges is indexes, grains, _AFFINITY, partitioner._pytbbobs)
    if partitioner not in _NAMES:
        raise ValueError(
            f"partitioner must be one of {list(_NAMES)} or an AffinityPartitioner(), "
            f"not {partitioner!r}"
        )
    return Partitioning(ranges, ranges is indexes, grains, _NAMES.index(partitioner), None)
