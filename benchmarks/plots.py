"""Draws the results."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter


def plot_cases(results: list[dict], path: Path) -> None:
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
    figure.savefig(path, dpi=100)


def plot_sweep(results: list[dict], interpreter: str, path: Path) -> None:
    """Each contender's speed over the first one's, by the size of the bodies."""
    kinds: dict[str, list[dict]] = {}
    for result in results:
        kinds.setdefault(result["sweep"][0], []).append(result)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for panel, (kind, cases) in zip(panels, kinds.items(), strict=True):
        first, *others = cases[0]["samples"]
        panel.axhline(1, color="black", linewidth=0.6)
        for name in others:
            speeds = [
                statistics.median(
                    base / own for base, own in zip(times[first], times[name], strict=True)
                )
                for times in (case["samples"] for case in cases)
            ]
            style = "o-" if "pytbbobs" in name else "s--"
            panel.plot([case["sweep"][1] for case in cases], speeds, style, label=name, ms=3)
        panel.set(xscale="log", xlabel="microseconds for each call")
        panel.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.set_title(f"{kind}, {interpreter}", fontsize=10)
    panels[0].set(ylabel=f"speed over a {first}", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)
