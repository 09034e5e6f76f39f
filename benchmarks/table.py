"""The report, as Markdown."""

import os
import platform
from importlib.metadata import version

import jax

from benchmarks.measures import three_digits

COLUMNS = ("row", "scanflow", "peer", "peer's figure", "advantage", "target", "met")
VERDICTS = {True: "yes", False: "NO", None: ""}


def cells(*texts):
    return "| " + " | ".join(texts) + " |"


def header():
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "numpyro", "funsor", "equinox", "dynamax")
    )
    return "\n".join(
        [
            f"Device: {jax.devices()[0].device_kind} ({platform.machine()} host, "
            f"{os.cpu_count()} cores), {jax.numpy.result_type(float)}. {versions}.",
            "The advantage is the peer's cost over scanflow's: 4 means four times as fast.",
            "",
            cells(*COLUMNS),
            cells("---", "---:", "---", "---:", "---:", "---:", "---"),
        ]
    )


def entries(row, comparison):
    return (
        row.name,
        row.measure.show(comparison.our_cost),
        comparison.peer,
        row.measure.show(comparison.peer_cost),
        three_digits(comparison.advantage),
        "" if comparison.target is None else three_digits(1 / comparison.target),
        VERDICTS[comparison.met],
    )


def line(row, comparison):
    return cells(*entries(row, comparison))


def failure(row, error):
    return cells(row.name, f"**failed**: {type(error).__name__}", *[""] * (len(COLUMNS) - 2))


def footer(comparisons, failures, seconds):
    verdicts = [each.met for each in comparisons if each.met is not None]
    return (
        f"\n{sum(verdicts)} of {len(verdicts)} targets met; "
        f"{failures} rows failed; {seconds:.0f} s in all."
    )
