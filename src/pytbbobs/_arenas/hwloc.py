"""Reads the machine with hwloc. tbbbind's own copy is hidden, so this loads the shared one."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_ulong, c_void_p
from typing import Any, NamedTuple

from pytbbobs._runtime.loader import loaded_libraries

# The constants and layouts below are fixed for this soname.
_SONAME = "libhwloc.so.15"
_CORE, _PU, _L3_CACHE, _NUMA_NODE = 2, 3, 6, 13
_INCLUDE_DISALLOWED, _IS_THIS_SYSTEM, _DONT_CHANGE_BINDING = 1, 2, 64


class _Object(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("subtype", c_char_p),
        ("os_index", c_uint),
        ("name_memory_and_links", c_uint64 * 20),
        ("cpuset", c_void_p),
    )


class _Distances(ctypes.Structure):
    _fields_ = (
        ("count", c_uint),
        ("objects", POINTER(POINTER(_Object))),
        ("kind", c_ulong),
        ("values", POINTER(c_uint64)),
    )


class Machine(NamedTuple):
    """Each part is the set of its CPUs. They are in hwloc's logical order, which oneTBB uses."""

    cpus: frozenset[int]
    cores: list[frozenset[int]]
    l3_caches: list[frozenset[int]]
    core_types: list[frozenset[int]]  # empty if they cannot be ranked
    nodes: dict[int, frozenset[int]]  # by the OS's numbers
    distances: dict[tuple[int, int], int]
    is_this_system: bool


@functools.cache
def _library() -> Any:
    """The `tbb` package puts it beside libtbb, where no loader looks."""
    beside = (os.path.join(os.path.dirname(path), _SONAME) for path in loaded_libraries("libtbb"))
    try:
        library = ctypes.CDLL(next(filter(os.path.exists, beside), _SONAME))
    except OSError as error:
        raise ImportError(
            f"the topology is read with hwloc, and {_SONAME} could not be loaded: install it, "
            "with `pip install tcmlib` or your system's libhwloc package"
        ) from error
    library.hwloc_get_obj_by_depth.restype = POINTER(_Object)
    library.hwloc_bitmap_alloc.restype = c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError("hwloc could not read the topology: check HWLOC_XMLFILE, if you have set it")


@contextlib.contextmanager
def _bitmap(cpus: Iterable[int] = ()) -> Iterator[c_void_p]:
    bitmap = c_void_p(_library().hwloc_bitmap_alloc())
    try:
        for cpu in cpus:
            _library().hwloc_bitmap_set(bitmap, cpu)
        yield bitmap
    finally:
        _library().hwloc_bitmap_free(bitmap)


def _members(bitmap: c_void_p) -> frozenset[int]:
    found = [-1]
    while (following := _library().hwloc_bitmap_next(bitmap, found[-1])) >= 0:
        found.append(following)
    return frozenset(found[1:])


def _parts(topology: c_void_p, kind: int) -> Iterator[tuple[int, frozenset[int]]]:
    depth = _library().hwloc_get_type_depth(topology, kind)
    for index in range(_library().hwloc_get_nbobjs_by_depth(topology, depth)):
        part = _library().hwloc_get_obj_by_depth(topology, depth, index).contents
        yield part.os_index, _members(c_void_p(part.cpuset))


def _core_types(topology: c_void_p) -> list[frozenset[int]]:
    kinds, efficiency = [], c_int()
    for index in range(_library().hwloc_cpukinds_get_nr(topology, c_ulong())):
        with _bitmap() as cpus:
            _library().hwloc_cpukinds_get_info(
                topology, index, cpus, byref(efficiency), None, None, c_ulong()
            )
            kinds.append(_members(cpus))
        if efficiency.value < 0:
            return []
    return kinds


def _distances(topology: c_void_p) -> dict[tuple[int, int], int]:
    count, found = c_uint(1), POINTER(_Distances)()
    _library().hwloc_distances_get_by_name(
        topology, b"NUMALatency", byref(count), byref(found), c_ulong()
    )
    if not found:
        return {}
    matrix = found.contents
    nodes = [node.contents.os_index for node in matrix.objects[: matrix.count]]
    values = matrix.values[: matrix.count**2]
    _library().hwloc_distances_release(topology, found)
    return dict(zip(itertools.product(nodes, nodes), values, strict=True))


def read(restricted_to: Iterable[int] | None) -> Machine:
    """As tbbbind reads it for a process with those CPUs; with None, the whole machine."""
    library, topology = _library(), c_void_p()
    _check(library.hwloc_topology_init(byref(topology)))
    try:
        flags = _IS_THIS_SYSTEM | _DONT_CHANGE_BINDING
        flags |= _INCLUDE_DISALLOWED if restricted_to is None else 0
        _check(library.hwloc_topology_set_flags(topology, c_ulong(flags)))
        _check(library.hwloc_topology_load(topology))
        is_this_system = bool(library.hwloc_topology_is_thissystem(topology))
        if restricted_to is not None and is_this_system:
            with _bitmap(restricted_to) as cpus:
                _check(library.hwloc_topology_restrict(topology, cpus, c_ulong()))
        return Machine(
            frozenset(index for index, _ in _parts(topology, _PU)),
            [cpus for _, cpus in _parts(topology, _CORE)],
            [cpus for _, cpus in _parts(topology, _L3_CACHE)],
            _core_types(topology),
            dict(_parts(topology, _NUMA_NODE)),
            _distances(topology),
            is_this_system,
        )
    finally:
        library.hwloc_topology_destroy(topology)
