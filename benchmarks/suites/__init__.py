"""The benchmark's problems. Each module's `rows(full)` yields its rows."""

import importlib

SUITES = (
    "whole_fits",
    "jobs",
    "first_draws",
    "series",
    "ragged",
    "subjects",
    "exits",
    "hidden_markov",
    "cliffs",
    "crossings",
    "gaussian",
    "whitened",
    "packed",
    "after_the_fit",
    "given_the_past",
    "scaling",
    "plain_jax",
)


def all_rows(full):
    for suite in SUITES:
        yield from importlib.import_module(f"{__name__}.{suite}").rows(full)
