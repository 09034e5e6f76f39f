"""What the examples share: the command line and the saving of figures."""

import argparse
from pathlib import Path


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


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")
