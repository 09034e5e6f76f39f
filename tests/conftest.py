import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro import primitives

# Most tests compile a program once and run it once, so compile time is what matters.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def handler_stack_is_left_empty():
    yield
    left_over = list(primitives._PYRO_STACK)
    primitives._PYRO_STACK.clear()
    assert not left_over


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def optimised():
    """Full XLA optimisation, for tests that run long chains or read compiled programs."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def reference():
    """Load a reference data set as (columns, expected values); empty cells are NaN."""
    root = os.environ.get("SCANFLOW_REFERENCE_DATA")
    if not root:
        pytest.skip("SCANFLOW_REFERENCE_DATA does not point to the reference data")

    def load(name):
        folder = Path(root, name)
        columns = np.genfromtxt(folder / "data.csv", delimiter=",", names=True)
        return columns, json.loads((folder / "reference.json").read_text())

    return load
