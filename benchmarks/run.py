"""Runs the benchmarks. Thread counts follow the machine."""

import argparse
import platform
import sys
from pathlib import Path

import chains
import contenders
import growth
import harness
import overheads

import pytbbobs as tbb

SUITES = {
    "trivial": lambda: chains.trivial_cases(contenders.installed_peers()),
    "weighty": lambda: chains.weighty_cases(contenders.installed_peers()),
    "real": lambda: chains.real_cases(contenders.installed_peers()),
    "native": chains.native_cases,
    "executor": overheads.executor_cases,
    "execute": overheads.execute_cases,
    "waiting": overheads.waiting_cases,
    "growth": growth.time_cases,
    "memory": growth.memory_cases,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=9)
    default = Path("build/bench", sys.implementation.cache_tag + sys.abiflags)
    parser.add_argument("--out", type=Path, default=default)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()!r}")
    print(tbb.diagnostics())
    results = []
    for suite in options.suites or SUITES:
        for case in SUITES[suite]():
            results.append(harness.run_case(case, options.rounds))
            harness.print_result(results[-1])
    harness.save(results, {"platform": platform.platform(), **tbb.diagnostics()}, options.out)
    print(f"\nJSON and a plot are in {options.out}")
