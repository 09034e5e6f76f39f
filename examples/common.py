"""What the examples share: the command line and the plotting helpers."""

import argparse
from pathlib import Path

import numpy as np


def parse_args(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--figure",
        type=Path,
        default=Path("figures", parser.prog).with_suffix(".png"),
        help="where to save the plot (default: %(default)s)",
    )
    return parser.parse_args()


def plot_band(axes, x, draws, *, color, label, **line_style):
    """Plot the median of `draws` (one row a draw) inside their central 90% interval."""
    low, median, high = np.nanquantile(np.ma.filled(draws * 1.0, np.nan), [0.05, 0.5, 0.95], axis=0)
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    axes.plot(x, median, color=color, label=label, **line_style)


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")
