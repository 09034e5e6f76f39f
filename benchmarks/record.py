"""The full table, as a file, and the plot of its headline rows."""

import csv
from pathlib import Path

import jax
import matplotlib.pyplot as plt

from benchmarks import table

RESULTS = Path(__file__).with_name("results.csv")
PLOT = Path(__file__).parents[1] / "docs" / "figures" / "advantage.png"
PANELS = {
    "Cold start to 400 effective samples": ("job-fit ",),
    "Effective samples a second, once compiled": ("sampling ",),
    "One gradient": (
        "gradient kalman ",
        "gradient hmm 2000 k=4",
        "gradient var 1000x8",
        "gradient garch 3000",
        "gradient volatility-centred 3000",
        "gradient rossi-map 52x432",
        "gradient exit-at-150 8000x8",
        "gradient exit-never 8000x8",
    ),
}
KINDS = "NumPyro", "by hand", "dynamax", "dynestyx", "Stan", "Stan, already compiled"
COLORS = {kind: f"C{number}" for number, kind in enumerate(KINDS)}


def _device():
    return jax.devices()[0].device_kind


def _read():
    return list(csv.reader(RESULTS.read_text(encoding="utf-8").splitlines()))[1:]


def update(row, comparisons):
    """Replace what this device recorded for `row`."""
    lines = [line for line in _read() if (line[0], line[-1]) != (row.name, _device())]
    lines += [[*table.entries(row, each), _device()] for each in comparisons]
    with RESULTS.open("w", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [(*table.COLUMNS, "device"), *sorted(lines)]
        )


def _advantages(prefixes):
    """By row and kind of peer, over the best peer of that kind."""
    found = {}
    for name, _, peer, _, advantage, *_, device in _read():
        kinds = [kind for kind in KINDS if peer.startswith(kind)]
        if kinds and device == _device() and name.startswith(prefixes):
            label = name.split(" ", 1)[1].removesuffix(" compiled-stan")
            found.setdefault((label, kinds[-1]), []).append(float(advantage))
    return {key: min(values) for key, values in found.items()}


def plot():
    panels = {title: _advantages(prefixes) for title, prefixes in PANELS.items()}
    heights = [1 + len({name for name, _ in points}) for points in panels.values()]
    figure, column = plt.subplots(
        len(panels), figsize=(7.5, 7.5), sharex=True, height_ratios=heights, layout="constrained"
    )
    for axes, (title, points) in zip(column, panels.items(), strict=True):
        for (name, kind), advantage in points.items():
            axes.plot(advantage, name, "o", color=COLORS[kind])
        axes.axvline(1, color="k", lw=1)
        axes.set(title=title, xscale="log")
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as the peer")
    markers = [plt.Line2D([], [], marker="o", ls="", color=x) for x in COLORS.values()]
    figure.legend(markers, COLORS, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PLOT, dpi=90)
