"""What `sf.plot` draws, read back from Matplotlib's artists and compared with NumPy."""

import subprocess
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num
from numpy.testing import assert_allclose, assert_array_equal

import scanflow as sf

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]
MONTHS = np.arange("2020-01", "2020-07", dtype="datetime64[M]").astype("datetime64[s]")


@pytest.fixture(autouse=True)
def figures_are_closed():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def normal(*series):
    return np.random.default_rng(0).normal(size=(40, 6, *series))


def artist(panel, label):
    (found,) = (x for x in panel.get_children() if x.get_label() == label)
    return found


def fan(panel):
    """The five quantiles that the panel shows at each step, with NaN where it shows none."""
    steps, median = artist(panel, "median").get_xydata().T

    def edges(label):
        corners = np.vstack([[np.nan] * 2, *(x.vertices for x in artist(panel, label).get_paths())])
        heights = [corners[corners[:, 0] == step, 1] for step in steps]
        return np.transpose([(x.min(), x.max()) if x.size else (np.nan, np.nan) for x in heights])

    (lowest, highest), (low, high) = edges("90%"), edges("50%")
    return np.array([lowest, low, median, high, highest])


@pytest.mark.parametrize(
    "convert",
    [np.asarray, jnp.asarray, np.ndarray.tolist, lambda x: (3 * x).astype(int), lambda x: x > 0],
    ids=["numpy", "jax", "list", "integer", "boolean"],
)
def test_one_series_gives_one_axes_with_its_quantiles(convert):
    draws = convert(normal())
    panel = sf.plot(draws)
    assert_allclose(fan(panel), np.quantile(np.asarray(draws, float), LEVELS, axis=0))
    assert_array_equal(artist(panel, "median").get_xdata(), np.arange(6))
    assert len(panel.lines) == 1 and not panel.get_title()


@pytest.mark.parametrize("kind", ["nan", float, int, bool])
def test_dead_entries_are_left_out(kind):
    values = (3 * normal()).astype(float if kind == "nan" else kind)
    is_dead = np.arange(40)[:, None] >= [40, 25, 0, 10, 1, 0]
    if kind == "nan":
        draws = np.where(is_dead, np.nan, values)
    else:
        draws = np.ma.masked_array(values, is_dead)
    expected = np.full((5, 6), np.nan)
    for step in 0, 1, 3, 4:
        expected[:, step] = np.quantile(values[~is_dead[:, step], step].astype(float), LEVELS)
    assert_allclose(fan(sf.plot(draws)), expected)


def test_a_series_that_is_all_dead_has_an_empty_panel():
    assert np.isnan(fan(sf.plot(np.ma.masked_all((40, 6))))).all()


def test_a_few_infinite_draws_are_ranked_like_others():
    draws = normal()
    draws[0], draws[:, -1] = np.inf, np.inf
    assert_allclose(fan(sf.plot(draws))[:, :-1], np.quantile(draws[:, :-1], LEVELS, axis=0))


def test_a_step_between_dead_ones_is_visible():
    draws = normal()
    draws[:, [2, 4]] = np.nan
    panel = sf.plot(draws)
    assert_array_equal(np.flatnonzero(artist(panel, "median").get_markevery()), [3, 5])
    bars = np.array(panel.collections[1].get_segments())
    assert_allclose(bars[..., 1].T, np.quantile(draws[:, [3, 5]], [0.05, 0.95], axis=0))


def test_the_first_twelve_series_get_a_panel_each():
    draws, data = normal(3, 5), normal(2, 4)[0, :3]
    panels = sf.plot(draws, data)
    assert panels.shape == (12,) and list(panels) == panels[0].figure.axes
    assert panels[0].figure.get_suptitle() == "The first 12 of 15 series"
    for number, panel in enumerate(panels):
        i, j = divmod(number, 5)
        assert panel.get_title() == f"series {i}, {j}"
        assert_allclose(fan(panel), np.quantile(draws[:, :, i, j], LEVELS, axis=0))
        if i < 2 and j < 4:
            assert_allclose(artist(panel, "data").get_ydata(), data[:, i, j])
        else:
            assert len(panel.lines) == 1


@pytest.mark.parametrize("series", [(), (1,)], ids=["no axis", "an axis of one"])
@pytest.mark.parametrize(
    "data",
    [
        [1, np.nan, 0],
        np.ma.masked_equal([1, 9, 0], 9),
        pd.Series([True, pd.NA, False], dtype="boolean"),
        pd.DataFrame({"sales": [1, pd.NA, 0]}, dtype="Int64"),
    ],
    ids=["list", "masked", "Series", "DataFrame"],
)
def test_short_data_with_a_gap_start_at_the_first_step(data, series):
    points = artist(sf.plot(normal(*series), data, x=range(10, 16)), "data")
    assert_array_equal(points.get_xydata(), [[10, 1], [11, np.nan], [12, 0]])
    assert points.get_linestyle() == "None"


