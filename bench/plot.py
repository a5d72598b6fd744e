#!/usr/bin/env python3
"""Draws the JSON of affine-bench: for each case, how many times as long as the first contender each other one takes."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

MARKERS = "os^DvP*X"
INCHES_PER_CASE = 0.22
MAX_NAME_LENGTH = 48


def format_label(case: dict[str, Any]) -> str:
    """A layer's name comes from a file, so it is quoted, escaped and truncated."""
    layers = case.get("layers")
    return f"{json.dumps(layers[0][-MAX_NAME_LENGTH:]) if layers else case['suite']}  {case['case']}"


def get_microseconds(case: dict[str, Any], contender: str, mode: str) -> float:
    """0 if the contender was not timed."""
    return float(case.get("results", {}).get(contender, {}).get(mode, {}).get("microseconds", 0))


def draw_ratios(labels: list[str], series: dict[str, dict[int, float]], title: str, axis_label: str) -> Figure:
    """Each series maps an index into `labels` to a ratio."""
    figure = Figure(figsize=(10, 1.6 + INCHES_PER_CASE * len(labels)), layout="constrained")
    axes = figure.subplots()
    for index, (name, ratios) in enumerate(series.items()):
        if ratios:
            axes.plot(list(ratios.values()), list(ratios), MARKERS[index % len(MARKERS)], label=name, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(axis_label)
    axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    return figure


def draw_run(run: dict[str, Any]) -> Figure:
    mode = "graph" if run["device"] == "cuda" else "plain"
    first, *others = run["contenders"]
    cases = [case for case in run["cases"] if get_microseconds(case, first, mode)]
    if not cases or not others:
        raise ValueError("a plot needs two contenders, and a case that the first has run")
    series = {
        name: {
            row: get_microseconds(case, name, mode) / get_microseconds(case, first, mode)
            for row, case in enumerate(cases)
            if get_microseconds(case, name, mode)
        }
        for name in others
    }
    title = run["machine"] + ("\nA quick run: these are not measurements" if run["quick"] else "")
    axis_label = f"time over {first}'s: right of the line, {first} is faster"
    return draw_ratios([format_label(case) for case in cases], series, title, axis_label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from affine-bench --json")
    parser.add_argument("image", type=Path, help="a .svg, .png or .pdf file to write")
    arguments = parser.parse_args()
    try:
        run = json.loads(arguments.results.read_bytes())
        if not isinstance(run, dict) or run.get("affine_bench") != 1:
            raise ValueError("it is not from this version of affine-bench")
        draw_run(run).savefig(arguments.image)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot plot {arguments.results}: {error}\n")


if __name__ == "__main__":
    main()
