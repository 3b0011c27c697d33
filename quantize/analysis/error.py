"""The one measure of quantization error: mean squared error over the result's own variation.

Variation is taken about each column's mean, so that an offset cannot hide an error. Columns are the
places along the last axis, and all other axes count rows.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

FEW_COLUMNS = 16  # So few are quantities of their own, each judged by its own variation.
# Variation below this share of a column's size is the noise of float32, and no signal.
_FLOAT_NOISE = 1e-7
_TINY = 1e-30


def as_rows(values: ArrayLike) -> np.ndarray:
    """Returns [rows, columns] in float64. A vector is one column."""
    array = np.asarray(values, np.float64)
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def column_weights(exact: np.ndarray) -> np.ndarray:
    """Returns one over the variance against which each column of some rows is judged."""
    variances = exact.var(0, ddof=len(exact) > 1)
    varies = variances > _FLOAT_NOISE**2 * np.mean(exact**2, 0) + _TINY
    if not varies.any():  # All that is left to judge by is the size.
        return np.full(exact.shape[1], 1 / max(np.mean(exact**2), _TINY))
    if len(variances) <= FEW_COLUMNS:
        return 1 / np.where(varies, variances, variances.mean())
    # Logits may move together by far more than they differ, which hides what matters.
    apart = (exact - exact.mean(1, keepdims=True)).var(0).mean()
    variance = apart if apart > _FLOAT_NOISE * variances.mean() else variances.mean()
    return np.full(len(variances), 1 / variance)


def error_share(exact: ArrayLike, actual: ArrayLike) -> float:
    """Returns the error as a share of the variance. No one column counts as more than lost."""
    wanted = as_rows(exact)
    errors = np.mean((wanted - np.reshape(actual, wanted.shape)) ** 2, 0)
    shares = np.nan_to_num(errors * column_weights(wanted), nan=np.inf)
    return float(np.minimum(shares, 1).mean() if len(shares) <= FEW_COLUMNS else shares.mean())


def decibels(share: float) -> float:
    return -10 * math.log10(share) if share > 0 else math.inf


def sqnr(exact: ArrayLike, actual: ArrayLike) -> float:
    """Returns the signal-to-quantization-noise ratio, in decibels."""
    return decibels(error_share(exact, actual))


def changed_share(exact: ArrayLike, actual: ArrayLike) -> float:
    """Returns the share of rows of class scores whose highest score is another class's."""
    wanted = as_rows(exact)
    return float(np.mean(wanted.argmax(1) != np.reshape(actual, wanted.shape).argmax(1)))
