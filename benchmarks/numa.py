"""Times a memory-bound job on each NUMA node, with its pages local, remote and interleaved."""

import argparse
import platform
import statistics
import time

import numpy as np

import pytbbobs as tbb

BLOCK = 2**19  # numbers; long enough that the GIL is seldom wanted


def gigabytes_a_second(arena: tbb.TaskArena, numbers: np.ndarray) -> float:
    """Reads the array once, on all the arena's threads."""
    highest = []

    def read(part: range) -> None:
        highest.append(numbers[part.start : part.stop].max())

    start = time.perf_counter()
    arena.execute(tbb.parallel_for, range(len(numbers)), read, BLOCK)
    seconds = time.perf_counter() - start
    if set(highest) != {1}:
        raise AssertionError("the job gave a wrong result")
    return numbers.nbytes / seconds / 1e9


def ones(nbytes: int, where: tbb.Constraints) -> np.ndarray:
    numbers = np.frombuffer(tbb.memory.allocate(nbytes, where), np.float64)
    numbers.fill(1)
    return numbers


def arrays_by_node(nbytes: int) -> dict[int, np.ndarray]:
    """Those nodes that have both CPUs and memory for this process."""
    arrays = {}
    for node in sorted({cpu.os_numa_id for cpu in tbb.info.topology().cpus}):
        try:
            arrays[node] = ones(nbytes, tbb.Constraints(os_numa_id=node))
        except OSError as error:
            print(f"Node {node} is left out: {error}")
    return arrays


def report(node: int, arrays: dict[str, np.ndarray], rounds: int) -> None:
    """The first array is the local one. They take turns, so that slow spells hit them all."""
    arena = tbb.TaskArena(tbb.Constraints(os_numa_id=node))
    gigabytes_a_second(arena, arrays["local"])  # starts the threads
    samples = [[gigabytes_a_second(arena, each) for each in arrays.values()] for _ in range(rounds)]
    print(f"\n{arena.max_concurrency()} threads on node {node}")
    print(f"  {'pages':<20}{'GB/s':>8}  {'lowest to highest':<20}{'to local':>8}  pages by node")
    for (name, numbers), rates in zip(arrays.items(), zip(*samples, strict=True), strict=True):
        ratio = statistics.median(rate / row[0] for rate, row in zip(rates, samples, strict=True))
        spread = f"{min(rates):.3g} to {max(rates):.3g}"
        figures = f"{statistics.median(rates):>8.3g}  {spread:<20}{ratio:>7.2f}x"
        print(f"  {name:<20}{figures}  {tbb.memory.locate(numbers)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mib",
        type=int,
        default=2048,
        help="the size of each array, of which there is one for each node and one interleaved; "
        "keep it several times a node's caches (default: %(default)s)",
    )
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if min(options.mib, options.rounds) < 1:
        parser.error("--mib and --rounds must be 1 or more")
    print(platform.platform(), tbb.info.topology(), sep="\n\n", end="\n\n")
    nbytes = options.mib * 2**20
    by_node = arrays_by_node(nbytes)
    if not by_node:
        raise SystemExit("No node could be measured.")
    interleaved = {"interleaved": ones(nbytes, tbb.Constraints())} if len(by_node) > 1 else {}
    for node, local in by_node.items():
        remote = {f"remote, on node {n}": numbers for n, numbers in by_node.items() if n != node}
        report(node, {"local": local, **remote, **interleaved}, options.rounds)
    if not interleaved:
        print("\nThis process has only one NUMA node, so there is nothing remote to compare with.")


if __name__ == "__main__":
    main()
