"""Keeps a picture of each tensor's values whose size does not depend on the number of samples."""

from __future__ import annotations

import collections
import dataclasses
import math

import numpy as np

from quantize.ir.ops import Tensor

MAX_CHANNELS = 4096  # A longer last axis is taken as one channel.
TENSOR_VALUES = 2**17
TOTAL_VALUES = 2**24


@dataclasses.dataclass(frozen=True)
class Summary:
    """Channels are the places along the last axis."""

    lows: np.ndarray  # Of each channel, over all samples, and never above zero.
    highs: np.ndarray
    rows: np.ndarray  # A random choice of [rows, channels] values.
    total_rows: int
    samples: int

    @property
    def ends(self) -> tuple[float, float]:
        return float(self.lows.min()), float(self.highs.max())

    def clipped(self, low: np.ndarray, high: np.ndarray) -> Summary:
        """Takes limits for all channels, or for each."""
        if not all(np.size(end) in (1, len(self.lows)) for end in (low, high)):
            low, high = low.min(), high.max()
        lows, highs, rows = (
            x.clip(low, high).astype(np.float32) for x in (self.lows, self.highs, self.rows)
        )
        return dataclasses.replace(self, lows=lows, highs=highs, rows=rows)

    def scaled(self, factors: np.ndarray) -> Summary:
        """Multiplies the channels by factors, which repeat if there are fewer of them."""
        factors = np.resize(factors, max(len(self.lows), len(factors))).astype(np.float32)
        lows, highs, rows = self.lows * factors, self.highs * factors, self.rows * factors
        return dataclasses.replace(self, lows=lows, highs=highs, rows=rows)


Summaries = dict[str, Summary]


def as_channels(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Returns [rows, channels]."""
    channels = (tensor.shape or (1,))[-1] or 1
    return array.reshape(-1, channels if channels <= MAX_CHANNELS else 1)


class Summariser:
    def __init__(self, samples: int, batches: int, tensors: int) -> None:
        self._samples = samples
        self._values_per_batch = min(TENSOR_VALUES, TOTAL_VALUES / tensors) / batches
        self._random = np.random.default_rng(0)
        self._ends: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._rows: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._counts: dict[str, int] = collections.Counter()

    def add(self, tensor: Tensor, array: np.ndarray) -> tuple[float, float]:
        """Takes one batch, and returns its least and greatest value."""
        rows = as_channels(tensor, array)
        count, channels = rows.shape
        wide = rows.reshape(-1, math.gcd(count, 64) * channels)  # Short rows reduce slowly.
        lows = wide.min(0).reshape(-1, channels).min(0)
        highs = wide.max(0).reshape(-1, channels).max(0)
        least, most = self._ends.get(tensor.name, (np.float32(0), np.float32(0)))
        self._ends[tensor.name] = np.minimum(least, lows), np.maximum(most, highs)
        wanted = int(self._values_per_batch / channels + self._random.random())
        wanted = wanted if tensor.name in self._rows else max(wanted, 1)
        chosen = self._random.choice(count, wanted, False) if wanted < count else np.arange(count)
        self._rows[tensor.name].append(rows[chosen])
        self._counts[tensor.name] += count
        return float(lows.min()), float(highs.max())

    def result(self) -> Summaries:
        """Leaves out tensors with infinite values."""
        return {
            name: Summary(
                *ends, np.concatenate(self._rows.pop(name)), self._counts[name], self._samples
            )
            for name, ends in self._ends.items()
            if np.isfinite(ends).all()
        }
