"""Converting users' data to arrays with NaN at gaps, and refusing casts that would spoil them."""

import sys
from copy import deepcopy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanflow._compat.jax_internals import is_tracer
from scanflow._types import Tensor


def as_data(value: Any, what: str) -> Tensor:
    """`value` as an array. pandas' NA and masked entries become NaN. Errors call it `what`."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, (list, tuple)) and any(map(is_tracer, jax.tree.leaves(value))):
        return jnp.asarray(value)
    array = as_numpy(value)
    if array is None:
        kind = f"{type(value).__name__} of {np.asarray(value).dtype}"
        raise TypeError(
            f"{what} must be an array or a number, but is {kind}. Select the numeric columns, "
            "turn dates and categories into numbers, and convert with `.astype(float)`; or keep "
            "it outside and refer to it from the function."
        )
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.dtype.kind in "iuf":
        _check_narrowing(array, narrow, what)
    return array


def as_numpy(value: Any) -> np.ndarray | None:
    """Convert `value` to a NumPy array with NaN at gaps, or return None if it is not numeric."""
    array = np.asarray(value)
    is_gap = np.ma.getmask(value) if isinstance(value, np.ma.MaskedArray) else np.False_
    if array.dtype == object:  # such as a DataFrame of mixed dtypes, or booleans with NA
        if "pandas" in sys.modules:
            is_gap = is_gap | sys.modules["pandas"].isna(array)
        try:
            return np.where(is_gap, np.nan, array).astype(float)
        except (TypeError, ValueError):
            return None
    is_number = jax.dtypes.issubdtype(array.dtype, np.number) and array.dtype.kind != "m"
    if not (is_number or array.dtype == bool):
        return None
    return np.where(is_gap, np.nan, array) if is_gap.any() else array


def snapshot(data: Any, copies: dict[int, Any] | None = None) -> Any:
    """`data` with its NumPy arrays and pandas objects copied, also inside tuples, lists and dicts.

    Users append to a frame, or fill an array's gaps, in place. A fit has to keep what it was given.
    """
    copies = {} if copies is None else copies  # an array that is passed twice stays one array
    if type(data) is dict:
        return {name: snapshot(x, copies) for name, x in data.items()}
    if type(data) in (tuple, list) or (isinstance(data, tuple) and hasattr(data, "_make")):
        return getattr(data, "_make", type(data))(snapshot(x, copies) for x in data)
    is_mutable = isinstance(data, np.ndarray) or hasattr(type(data), "to_numpy")
    return deepcopy(data, copies) if is_mutable else data


def as_labels(labels: Any) -> np.ndarray:
    """Labels as an array. pandas' periods become dates, which Matplotlib and netCDF understand."""
    array = np.asarray(labels)
    if array.size and hasattr(array.flat[0], "to_timestamp"):
        return np.array([period.to_timestamp() for period in array], "datetime64[us]")
    return array


def _check_narrowing(wide: np.ndarray, dtype: np.dtype, what: str) -> None:
    """Raise if JAX's cast from 64 to 32 bits would overflow, or blur a series' increments."""
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    lost = np.isinf(narrow) & ~np.isinf(wide) if dtype.kind == "f" else narrow != wide
    if lost.any():
        problem = f"cannot hold its value {wide[lost][0]}"
    elif dtype.kind == "f" and any(_blurs_steps(wide, narrow, i) for i in range(wide.ndim)):
        problem = "loses the differences between its neighbouring values"
    else:
        return
    raise ValueError(
        f"{what} is {wide.dtype}, and JAX would narrow it to {dtype}, which {problem}. Subtract an "
        "origin or change the unit first, as for days since the first date; or call "
        f"numpyro.enable_x64(). If the loss does not matter, pass `.astype('{dtype}')`."
    )


def _blurs_steps(wide: np.ndarray, narrow: np.ndarray, axis: int) -> bool:
    """Whether rounding spoils the increments of a series along `axis` that lies far from zero.

    Unix timestamps in float32 are the typical case. A series whose range is as large as its values
    is never refused: subtracting an origin would not help it, and its tiny increments, such as
    those of a curve that levels off, do not matter.
    """
    size = np.where(np.isfinite(wide), np.abs(wide), 0)
    largest = size.max(axis, keepdims=True, initial=0)
    is_large = size > largest / 2  # this ignores padding, such as zeros or NaN
    is_far = (size >= 0.75 * largest).all(axis, where=is_large)
    if not is_far.any():
        return False
    wide = np.where(is_large, wide, np.nan)
    steps = np.diff(wide, axis=axis)
    errors = np.abs(np.diff(narrow - wide, axis=axis))
    moves = np.abs(steps) > 16 * np.finfo(wide.dtype).eps * largest
    # Noisy readings may round together now and then, but not at most steps.
    is_blurred = 2 * (moves & (errors > np.abs(steps) / 10)).sum(axis) > moves.sum(axis)
    # A monotone series may be a clock, so no increment may be off by both a whole unit and 1%.
    is_sorted = (steps > 0).any(axis) != (steps < 0).any(axis)
    is_off = ((errors >= 1) & (errors > np.abs(steps) / 100)).any(axis)
    return bool((is_far & (is_blurred | (is_sorted & is_off))).any())
