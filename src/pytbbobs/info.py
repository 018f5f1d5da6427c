"""The machine, as oneTBB sees it through the process's CPU mask."""

from pytbbobs import _core
from pytbbobs._arenas.constraints import Constraints, concurrency_of

__all__ = ["core_types", "default_concurrency", "numa_nodes"]


def numa_nodes() -> list[int]:
    """The valid values of `numa_id`; `[-1]` if tbbbind is missing."""
    return _core.numa_nodes()


def core_types() -> list[int]:
    """The valid values of `core_type`, slowest first; `[-1]` if cores cannot be told apart."""
    return _core.core_types()


def default_concurrency(constraints: Constraints | int | None = None) -> int:
    """The concurrency of an arena with these constraints, or on this NUMA node."""
    if constraints is None:
        constraints = Constraints()
    elif not isinstance(constraints, Constraints):
        constraints = Constraints(numa_id=constraints)
    return concurrency_of(constraints)
