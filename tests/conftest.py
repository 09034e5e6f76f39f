import gc
import json
import os
from collections import Counter, defaultdict
from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro import primitives

from scanflow._compat.jax_internals import QUICK_TO_COMPILE
from scanflow._tuning import tuned

gc.set_threshold(100_000)  # tracing makes millions of small objects


def pytest_addoption(parser):
    parser.addoption(
        "--compile-quickly",
        action="store_true",
        help="turn XLA's optimisations off, since most tests run a program only once",
    )
    parser.addoption(
        "--as-on-a-gpu", action="store_true", help="choose the programs that a GPU would get"
    )
    parser.addoption(
        "--most-cases",
        type=int,
        help="run only so many of a test's cases, evenly spaced, unless it is `every_case`",
    )


def pytest_configure(config):
    if config.getoption("compile_quickly"):
        jax.config.update("jax_disable_most_optimizations", True)
        if "xla_cpu_use_fusion_emitters" in QUICK_TO_COMPILE:
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker("slow")
    yield  # pytest selects by marker here
    # JAX's caches are cleared at each change to 64 bits, so those tests come first.
    items.sort(key=lambda item: "float64" not in item.fixturenames)
    if most := config.getoption("most_cases"):
        cases, dropped = defaultdict(list), []
        for item in items:
            if not (item.get_closest_marker("every_case") or item.get_closest_marker("artifacts")):
                cases[item.function].append(item)
        for own in cases.values():
            kept = np.linspace(0, len(own) - 1, most).round()
            if own[0].get_closest_marker("slow_after") and own[0].get_closest_marker("slow"):
                kept = kept[1:] if most > 1 else kept  # The quick tests have run its first case.
            dropped += [item for i, item in enumerate(own) if i not in kept]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def handler_stack_is_left_empty():
    yield
    left_over = list(primitives._PYRO_STACK)
    primitives._PYRO_STACK.clear()
    assert not left_over


@pytest.fixture(autouse=True)
def no_float32_copies(request, precisions=[]):  # noqa: B006  (the list outlasts a test)
    """JAX keeps its float32 copy of a NumPy array, and serves it once x64 is turned on."""
    precisions.append(64 if "float64" in request.fixturenames else 32)
    if precisions[-2:] == [32, 64]:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def chosen_programs(request):
    with tuned(favour_depth=request.config.getoption("as_on_a_gpu") or None):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def checking_leaks():
    """JAX searches the heap after each trace, so what other tests left there is set aside."""
    gc.freeze()
    with jax.checking_leaks():
        yield
    gc.unfreeze()


@pytest.fixture
def accelerator():
    """The forms of logarithmic depth, which devices other than the CPU take."""
    with tuned(favour_depth=True):
        yield


COMPACTED = {"worth_compacting": 0, "compaction_overhead": 0}
TUNINGS = {
    "as released": {},
    "every fast path": {
        "first_block": 1,
        "block_growth": 2,
        "largest_stored_block": 0,
        "worth_blocks": 0,
        "worth_a_branch": 0,
        "small_array": 0,
        "heavy_recurrence": 0,
        "most_states_without_matmul": 0,
    },
    "compacted": COMPACTED,
    "by depth": {"favour_depth": True, "first_block": 1, "most_harmless_nodes": 0},
    "every limit passed": {
        "largest_constant": 0,
        "longest_register": 1,
        "hoist_factor": 0,
        "most_elements_at_once": 0,
        "most_tree_elements": 0,
    },
}


@pytest.fixture
def some_tuning(request):
    """Thresholds that send short loops down every path. A module's cases take them in turn."""
    tests = [name for name in vars(request.module) if name.startswith("test_")]
    turn = tests.index(request.node.originalname) + max(request.node.callspec.indices.values())
    name = list(TUNINGS)[turn % len(TUNINGS)]
    print(f"tuning: {name}")  # shown if the test fails
    with tuned(**TUNINGS[name]):
        yield


@pytest.fixture(params=TUNINGS)
def each_tuning(request):
    with tuned(**TUNINGS[request.param]):
        yield


@pytest.fixture
def packing():
    """Every panel that can run as one long loop does."""
    with tuned(favour_depth=False, **COMPACTED):
        yield


@pytest.fixture
def processor():
    with tuned(favour_depth=False):
        yield


@pytest.fixture
def optimised(request):
    """Full XLA optimisation in any run, for tests that sample or read compiled programs."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", request.config.getoption("compile_quickly"))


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
