"""Where an arena's threads may run."""

import dataclasses
import functools
from typing import Final, Self

from pytbbobs import _core
from pytbbobs._arenas.defaults import default_limit
from pytbbobs._runtime import checks
from pytbbobs._runtime.publishing import public

automatic: Final = -1
"""Leaves a setting to oneTBB."""

# oneTBB keeps slot numbers and changes of demand in 16 bits, and crashes when they overflow.
MAX_SLOTS = 4096

Placement = tuple[int, int, int]
ANYWHERE: Placement = (automatic, automatic, automatic)


@public
@dataclasses.dataclass(kw_only=True, slots=True)
class Constraints:
    """A NUMA node, a core type, threads per core and a concurrency, each `automatic` by default.

    The values are checked against the machine when they are used. An arena keeps a copy.
    """

    numa_id: int = automatic
    core_type: int = automatic
    max_threads_per_core: int = automatic
    max_concurrency: int = automatic

    def __setattr__(self, name: str, value: int) -> None:
        object.__setattr__(self, name, checks.integer(name, value))

    def set_numa_id(self, numa_id: int) -> Self:
        """Keeps threads on one of `info.numa_nodes()`."""
        self.numa_id = numa_id
        return self

    def set_core_type(self, core_type: int) -> Self:
        """Keeps threads on one of `info.core_types()`."""
        self.core_type = core_type
        return self

    def set_max_threads_per_core(self, threads: int) -> Self:
        """Uses at most this many of each core's logical CPUs."""
        self.max_threads_per_core = threads
        return self

    def set_max_concurrency(self, concurrency: int) -> Self:
        """Sets the number of slots, in place of one for each CPU that the other fields leave."""
        self.max_concurrency = concurrency
        return self


def placement_of(constraints: Constraints) -> Placement:
    return constraints.numa_id, constraints.core_type, constraints.max_threads_per_core


def concurrency_of(constraints: Constraints) -> int:
    """Checks the constraints, which oneTBB answers with an abort, a crash or silence."""
    placement = numa_id, core_type, threads_per_core = placement_of(constraints)
    or_automatic = ", or automatic (-1)"
    if threads_per_core != automatic:
        checks.within("max_threads_per_core", threads_per_core, 1, also=or_automatic)
    if placement != ANYWHERE:
        _check_ids(numa_id, core_type)
    cpus = _core.default_concurrency(*placement)
    if cpus < 1:
        pairs = [
            (node, kind)
            for node in _core.numa_nodes()
            for kind in _core.core_types()
            if _core.default_concurrency(node, kind, automatic) > 0
        ]
        raise ValueError(
            f"no allowed CPU has numa_id={numa_id} and core_type={core_type}; "
            f"the valid (numa_id, core_type) pairs are {pairs}"
        )
    if constraints.max_concurrency == automatic:
        return min(cpus, default_limit(), MAX_SLOTS)
    return checks.within("max_concurrency", constraints.max_concurrency, 1, MAX_SLOTS, or_automatic)


def _check_ids(numa_id: int, core_type: int) -> None:
    if _core.numa_nodes() == [automatic]:
        raise ValueError(
            "oneTBB could not load its tbbbind library, so this constraint would have no effect "
            "and the only valid value is automatic (-1). tbbbind must be in the same folder as "
            "libtbb, and conda-forge's tbb has it only from 2023.1; `python -m pytbbobs info` "
            "shows which is loaded"
        )
    if numa_id != automatic:
        checks.one_of("numa_id", numa_id, _core.numa_nodes())
    if core_type != automatic:
        checks.one_of("core_type", core_type, _core.core_types())


def is_pinned(placement: Placement) -> bool:
    """oneTBB's own rule: it binds threads only where the constraint can exclude a CPU."""
    numa_id, core_type, threads_per_core = placement
    return (
        threads_per_core != automatic
        or (numa_id != automatic and len(_core.numa_nodes()) > 1)
        or (core_type != automatic and len(_core.core_types()) > 1)
    )


@functools.cache
def cpus_of(placement: Placement) -> tuple[int, ...]:
    return tuple(_core.pinned_cpus(*placement) if is_pinned(placement) else _core.process_cpus())
