"""Finds the factor for each channel that gives the least quantization error.

A tensor's scale follows its largest channel, and each channel's share of the error falls with the
square of its factor. Weights that read the tensor go the other way. Every term is a product of
such sums and maxima, so the error is convex in the factors' logarithms.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_FACTOR = 256  # As far as 8 bits tell channels apart.
# The maximum is taken as a norm of this order, which also leaves the channels that matter less some
# room for larger values. 8 and 16 gave the pretrained networks the same error to 0.2 dB.
_ORDER = 12
_ROUNDS = 24
_TINY = 1e-60


class Term(NamedTuple):
    """With `s = factors**sign`: `sum(weights * max(peaks * s)**2) * sum(costs / s**2)`."""

    peaks: np.ndarray  # [channels, scales]
    weights: np.ndarray  # [scales]
    costs: np.ndarray  # [channels]
    sign: int


def error(terms: Sequence[Term], factors: np.ndarray) -> float:
    total = 0.0
    for peaks, weights, costs, sign in terms:
        scales = factors**sign
        total += weights @ (peaks * scales[:, None]).max(0) ** 2 * np.sum(costs / scales**2)
    return float(total)


def best_factors(terms: Sequence[Term], least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Moves each factor by the ratio of the forces that pull it up and down."""
    factors = np.ones(len(least))
    for _ in range(_ROUNDS if terms else 0):
        forces = np.full((2, len(factors)), _TINY)  # Up, and down.
        for peaks, weights, costs, sign in terms:
            scales = factors**sign
            reaches = peaks * scales[:, None]
            tops = reaches.max(0) + _TINY
            shares = (reaches / tops) ** _ORDER
            spread, own = weights * tops**2, costs / scales**2
            forces[int(sign < 0)] += spread.sum() * own
            forces[int(sign > 0)] += own.sum() * (shares @ (spread / (shares.sum(0) + _TINY)))
        factors = factors * (forces[0] / forces[1]) ** (1 / (_ORDER + 2))
        if least.max() < 1:  # Scaling all channels alike changes nothing.
            factors /= np.median(factors)
        factors = factors.clip(least, most)
    return factors
