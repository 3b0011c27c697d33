"""Finds how a file scales a tensor's channels and centres its rows, for later layers to undo."""

from __future__ import annotations

from typing import Any

import numpy as np

# Gains are taken for equalization if they explain all but this much of a tensor's error, and if
# that error is more than rounding gives.
_UNEXPLAINED, _LEAST_ERROR = 0.25, 0.01
_LEAST_ROWS = 4  # One value for each channel fits any gain.
_CENTRED = 0.8  # Rows count as centred if that leaves no more than this share of the error.


class _Fit:
    """Fits a gain for each channel."""

    def __init__(self, limits: tuple[float, float]) -> None:
        self.factors: np.ndarray | None = None  # From the float model's units to the file's.
        self.error = 0.0  # What they leave.
        self._limits = limits
        self._moments: Any = 0.0
        self._rows = 0

    def add(self, exact: np.ndarray, held: np.ndarray) -> None:
        x, y = (np.reshape(v, (-1, v.shape[-1])) for v in (exact, held))
        inside = (y > self._limits[0]) & (y < self._limits[1])
        pairs = ((x, x), (y, y), (x * inside, x), (x * inside, y), (y * inside, y))
        products = [np.einsum("ij,ij->j", a, b) for a, b in pairs]
        self._moments = self._moments + np.array(products, np.float64)
        self._rows += len(x)
        all_xx, all_yy, xx, xy, yy = self._moments
        # Least squares would give a channel that rounding wiped out a gain near zero, and undoing
        # that would blow its noise up. A ratio of energies keeps each at its size in float.
        with np.errstate(divide="ignore", invalid="ignore"):
            gains = np.sqrt(np.fmax(yy / xx, all_yy / all_xx))
        gains = np.where(np.isfinite(gains) & (gains > 0), gains, 1)
        explained = np.divide(xy**2, xx, out=np.zeros_like(xx), where=xx > 0)
        before, after = np.sum(yy - 2 * xy + xx), np.sum(yy - explained)
        is_scaled = after < _UNEXPLAINED * before and before > _LEAST_ERROR * yy.sum()
        self.factors = gains.astype(np.float32) if is_scaled and self._rows >= _LEAST_ROWS else None
        self.error = float(before if self.factors is None else after)


class Gains:
    def __init__(self, limits: tuple[float, float]) -> None:
        """`limits` are the ends of the tensor's range in the file."""
        self._plain, self._centred = _Fit(limits), _Fit(limits)

    def fit(self, exact: np.ndarray, held: np.ndarray) -> None:
        """Takes more of the float layer's results, and what the file holds for them."""
        self._plain.add(exact, held)
        self._centred.add(exact - exact.mean(-1, keepdims=True), held)

    @property
    def _is_centred(self) -> bool:
        return self._centred.error < _CENTRED * self._plain.error

    @property
    def factors(self) -> np.ndarray | None:
        return (self._centred if self._is_centred else self._plain).factors

    def offsets(self, exact: np.ndarray) -> Any:
        """Returns what the file leaves out of each row of the float layer's results."""
        return exact.mean(-1, keepdims=True) if self._is_centred else np.float32(0)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values if self.factors is None else values / self.factors

    def apply(self, values: np.ndarray) -> np.ndarray:
        return values if self.factors is None else values * self.factors
