"""Fan charts of one site's draws over time. Matplotlib is imported only when one is drawn."""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from scanflow._data import as_labels, as_numpy
from scanflow._types import Shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 12
_TIME_FIRST = (
    "If time comes after the series, as under sf.map, pass `draws.swapaxes(1, 2)` and `data.T`."
)


def plot(
    draws: ArrayLike,
    data: ArrayLike | None = None,
    *,
    x: ArrayLike | None = None,
    ax: "Axes | Sequence[Axes] | np.ndarray | None" = None,
) -> "Axes | np.ndarray":
    """Draw the median and the central 50% and 90% bands of one site's draws over time.

    Each of the first 12 series gets a panel.

    Args:
        draws: an array of shape `(draw, time, *series)`. Masked and NaN entries are left out.
        data: an array or pandas object of shape `(time, *series)`, drawn as points. It lines up
            with the draws from index 0, and may have fewer steps or series than they do. If both
            its index and `x` hold dates, each point is drawn at its own date instead.
        x: a number, date, period or string for each step of the draws. The default is the dates of
            the data if they cover every step, and otherwise counts from 0.
        ax: the Matplotlib axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The `Axes` of a single series, or else a flat array of the `Axes` that were drawn on.
    """
    try:
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError(
            "sf.plot needs Matplotlib, which could not be imported. Run `pip install matplotlib`."
        ) from error

    draws = _checked_draws(draws)
    series = draws.shape[2:]
    indices = list(islice(np.ndindex(series), _MOST_PANELS))
    points = None if data is None else _checked_data(data, draws.shape[1:])
    dates = _dates_of(data)
    if x is None and dates is not None and len(dates) == draws.shape[1]:
        x = dates
    steps, labels = _positions(x, draws.shape[1])
    at = dates if dates is not None and _are_dates(steps) else steps
    titles = _titles(data, indices)
    if ax is None:
        panels = _new_panels(len(indices), math.prod(series), steps)
    else:
        panels = _given_panels(ax, len(indices))

    for panel, index, title in zip(panels, indices, titles, strict=True):
        _draw_fan(panel, steps, _quantiles(draws[:, :, *index]))
        if points is not None and np.less(index, points.shape[1:]).all():
            panel.plot(at[: len(points)], points[:, *index], "k.", markersize=4, label="data")
        if labels:
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            panel.xaxis.set_major_formatter(lambda step, _: labels.get(step, ""))
        if not panel.get_title():
            panel.set_title(title)
    return panels[0] if len(panels) == 1 else panels


def _checked_draws(draws: Any) -> np.ndarray:
    """The draws as a NumPy array that keeps its mask, so that only the panels' part is copied."""
    _refuse_dict(draws, "draws")
    array = np.asanyarray(draws)
    if as_numpy(array.flat[:1]) is None:
        raise TypeError(
            f"draws must be an array of numbers, but is {type(draws).__name__} of {array.dtype}. "
            "Pass one site's draws, such as `posterior.replicate(key)['y']`."
        )
    if array.ndim < 2 or array.size == 0:
        raise ValueError(
            f"draws must have the shape (draw, time, *series) with no empty axis, but has "
            f"{array.shape}. Pass a site from inside a loop, or `path[None]` for a single path."
        )
    return array


def _checked_data(data: Any, shape: Shape) -> np.ndarray:
    """The data as floats with NaN at gaps, and with as many axes as one draw, of `shape`."""
    _refuse_dict(data, "data")
    array = as_numpy(data)
    if array is None:
        raise TypeError(
            f"data must be an array of numbers, but is {type(data).__name__} of "
            f"{np.asarray(data).dtype}. Select the numeric columns, and pass dates as `x`."
        )
    given = array.shape
    if array.ndim and math.prod(given[1:]) == math.prod(shape[1:]) == 1:
        array = array.reshape(len(array), *shape[1:])
    if array.ndim != len(shape) or np.greater(array.shape, shape).any():
        raise ValueError(
            f"data has the shape {given}, but one draw has {shape}. Both must be (time, *series), "
            "and the data may be shorter on any axis but not longer. Select the same steps and "
            f"series from both. {_TIME_FIRST}"
        )
    return array.astype(float)


def _refuse_dict(value: Any, what: str) -> None:
    if isinstance(value, Mapping):
        raise TypeError(
            f"sf.plot draws one site, but {what} is a dict with the keys {list(value)}. "
            f"Pass one of its entries, as `{what}[name]`."
        )


def _are_dates(labels: np.ndarray) -> bool:
    return len(labels) > 0 and isinstance(labels[0], (date, np.datetime64))


