"""Reporting on a large trace, and opening its page."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bodies import increment
from harness import Case, Target

import pytbbobs as tbb

sys.path.append(str(Path(__file__).parents[1] / "tests" / "tracing"))
from browser import chromium

REPORT = """
import runpy
runpy.run_module("pytbbobs", run_name="__main__")
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def record(path: Path, events: int) -> tbb.Trace:
    with tbb.trace(path, max_events=events) as trace:
        tbb.Pipeline(range(events // 3)).map(increment).map(increment).map(str).run()
    return trace


def report_cases(path: Path) -> Iterator[Case]:
    def report() -> tuple[float, float]:
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", REPORT, "report", path], text=True)
        return time.perf_counter() - start, int(output.split()[-2]) / 1024

    record(path, 10**6)
    for index, (unit, most) in enumerate([("s", 3.3), ("MB", 215)]):
        measures = {"report": lambda index=index: report()[index]}
        targets = [Target("report", None, at_most=most)]
        yield Case("A report on a million events", unit, measures, targets, 3)


def page_cases(path: Path) -> Iterator[Case]:
    def seconds(action, *arguments) -> float:
        start = time.perf_counter()
        action(*arguments)
        browser.screenshot()  # so that it has been painted
        return time.perf_counter() - start

    page = path.with_suffix(".html")
    record(path, 400_000).save_html(page)
    with chromium() as browser:
        measures = {
            "open": lambda: seconds(browser.open, page),
            "zoom": lambda: seconds(browser, "keys['+']()"),
            "only the screenshot": lambda: seconds(int),
        }
        yield Case("A page of 400,000 events", "s", measures, [Target("open", None, at_most=2)], 3)


def cases() -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        yield from report_cases(Path(folder, "run.json"))
        if shutil.which("chromium"):
            yield from page_cases(Path(folder, "run.json"))
