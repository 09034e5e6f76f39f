"""The benchmark's problems. Each module's `rows(full)` yields its rows."""

from benchmarks.suites import exits, hidden_markov, plain_jax, ragged, scaling, series


def all_rows(full):
    for suite in series, ragged, exits, hidden_markov, scaling, plain_jax:
        yield from suite.rows(full)