def _dates_of(data: Any) -> np.ndarray | None:
    """The index of a pandas object, if it holds dates or periods."""
    index = as_labels(data.index if hasattr(data, "loc") and hasattr(data, "index") else [])
    return index if _are_dates(index) else None


def _positions(x: Any, length: int) -> tuple[np.ndarray, dict[int, str]]:
    """Where each step lies on the horizontal axis, and the tick labels if `x` holds strings."""
    steps: np.ndarray = np.arange(length) if x is None else as_labels(x)
    if steps.shape != (length,):
        raise ValueError(
            f"x has the shape {steps.shape}, but the draws have {length} steps on axis 1. Give "
            f"one label for each step, those of a forecast included. {_TIME_FIRST}"
        )
    if isinstance(steps[0], str):  # Matplotlib's own categories would merge labels that repeat
        return np.arange(length), dict(enumerate(map(str, steps)))
    return steps, {}


def _titles(data: Any, indices: list[Shape]) -> list[str]:
    """A DataFrame's column names, and then the series' indices if there are several series."""
    names = [str(name) for name in getattr(data, "columns", [])[: len(indices)]]
    if len(indices) == 1:
        return names or [""]
    return names + [f"series {', '.join(map(str, index))}" for index in indices[len(names) :]]


def _new_panels(count: int, total: int, steps: np.ndarray) -> np.ndarray:
    """A new figure's axes for the first `count` of `total` series, which share their time axis."""
    import matplotlib.pyplot as plt
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

    columns = 1 if count <= 3 else 2 if count <= 8 else 3
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(6 + 2 * columns, 1.5 + 1.75 * rows), layout="constrained")
    first = figure.add_subplot(rows, columns, 1)
    others = [figure.add_subplot(rows, columns, i + 1, sharex=first) for i in range(1, count)]
    if total > count:
        figure.suptitle(f"The first {count} of {total} series")
    if steps.dtype.kind in "iu":
        first.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif _are_dates(steps):
        zone = getattr(steps[0], "tzinfo", None)
        locator = AutoDateLocator(zone, minticks=3, maxticks=8)
        first.xaxis.set_major_locator(locator)
        first.xaxis.set_major_formatter(ConciseDateFormatter(locator, zone))
    return np.array([first, *others])


def _given_panels(ax: Any, count: int) -> np.ndarray:
    from matplotlib.axes import Axes

    panels = np.ravel(ax)
    if not all(isinstance(panel, Axes) for panel in panels):
        raise TypeError(
            f"ax must be a Matplotlib Axes or an array of them, but is {type(ax).__name__}. "
            "Pass the second result of `plt.subplots()`."
        )
    if len(panels) < count:
        raise ValueError(
            f"The draws need {count} panels, but ax holds {len(panels)}. Pass the axes of "
            f"`plt.subplots({count})`, leave ax out, or select one series, as `draws[:, :, 0]`."
        )
    return panels[:count]


def _quantiles(draws: np.ndarray) -> np.ndarray:
    """The 5%, 25%, 50%, 75% and 95% points of each step's live draws, or NaN if it has none."""
    values = np.asarray(as_numpy(draws), float)
    is_reached = ~np.isnan(values).all(0)
    quantiles = np.full((5, len(is_reached)), np.nan)
    if is_reached.any():
        with np.errstate(invalid="ignore"):  # NumPy interpolates between infinite draws
            levels = [0.05, 0.25, 0.5, 0.75, 0.95]
            quantiles[:, is_reached] = np.nanquantile(values[:, is_reached], levels, axis=0)
    return quantiles


def _draw_fan(panel: "Axes", steps: np.ndarray, quantiles: np.ndarray) -> None:
    """Draw one series in the panel's next colour, so that a second fan differs from the first."""
    lowest, low, median, high, highest = quantiles
    (line,) = panel.plot(steps, median, label="median")
    # A step between two dead ones has neither a line nor an area, so it gets a mark and bars.
    is_live = np.pad(np.isfinite(median), 1)
    is_alone = is_live[1:-1] & ~is_live[:-2] & ~is_live[2:]
    if is_alone.any():
        line.set(marker="_", markevery=is_alone)
    color = line.get_color()
    for bottom, top, share, alpha in (lowest, highest, "90%", 0.18), (low, high, "50%", 0.3):
        panel.fill_between(steps, bottom, top, color=color, alpha=alpha, lw=0, label=share)
        if is_alone.any():
            bars = steps[is_alone], bottom[is_alone], top[is_alone]
            panel.vlines(*bars, color=color, alpha=alpha, lw=5)
