"""Checks Constraints against the machine, and works out the CPUs that they leave."""

import contextlib
import functools
import glob
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pytbbobs import _core
from pytbbobs._arenas import topology
from pytbbobs._arenas.constraints import MAX_SLOTS, Constraints, automatic
from pytbbobs._arenas.defaults import default_limit
from pytbbobs._runtime import checks

_OR_AUTOMATIC = ", or automatic (-1)"


class Placement(NamedTuple):
    """Either oneTBB's three constraints, or the CPUs where those cannot say it."""

    numa_id: int = automatic
    core_type: int = automatic
    threads_per_core: int = automatic
    cpus: tuple[int, ...] = ()

    def is_pinned(self) -> bool:
        """oneTBB binds threads only where the constraint can exclude a CPU."""
        return (
            bool(self.cpus)
            or self.threads_per_core != automatic
            or (self.numa_id != automatic and len(_core.numa_nodes()) > 1)
            or (self.core_type != automatic and len(_core.core_types()) > 1)
        )


def placement_of(constraints: Constraints) -> Placement:
    """Checks the constraints, which oneTBB answers with an abort, a crash or silence."""
    given: Any = constraints  # its fields are stored in hashable forms
    return _placement(
        given.numa_id, given.core_type, given.max_threads_per_core, given.cpus, given.os_numa_id
    )


@functools.lru_cache(maxsize=1024)
def _placement(
    numa_id: int,
    core_type: int | tuple[int, ...],
    per_core: int,
    cpus: frozenset[int] | None,
    os_numa_id: int,
) -> Placement:
    if per_core != automatic:
        checks.within("max_threads_per_core", per_core, 1, also=_OR_AUTOMATIC)
    if (numa_id, core_type, per_core) != (automatic,) * 3:
        _check_ids(numa_id, core_type)
    if cpus is None and os_numa_id == automatic and isinstance(core_type, int):
        native = Placement(numa_id, core_type, per_core)
        _check_pair(native)
        binds_too_widely = native.is_pinned() and _onetbb_sees_other_cpus()
        # oneTBB does not bind to what it takes for the only node.
        skips_binding = numa_id != automatic and os_nodes_unknown_to_onetbb()
        if not (binds_too_widely or skips_binding):
            return native
    return Placement(cpus=_intersection(numa_id, core_type, per_core, cpus, os_numa_id))


@functools.cache
def _onetbb_sees_other_cpus() -> bool:
    """tbbbind takes the CPUs of all threads, such as BLAS's, and not those of the main one."""
    if _core.onetbb_cpus() == _core.process_cpus():
        return False
    with contextlib.suppress(ImportError):  # oneTBB's own constraints work without hwloc
        return topology.onetbb_machine().is_this_system
    return False


@functools.cache
def os_nodes_unknown_to_onetbb() -> list[int]:
    """Those with CPUs that the process may use, and no memory that it may."""
    if len(glob.glob("/sys/devices/system/node/node[0-9]*")) > len(_core.numa_nodes()):
        with contextlib.suppress(ImportError):
            return sorted({cpu.os_numa_id for cpu in topology.Topology().cpus if cpu.numa_id < 0})
    return []


def _cpus_of_node(numa_id: int) -> frozenset[int]:
    return list(topology.onetbb_machine().nodes.values())[numa_id]


def _cpus_of_core_type(core_type: int) -> frozenset[int]:
    return topology.onetbb_machine().core_types[core_type]


def numa_nodes() -> list[int]:
    return _with_allowed_cpus(_core.numa_nodes(), _cpus_of_node)


def core_types() -> list[int]:
    return _with_allowed_cpus(_core.core_types(), _cpus_of_core_type)


def _with_allowed_cpus(ids: list[int], cpus: Callable[[int], frozenset[int]]) -> list[int]:
    if ids == [automatic] or not _onetbb_sees_other_cpus():
        return ids
    return [each for each in ids if not cpus(each).isdisjoint(_core.process_cpus())]


def _check_ids(numa_id: int, core_type: int | tuple[int, ...]) -> None:
    if _core.numa_nodes() == [automatic]:
        raise ValueError(
            "oneTBB could not load its tbbbind library, so this constraint would have no effect "
            "and the only valid value is automatic (-1). tbbbind must be in the same folder as "
            "libtbb, and conda-forge's tbb has it only from 2023.1; `python -m pytbbobs info` "
            "shows which is loaded"
        )
    if numa_id != automatic:
        checks.one_of("numa_id", numa_id, numa_nodes())
    if core_type != automatic:
        for each in core_type if core_type and isinstance(core_type, tuple) else [core_type]:
            checks.one_of("core_type", each, core_types())


def _check_pair(native: Placement) -> None:
    if _core.default_concurrency(*native[:3]) < 1:
        pairs = [
            (node, kind)
            for node in numa_nodes()
            for kind in core_types()
            if _core.default_concurrency(node, kind, automatic) > 0
        ]
        raise ValueError(
            f"no allowed CPU has numa_id={native.numa_id} and core_type={native.core_type}; "
            f"the valid (numa_id, core_type) pairs are {pairs}"
        )


def _intersection(
    numa_id: int,
    core_type: int | tuple[int, ...],
    per_core: int,
    cpus: frozenset[int] | None,
    os_numa_id: int,
) -> tuple[int, ...]:
    allowed = frozenset(_core.process_cpus())
    fields: dict[str, frozenset[int]] = {}
    if cpus is not None:
        check_cpus(cpus, allowed, "this process")
        fields["cpus"] = cpus
    if numa_id != automatic:
        fields[f"numa_id={numa_id}"] = _cpus_of_node(numa_id)
    if os_numa_id != automatic:
        nodes = topology.whole_machine().nodes
        checks.one_of("os_numa_id", os_numa_id, sorted(n for n in nodes if nodes[n] & allowed))
        fields[f"os_numa_id={os_numa_id}"] = nodes[os_numa_id]
    kinds = core_type if isinstance(core_type, tuple) else (core_type,)
    if automatic not in kinds:
        fields[f"core_type={core_type}"] = frozenset().union(*map(_cpus_of_core_type, kinds))
    left = allowed.intersection(*fields.values())
    if not left:
        each = (f"{name} allows {sorted(valid & allowed)}" for name, valid in fields.items())
        raise ValueError(f"these constraints have no CPU in common: {'; '.join(each)}")
    if per_core != automatic:
        return tuple(cpu for cpu, rank in topology.sibling_ranks(left).items() if rank < per_core)
    return tuple(sorted(left))


def check_cpus(chosen: Iterable[int], allowed: Iterable[int], user: str) -> None:
    if not chosen or not set(chosen) <= set(allowed):
        raise ValueError(
            f"cpus must be one or more of {sorted(allowed)}, the CPUs that {user} may use, "
            f"not {sorted(chosen)}"
        )


def concurrency_of(constraints: Constraints) -> int:
    """Also checks the constraints."""
    placement = placement_of(constraints)
    if constraints.max_concurrency != automatic:
        wanted = constraints.max_concurrency
        return checks.within("max_concurrency", wanted, 1, MAX_SLOTS, _OR_AUTOMATIC)
    cpus = len(placement.cpus) or _core.default_concurrency(*placement[:3])
    return min(cpus, default_limit(), MAX_SLOTS)


def cpus_of(constraints: Constraints) -> tuple[int, ...]:
    placement = placement_of(constraints)
    return placement.cpus or _cpus_from_onetbb(placement)


@functools.cache
def _cpus_from_onetbb(native: Placement) -> tuple[int, ...]:
    return tuple(_core.pinned_cpus(*native[:3]) if native.is_pinned() else _core.process_cpus())
