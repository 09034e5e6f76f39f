"""Print a Markdown table that compares scanflow with its peers.

A ratio is the peer's cost over scanflow's, so higher is better. The exit status is 1 when a row
fails to run or its values disagree; a missed target only shows in the table.
"""

import argparse
import sys
import time
import traceback

import jax

from benchmarks import record, table
from benchmarks.suites import all_rows


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "fragments",
        nargs="*",
        help="run the rows whose name contains any of these; "
        'a quoted one, like "gradient hmm", needs all its words',
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="add the slow rows: NumPyro's enumeration, whole NUTS runs, 100,000 steps",
    )
    parser.add_argument(
        "--record", action="store_true", help="write these rows to results.csv, and redraw its plot"
    )
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    return parser.parse_args()


def matches(name, fragments):
    return not fragments or any(
        all(word in name for word in fragment.lower().split()) for fragment in fragments
    )


def main():
    arguments = parse_arguments()
    # A GPU would otherwise multiply matrices at a precision that the agreement checks reject.
    jax.config.update("jax_default_matmul_precision", "float32")
    rows = [row for row in all_rows(arguments.full) if matches(row.name, arguments.fragments)]
    if not rows:
        return "No row matches. --list prints the names, and --full adds the slow rows."
    if arguments.list:
        print(*(row.name for row in rows), sep="\n")
        return 0

    print(table.header(), flush=True)
    start, results, failures = time.perf_counter(), [], 0
    for row in rows:
        try:
            comparisons = row.run()
        except Exception as error:  # One broken row should not cost the rest of a long run.
            traceback.print_exc()
            print(table.failure(row, error), flush=True)
            failures += 1
            continue
        print(*(table.line(row, each) for each in comparisons), sep="\n", flush=True)
        results += comparisons
        if arguments.record:
            record.update(row, comparisons)
    if arguments.record:
        record.plot()
    print(table.footer(results, failures, time.perf_counter() - start))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
