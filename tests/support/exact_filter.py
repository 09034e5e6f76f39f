"""A Kalman filter in 250 digits, since float64 itself cancels with wide priors and long gaps."""

from decimal import Decimal, localcontext

import numpy as np

_exact = np.vectorize(lambda x: Decimal(float(x)), otypes=[object])


def exact_filter(y, matrix, scales, row, noise):
    """The terms given the past, and the filtered means of `row @ state`, as arrays of decimals.

    The state starts at 0. `scales` holds the scales of its shocks, for each step or for all.
    """
    scales = np.broadcast_to(scales, (len(y), len(row)))
    matrix, scales, row, noise, circle = map(_exact, (matrix, scales, row, noise, 2 * np.pi))
    mean, covariance, terms, means = 0 * row, 0 * matrix, [], []
    with localcontext(prec=250):
        for value, own in zip(y, scales, strict=True):
            mean, covariance = matrix @ mean, matrix @ covariance @ matrix.T + np.diag(own**2)
            if not np.isnan(value):
                variance, error = row @ covariance @ row + noise**2, _exact(value) - row @ mean
                terms.append(-(error**2 / variance + (circle * variance).ln()) / 2)
                gain = covariance @ row / variance
                mean, covariance = mean + gain * error, covariance - np.outer(gain, gain) * variance
            means.append(row @ mean)
    return np.array(terms), np.array(means)
