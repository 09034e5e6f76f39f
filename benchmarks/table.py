"""The report, as Markdown."""

import os
import platform
from importlib.metadata import version

import jax

from benchmarks.measures import three_digits

COLUMNS = ("row", "scanflow", "peer", "peer's figure", "ratio", "target", "met")
VERDICTS = {True: "yes", False: "**no**", None: ""}


def _cells(*cells):
    return "| " + " | ".join(cells) + " |"


def _ratio(value):
    return f"1/{three_digits(1 / value)}" if 0 < value < 0.8 else three_digits(value)


def header():
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "numpyro", "funsor", "equinox", "dynamax")
    )
    return "\n".join(
        [
            f"Device: {jax.devices()[0].device_kind} ({platform.machine()} host, "
            f"{os.cpu_count()} cores), {jax.numpy.result_type(float)}. {versions}.",
            "A ratio is scanflow's cost over the peer's: 1/4 means four times as fast.",
            "",
            _cells(*COLUMNS),
            _cells("---", "---:", "---", "---:", "---:", "---:", "---"),
        ]
    )


def line(row, comparison):
    return _cells(
        row.name,
        row.measure.show(comparison.our_cost),
        comparison.peer,
        row.measure.show(comparison.peer_cost),
        _ratio(comparison.ratio),
        "" if comparison.target is None else f"≤ {_ratio(comparison.target)}",
        VERDICTS[comparison.met],
    )


def failure(row, error):
    return _cells(row.name, f"**failed**: {type(error).__name__}", *[""] * (len(COLUMNS) - 2))


def footer(comparisons, failures, seconds):
    verdicts = [each.met for each in comparisons if each.met is not None]
    return (
        f"\n{sum(verdicts)} of {len(verdicts)} targets met; "
        f"{failures} rows failed; {seconds:.0f} s in all."
    )
