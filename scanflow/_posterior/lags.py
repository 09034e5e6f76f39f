"""Finding lagged copies of the data among a model's other arrays.

An autoregression is often written with `(y[:-1], y[1:])`, or with a table of lags. NumPy makes
those before JAX sees them, so no graph shows that they are data. They are recognised by their
values.
"""

from collections.abc import Iterator

import numpy as np

_LONGEST = 400
_CONVINCING = 24  # bits of information; such a match has a chance below one in ten million


def lagged_copies(
    array: np.ndarray, data: np.ndarray, time: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield two arrays of flat indices for each column of `array` that is a lagged `data`.

    The first holds elements of `array`, and the second the elements of `data` that they repeat. A
    column has the shape of the data, and `array` may have one more axis.
    """
    elements = np.arange(array.size).reshape(array.shape)
    columns = [elements] if array.shape == data.shape else []
    for axis in range(array.ndim):
        if array.shape[:axis] + array.shape[axis + 1 :] == data.shape:
            columns += list(np.moveaxis(elements, axis, 0))
    places = np.moveaxis(np.arange(data.size).reshape(data.shape), time, 0)
    series = data.ravel()[places].astype("float32")
    for column in (np.moveaxis(x, time, 0) for x in columns):
        values = array.ravel()[column].astype("float32")
        for lag in range(1, min(len(series) // 2, _LONGEST) + 1):
            # The last row rules out most lags at once.
            if _repeats(values[-1], series[-1 - lag]) and _repeats(values[lag:], series[:-lag]):
                if _is_convincing(series[:-lag]):
                    yield column[lag:], places[:-lag]
                    break


def _repeats(copy: np.ndarray, data: np.ndarray) -> bool:
    """Whether `copy` equals `data`, except at the gaps, which a copy may have filled in."""
    return bool(((copy == data) | np.isnan(data)).all())


def _is_convincing(series: np.ndarray) -> bool:
    """Whether the series is informative enough that a match cannot be a coincidence.

    A straight line never is, since the matching array could just be a time index.
    """
    seen = series[~np.isnan(series)]
    _, counts = np.unique(seen, return_counts=True)
    bits = -(counts * np.log2(counts / max(len(seen), 1))).sum()
    if len(counts) > 1:
        bits += 12 * (seen % 1 != 0).sum()  # a fraction is far less likely to match by chance
    return bool(bits >= _CONVINCING and np.nan_to_num(np.diff(series, 2, 0)).any())