def test_column_names_are_titles():
    table = pd.DataFrame({"north": [1.0, 2.0], "south": pd.array([pd.NA, 3], "Int64")})
    panels = sf.plot(normal(3), table)
    assert [panel.get_title() for panel in panels] == ["north", "south", "series 2"]
    assert_array_equal(artist(panels[1], "data").get_ydata(), [np.nan, 3])


@pytest.mark.parametrize(
    "x",
    [
        MONTHS.astype("datetime64[M]"),
        [moment.date() for moment in MONTHS.tolist()],
        pd.DatetimeIndex(MONTHS),
        pd.DatetimeIndex(MONTHS, tz="UTC").tz_convert("Asia/Tokyo"),
        pd.period_range("2020-01", periods=6, freq="M"),
        pd.Series(MONTHS, index=range(5, 11)),
        pd.Series(pd.period_range("2020-01", periods=6, freq="M")),
    ],
    ids=["datetime64", "date", "index", "zoned", "periods", "Series", "Series of periods"],
)
def test_dates_label_the_steps(x):
    panel = sf.plot(normal(), np.ones(4), x=x)
    assert_allclose(artist(panel, "median").get_xydata()[:, 0], date2num(MONTHS))
    assert_allclose(artist(panel, "data").get_xydata()[:, 0], date2num(MONTHS[:4]))
    assert_allclose(fan(panel), np.quantile(normal(), LEVELS, axis=0))
    assert "Mar" in [label.get_text() for label in panel.get_xticklabels()]


@pytest.mark.parametrize("convert", [list, pd.Series, pd.Categorical])
def test_strings_label_the_steps_even_if_they_repeat(convert):
    names = ["Q1", "Q2", "Q3", "Q4", "Q1", "Q2"]
    panel = sf.plot(normal(), x=convert(names))
    assert_array_equal(artist(panel, "median").get_xdata(), np.arange(6))
    ticks = {int(x.get_position()[0]): x.get_text() for x in panel.get_xticklabels()}
    shown = {step: text for step, text in ticks.items() if text}
    assert len(shown) > 2 and shown.items() <= dict(enumerate(names)).items()


def test_given_axes_are_used_in_order_and_keep_their_titles():
    figure, grid = plt.subplots(2, 2)
    grid[0, 1].set_title("mine")
    panels = sf.plot(normal(3), ax=grid)
    assert list(panels) == list(grid.flat[:3]) and not grid[1, 1].has_data()
    assert [panel.get_title() for panel in panels] == ["series 0", "mine", "series 2"]
    assert plt.get_fignums() == [figure.number]


def test_a_second_fan_takes_the_next_colour():
    panel = sf.plot(normal(), np.ones(6))
    assert sf.plot(normal() + 1, ax=panel) is panel
    first, _, second = panel.lines
    assert first.get_color() != second.get_color()


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"draws": {"y": normal()}}, TypeError, r"keys \['y'\].*draws\[name\]"),
        ({"draws": object()}, TypeError, "is object.*one site's draws"),
        ({"draws": np.ones(40)}, ValueError, r"has \(40,\).*inside a loop"),
        ({"draws": np.ones((0, 6))}, ValueError, "no empty axis"),
        ({"data": {"y": np.ones(6)}}, TypeError, r"data\[name\]"),
        ({"data": pd.DataFrame({"day": MONTHS, "y": 1.0})}, TypeError, "pass dates as `x`"),
        ({"data": np.ones((7, 2))}, ValueError, r"\(7, 2\), but one draw has \(6, 2\)"),
        ({"data": np.ones((2, 6))}, ValueError, "swapaxes"),
        ({"data": np.ones(6)}, ValueError, r"shape \(6,\)"),
        ({"x": range(4)}, ValueError, "6 steps.*forecast included"),
        ({"ax": "left"}, TypeError, "is str.*plt.subplots"),
    ],
)
def test_misuse_is_explained_before_a_figure_opens(arguments, error, message):
    with pytest.raises(error, match=message):
        sf.plot(**{"draws": normal(2), **arguments})
    assert not plt.get_fignums()


def test_too_few_axes():
    with pytest.raises(ValueError, match=r"need 2 panels, but ax holds 1.*plt.subplots\(2\)"):
        sf.plot(normal(2), ax=plt.gca())


def test_a_missing_matplotlib_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        sf.plot(normal())


@pytest.mark.slow
def test_importing_scanflow_does_not_import_matplotlib():
    code = "import sys, scanflow; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("index", [pd.DatetimeIndex(MONTHS), pd.PeriodIndex(MONTHS, freq="M")])
def test_dated_data_are_drawn_at_their_own_dates(index):
    data = pd.Series(np.arange(6.0), index)
    held_out, whole = sf.plot(normal(), data[4:], x=index), sf.plot(normal(), data)
    assert_allclose(artist(held_out, "data").get_xydata().T, [date2num(MONTHS[4:]), [4, 5]])
    assert_allclose(artist(whole, "median").get_xydata()[:, 0], date2num(MONTHS))
    assert_array_equal(artist(sf.plot(normal(), data[:2]), "data").get_xdata(), [0, 1])
