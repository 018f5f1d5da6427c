"""The machine, as oneTBB sees it through the process's CPU mask."""

from pytbbobs._arenas import placement as _placement
from pytbbobs._arenas.constraints import Constraints
from pytbbobs._arenas.topology import Cpu, Topology

__all__ = ["Cpu", "Topology", "core_types", "default_concurrency", "numa_nodes", "topology"]
Cpu.__module__ = Topology.__module__ = __name__


def numa_nodes() -> list[int]:
    """The valid values of `numa_id`; `[-1]` if tbbbind is missing."""
    return _placement.numa_nodes()


def core_types() -> list[int]:
    """The valid values of `core_type`, slowest first; `[-1]` if cores cannot be told apart."""
    return _placement.core_types()


def default_concurrency(constraints: Constraints | int | None = None) -> int:
    """The concurrency of an arena with these constraints, or on this NUMA node."""
    if constraints is None:
        constraints = Constraints()
    elif not isinstance(constraints, Constraints):
        constraints = Constraints(numa_id=constraints)
    return _placement.concurrency_of(constraints)


def topology() -> Topology:
    """The CPUs that the process may use, with their cores, caches and nodes. Prints as a table.

    Raises ImportError if hwloc, which comes with the `tbb` package, is missing.
    """
    return Topology()
