"""The one measure of quantization error: mean squared error over the result's own variation.

Variation is taken about each column's mean, so that an offset cannot hide an error. Columns are the
places along the last axis, and all other axes count rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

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


def normalised(exact: np.ndarray, least_variance: float = 0) -> Callable[[Any], Any]:
    """Returns a linear function of rows, under which a squared difference is a share of the
    variance that these rows have. It takes arrays and tensors alike."""
    variances, powers = exact.var(0, ddof=len(exact) > 1), np.mean(exact**2, 0)
    varies = variances > _FLOAT_NOISE**2 * powers + _TINY
    # If nothing varies, all that is left to judge by is the size.
    usual = max(variances.mean() if varies.any() else powers.mean(), least_variance, _TINY)
    if len(variances) <= FEW_COLUMNS:
        weights = np.float32(np.where(varies, np.maximum(variances, least_variance), usual) ** -0.5)
        return lambda rows: rows * weights
    # Logits may move together by far more than they differ, which must not hide how they differ.
    apart = max((exact - exact.mean(1, keepdims=True)).var(0).mean(), least_variance)
    weight = float((apart if apart > _FLOAT_NOISE * usual else usual) ** -0.5)
    common = np.full((len(variances), 1), (usual**-0.5 - weight) / len(variances), np.float32)
    return lambda rows: rows * weight + rows @ common


def error_share(exact: ArrayLike, actual: ArrayLike) -> float:
    """Returns the error as a share of the variance."""
    wanted = as_rows(exact)
    errors = normalised(wanted)(wanted - np.reshape(actual, wanted.shape))
    return combined(np.nan_to_num(np.mean(errors**2, 0), nan=np.inf))


def combined(shares: np.ndarray) -> float:
    """Takes the share for each column. Among few, no one column counts as more than lost."""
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
