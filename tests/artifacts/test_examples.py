"""Each example runs from its command line and prints what an independent source expects."""

import re
import sys

import numpy as np
import pytest
from artifacts.commands import ROOT, run

pytestmark = pytest.mark.artifacts


@pytest.fixture
def script(tmp_path):
    def run_script(name, *options):
        return run(sys.executable, ROOT / "examples" / f"{name}.py", *options, cwd=tmp_path)

    return run_script


@pytest.fixture
def posterior(script, tmp_path):
    """Run an MCMC example, check its figure, and return its summary as {site: (mean, sd)}."""

    def fit(name):
        rows = re.findall(
            r"^(\w+(?:\[.*?\])?) +(-?\d\S*) +(\d\S*) .* [01]\.\d+$", script(name), re.M
        )
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return {site: (float(mean), float(sd)) for site, mean, sd in rows}

    return fit


def test_the_demo_is_within_half_a_standard_error_of_maximum_likelihood(posterior, reference):
    summary = posterior("recidivism")
    expected = reference("rossi")[1]["logit"]
    for site, coefficient in expected["coef"].items():
        standard_error = expected["se_observed_information"][site]
        assert summary[site][0] == pytest.approx(coefficient, abs=standard_error / 2), site


@pytest.mark.parametrize(
    "name, expected",
    [
        # Maximum likelihood, with the log variance integrated out on a grid.
        ("stochastic_volatility", {"mean": -0.39, "shock_sd": 0.125}),
        # Maximum likelihood by the forward algorithm.
        ("geyser", {"mean[0]": 59.20, "mean[1]": 82.48, "sd[0]": 9.22, "sd[1]": 6.22}),
        # The logistic regression of leaving on the last log bilirubin and the visit.
        ("ragged_panel", {"leave_logit": -2.882, "leave_slope": 0.583, "leave_trend": 0.135}),
        # Durbin and Koopman (2012), fitted to the record without gaps.
        ("nile_forecast", {"level_sd": 1469.1**0.5, "flow_sd": 15099**0.5}),
        # Least squares for each person, with no noise in the dynamics, and then the mean.
        ("theophylline", {"typical[0]": 0.479, "typical[1]": -2.431}),
        # Maximum likelihood for the differential equation, with a constant rate of infection.
        ("outbreak", {"recovery": 0.430}),
        # The values that the script simulates with.
        ("capture_recapture", {"survival": 0.75, "detection": 0.5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_fits_cover_the_known_values(posterior, name, expected):
    summary = posterior(name)
    for site, value in expected.items():
        mean, sd = summary[site]
        assert abs(mean - value) < 3 * sd, site


def test_pipeline_returns_at_each_stage_with_a_clean_gradient(script):
    output = script("pipeline")
    rows = re.findall(r"code (\d)  value (\S+)  gradient norm (\S+)  (.*)", output)
    codes, values, gradients = np.array([row[:3] for row in rows], float).T
    prices = [[10, 11, 10.5, 12, 12.5], [20, 21, 21.5, 23, 22]]
    correlation = np.corrcoef(np.diff(np.log(prices)))[0, 1]

    assert codes.tolist() == [0, 1, 2, 3]
    assert values == pytest.approx([-np.log(1 - correlation**2) / 2, 0, 0, 0], abs=1e-4)
    assert gradients[0] > 0 and not gradients[1:].any()
    for row, message in zip(rows, ["ok", "not positive", "never moves", "as one"], strict=True):
        assert message in row[3]
    assert "codes under vmap: [0 1 2 3]" in output


def flights_as_python_lists(height):
    velocity, flights = 0.0, [[]]
    for _ in range(200):
        flights[-1].append(height)
        velocity -= 9.81 * 0.02
        height += velocity * 0.02
        if height <= 0:
            height, velocity = 0.0, -0.8 * velocity
            flights.append([])
    return flights[:-1]


def test_trajectories_are_those_of_python_lists(script):
    output = script("trajectories")
    printed = np.array(re.findall(r"(\d+) records, peak (\S+) m", output), float)
    expected = [(len(flight), max(flight)) for flight in flights_as_python_lists(2.0)]
    np.testing.assert_allclose(printed, expected, atol=1e-3)
    bounces = np.array([len(flights_as_python_lists(height)) for height in (2.0, 4.0, 8.0)])
    assert f"under vmap: {bounces}" in output
