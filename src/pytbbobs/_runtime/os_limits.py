"""How many more threads the OS would let this process start, as far as its limits can be read."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

# glibc reserves this much address space for each of a process's first threads to allocate from.
_MALLOC_ARENA = 64 * 2**20
_SPARE = 16 * 2**20


def resource_limits() -> tuple[int, int]:
    return resource.getrlimit(resource.RLIMIT_AS)[0], resource.getrlimit(resource.RLIMIT_NPROC)[0]


def threads_left(stack_size: int, wanted: int) -> tuple[int, str] | None:
    """The number, and the limit that sets it. Above `wanted`, the number may be too low."""
    address_space, processes = resource_limits()
    found = [(left, "the cgroup's pids.max") for left in _left_in_cgroups()]
    if address_space != resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        room = address_space - used - _SPARE + _MALLOC_ARENA
        found.append((room // (stack_size + _MALLOC_ARENA), "RLIMIT_AS"))
    if processes != resource.RLIM_INFINITY and os.getuid() != 0:
        found.append((_left_for_user(processes, wanted), "RLIMIT_NPROC"))
    return min(((max(left, 0), cause) for left, cause in found), default=None)


def _left_for_user(limit: int, wanted: int) -> int:
    everyones = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    if limit - everyones > wanted:
        return limit - everyones
    own = 0
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended, or is hidden
            status = Path("/proc", process, "status").read_bytes()
            if int(status.partition(b"\nUid:")[2].split()[0]) == os.getuid():
                own += int(status.partition(b"\nThreads:")[2].split()[0])
    return limit - own


def _left_in_cgroups() -> Iterator[int]:
    """A limit on any ancestor counts too."""
    with contextlib.suppress(FileNotFoundError):  # a kernel without cgroups
        for line in Path("/proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "pids"):
                continue
            for group in (Path(path), *Path(path).parents):
                folder = f"/sys/fs/cgroup/{controllers}{group}"
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    most = int(Path(folder, "pids.max").read_text())
                    yield most - int(Path(folder, "pids.current").read_text())
