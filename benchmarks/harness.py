"""Runs contenders in turn, round after round, and reports medians and ratios."""

import gc
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Measure = Callable[[], float]


@dataclass
class Target:
    """`numerator`'s figure over `denominator`'s, or the figure itself, must lie within bounds."""

    numerator: str
    denominator: str | None
    at_least: float | None = None
    at_most: float | None = None


@dataclass
class Case:
    name: str
    unit: str
    contenders: dict[str, Measure]
    targets: list[Target] = field(default_factory=list)
    most_rounds: int = 1000


def timed(run: Callable[[], object], expected: object, units: int) -> Measure:
    """Microseconds for each unit. A wrong result stops the benchmark."""

    def measure() -> float:
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        if result != expected:
            raise AssertionError(f"{run} gave a wrong result")
        return seconds / units * 1e6

    return measure


def run_case(case: Case, rounds: int) -> dict:
    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    for _ in range(min(rounds, case.most_rounds)):
        for name, measure in case.contenders.items():
            gc.collect()
            time.sleep(0.01)  # lets the last contender's threads stop spinning
            samples[name].append(measure())
    targets = []
    for target in case.targets:
        if target.numerator not in samples or target.denominator not in (None, *samples):
            continue
        values = samples[target.numerator]
        if target.denominator:
            # Within a round, so that the machine's slow spells cancel out.
            values = [a / b for a, b in zip(values, samples[target.denominator], strict=True)]
        value = statistics.median(values)
        met = (target.at_least or 0) <= value <= (target.at_most or float("inf"))
        targets.append({**vars(target), "value": value, "met": met})
    return {"name": case.name, "unit": case.unit, "samples": samples, "targets": targets}


def print_result(result: dict) -> None:
    print(f"\n{result['name']} ({result['unit']}: median, lowest to highest, ratio to the first)")
    first = statistics.median(next(iter(result["samples"].values())))
    for name, values in result["samples"].items():
        median = statistics.median(values)
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(f"  {name:<32}{median:>10.3g}  {spread:<22}{median / (first or 1):>8.2f}x")
    for target in result["targets"]:
        subject = " / ".join(filter(None, [target["numerator"], target["denominator"]]))
        bound = f">= {target['at_least']}" if target["at_least"] else f"<= {target['at_most']}"
        verdict = "met" if target["met"] else "MISSED"
        print(f"  target: {subject} = {target['value']:.3g} ({bound}) {verdict}", flush=True)


def save(results: list[dict], machine: dict, folder: Path) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({**machine, "cases": results}, indent=1))
    heights = [len(result["samples"]) + 1 for result in results]
    figure = Figure(figsize=(9, 0.24 * sum(heights) + 0.6 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        for row, (name, values) in enumerate(result["samples"].items()):
            colour = "#e8892b" if "pytbbobs" in name else "#3b76b8"
            panel.plot([min(values), max(values)], [row, row], color=colour)
            panel.plot(statistics.median(values), row, "o", color=colour)
        panel.set_yticks(range(len(result["samples"])), list(result["samples"]), fontsize=8)
        panel.set_ylim(len(result["samples"]) - 0.5, -0.5)
        panel.set_title(f"{result['name']} ({result['unit']})", fontsize=9, loc="left")
        figures = [value for values in result["samples"].values() for value in values]
        if max(figures) > 20 * min(figures) > 0:
            panel.set_xscale("log")
        else:
            panel.set_xlim(left=0)
    figure.savefig(folder / "results.png", dpi=100)
