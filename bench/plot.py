"""Plots a table that --save wrote against its peers and the peak: python bench/plot.py IN OUT."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLOURS = ("#d1410c", "#33516b", "#7a9bb8", "#c2d3e2")  # The subject's first.
GROUP = 0.8  # The width of one shape's bars.


def plot(results: dict[str, Any]) -> Figure:
    rows, peak, machine = results["rows"], results["peak"], results["machine"]
    subject, *peers = names = list(rows[0]["values"])
    shares = {
        name: np.array([row["flops"] / row["values"][name] / peak for row in rows])
        for name in names
    }
    speed_ups = shares[subject] / np.max([shares[peer] for peer in peers], axis=0)
    places, width = np.arange(len(rows)), GROUP / len(names)

    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    for n, (name, colour) in enumerate(zip(names, COLOURS, strict=False)):
        left = places - GROUP / 2 + n * width
        bars = axes.bar(left, shares[name], width, align="edge", color=colour, label=name)
        if name == subject:
            labels = [f"{ratio:.1f}\N{MULTIPLICATION SIGN}" for ratio in speed_ups]
            axes.bar_label(bars, labels, padding=2, color=colour, fontweight="bold", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.annotate(f"peak: {peak / 1e9:.0f} GFLOP/s", (-0.55, 1.015), fontsize=9)
    axes.set(xlim=(-0.6, len(rows) - 0.4), ylim=(0, 1.2), ylabel="share of the measured peak")
    axes.set_xticks(places, [row["case"] for row in rows], fontsize=8.5)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    mean = statistics.geometric_mean(speed_ups)
    title = f"{results['table']['title']}: {mean:.2f} times the fastest peer in the geometric mean"
    axes.set_title(title, loc="left")
    axes.set_xlabel(f"{machine['cpu']}; {machine['threads']} threads", loc="right", fontsize=9)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="such as bench/results/inference-float32.json")
    parser.add_argument("image", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    if not results["peak"] or len(results["rows"][0]["values"]) < 2:
        parser.error(f"{options.results} needs rates and peers to be plotted")
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fused-lstm"}):
        plot(results).savefig(options.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
