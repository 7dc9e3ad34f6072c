"""Draws the README's chart from what `race.py --json` saved. It needs matplotlib.

    python benchmarks/chart.py docs/race.json docs/images/race.svg

A bar is a server's median, and the line on it runs from its lowest round to its highest.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PANELS = {
    "decode": "One stream\ntokens a second",
    "prefill": "A long prompt\ntokens a second",
    "batch": "A batch of 16\ntokens a second",
    "start": "Start to first token\nseconds; less is better",
}
OURS, THEIRS = "#d9531e", "#a3abb5"


def draw_panel(axes, runs, column):
    longest = max(each[column] for rounds in runs.values() for each in rounds)
    for name, rounds in runs.items():
        figures = [each[column] for each in rounds]
        median = statistics.median(figures)
        axes.barh(name, median, height=0.65, color=OURS if name.startswith("stoker") else THEIRS)
        axes.plot([min(figures), max(figures)], [name, name], color="#333333", linewidth=0.8)
        label = f"{median:,.0f}" if median >= 10 else f"{median:.2f}"
        axes.text(max(figures) + 0.03 * longest, name, label, verticalalignment="center")
    axes.set_title(PANELS[column], loc="left", fontsize="medium")
    axes.set(xlim=(0, 1.25 * longest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("race", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    runs = json.loads(args.race.read_text())

    matplotlib.rcParams["svg.hashsalt"] = "stoker"  # the same figures give the same file
    figure = Figure(figsize=(9, 0.7 + 0.35 * len(runs)), layout="constrained")
    panels = figure.subplots(ncols=len(PANELS), sharey=True)
    for axes, column in zip(panels, PANELS, strict=True):
        draw_panel(axes, runs, column)
    panels[0].invert_yaxis()
    figure.savefig(args.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
