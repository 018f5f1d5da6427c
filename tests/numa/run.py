"""Runs a module's tests in the guest of tools/numa-vm: `run.py MODULE [PART_OF_A_NAME]`.

Starting pytest there, or an interpreter for each test, would take minutes. So this imports once and
forks for each test. pytbbobs has not been used by then, so a test may first confine its process.
"""

import faulthandler
import importlib
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytbbobs as tbb

TIMEOUT = 120


def passes(test):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    faulthandler.enable()
    # A watchdog thread would keep all the CPUs in a process that a test confines.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(TIMEOUT)
    try:
        test()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(module, part=""):
    warnings.simplefilter("error")
    # It moves pages when it likes, and hides those that it is sampling.
    Path("/proc/sys/kernel/numa_balancing").write_text("0")
    for name in ("ArenaExecutor", "PinningObserver", "Pipeline", "TaskGroup", "info", "memory"):
        getattr(tbb, name)
    names = vars(importlib.import_module(module))
    outcomes = []
    for name in [name for name in names if name.startswith("test_") and part in name]:
        start = time.monotonic()
        outcomes.append(passes(names[name]))
        verdict = "passed" if outcomes[-1] else "FAILED"
        print(f"{verdict} {time.monotonic() - start:4.1f}s {module}.{name}", flush=True)
    print(f"{module}: {sum(outcomes)} of {len(outcomes)} passed")
    return 0 if all(outcomes) and (outcomes or part) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
