"""NumPyro's tools for looking at a model see through the loop."""

from functools import partial

import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer.inspect import get_dependencies, get_model_relations
from numpyro.util import format_shapes
from support.runs import trace_of
from support.toy_models import PANEL, T, ar1

import scanflow as sf


@pytest.fixture(params=[None, 2], ids=["no exit", "exit"])
def model(request):
    def panel(stop_at):
        start = sample("start", dist.Normal())
        noise = sample("noise", dist.HalfNormal())
        with plate("series", 3):
            ar1(sf, PANEL[:, :3], init=start, noise=noise, stop_at=stop_at)

    return partial(panel, request.param)


def test_get_dependencies(model):
    parents = get_dependencies(model)["prior_dependencies"]
    assert set(parents) == {"start", "noise", "x", "y"}
    assert set(parents["x"]) == {"x", "start"}
    assert {"x", "noise"} <= set(parents["y"])


def test_get_model_relations(model):
    relations = get_model_relations(model)
    assert relations["observed"] == ["y"]
    assert relations["plate_sample"]["series"] == ["x", "y"]
    assert {"x", "noise"} <= set(relations["sample_sample"]["y"])


def test_render_model(model):
    graph = numpyro.render_model(model, render_distributions=True).source
    assert all(edge in graph for edge in ["start -> x", "x -> y", "noise -> y"])
    assert "noise -> x" not in graph
    assert numpyro.render_model(model, render_distributions=True).source == graph


def test_format_shapes(model):
    lines = format_shapes(trace_of(model), compute_log_prob=True).splitlines()
    rows = [line.split() for line in lines]
    first = rows.index(["y", "dist", str(T), "3", "|"])
    assert rows[first + 1 : first + 3] == [[row, str(T), "3", "|"] for row in ("value", "log_prob")]
