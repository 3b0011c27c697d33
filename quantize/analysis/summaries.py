"""Keeps a picture of each tensor's values whose size does not depend on the number of samples."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantize.ir.ops import Tensor

MAX_CHANNELS = 4096  # A longer last axis is taken as one channel.
TENSOR_VALUES = 2**17
TOTAL_VALUES = 2**24
# How far towards the worst surprise a channel is expected to go, in logarithms. On unseen photos,
# the pretrained EfficientNet-B0 had 11 dB with 0, 14.7 with 0.5, and 11.5 with 1.
_CAUTION = 0.5
_WITNESSES = 4  # Samples that stand for all in saying what recurs.


@dataclasses.dataclass(frozen=True)
class Summary:
    """Channels are the places along the last axis."""

    lows: np.ndarray  # Of each channel, over all samples, and never above zero.
    highs: np.ndarray
    rows: np.ndarray  # A random choice of [rows, channels] values.
    total_rows: int
    samples: int
    # [2, channels]: the lows and highs of whichever half of the samples reaches less far.
    nearer: np.ndarray
    # [2, channels]: how far every sample seems to reach. A transformer's largest values lie in one
    # token of each, which the chosen rows may miss.
    recurring: np.ndarray

    @property
    def ends(self) -> tuple[float, float]:
        return float(self.lows.min()), float(self.highs.max())

    def clipped(self, low: np.ndarray, high: np.ndarray) -> Summary:
        """Takes limits for all channels, or for each."""
        if not all(np.size(end) in (1, len(self.lows)) for end in (low, high)):
            low, high = low.min(), high.max()
        return self._mapped(lambda x: x.clip(low, high).astype(np.float32))

    def scaled(self, factors: np.ndarray) -> Summary:
        """Multiplies the channels by factors, which repeat if there are fewer of them."""
        factors = np.resize(factors, max(len(self.lows), len(factors))).astype(np.float32)
        return self._mapped(lambda x: x * factors)

    def taken(self, channels: np.ndarray) -> Summary:
        return self._mapped(lambda x: x[..., channels])

    def _mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Summary:
        names = ("lows", "highs", "rows", "nearer", "recurring")
        changes: dict[str, Any] = {name: function(getattr(self, name)) for name in names}
        return dataclasses.replace(self, **changes)

    def foreseen(self) -> np.ndarray:
        """Returns [2, channels]: how far each may go below and above zero on other samples.

        A channel that looks like another did on half of the samples may go as far as that one did
        on all. Deep layers have many such surprises, since their channels each wait for one class.
        """
        found = []
        for far, near in zip((-self.lows, self.highs), np.abs(self.nearer)):
            order = np.argsort(near)
            records = np.maximum.accumulate(far[order])
            envelope = records[np.searchsorted(near[order], far, "right") - 1]
            # A rectifier may have hidden a channel altogether.
            floor = far.max() / np.sqrt(self.samples * self.total_rows)
            found.append((far + floor) ** (1 - _CAUTION) * (envelope + floor) ** _CAUTION)
        return np.array(found, float)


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
        self._ends: dict[str, np.ndarray] = {}  # [low or high, half, channel]
        self._rows: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._firsts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._counts: dict[str, int] = collections.Counter()

    def add(self, tensor: Tensor, array: np.ndarray, samples: int) -> tuple[float, float]:
        """Takes one batch of so many samples, and returns its least and greatest value."""
        rows = as_channels(tensor, array)
        count, channels = rows.shape
        ends = self._ends.setdefault(tensor.name, np.zeros((2, 2, channels), np.float32))
        # The halves take turns, so that they differ also where a batch has one sample.
        turn = len(self._rows.get(tensor.name, ()))
        parts = np.split(rows, [count // 2]) if count > 1 and len(array) > 1 else [rows]
        lows, highs = [], []
        for half, part in enumerate(parts, turn):
            wide = part.reshape(-1, math.gcd(len(part), 64) * channels)  # Short rows reduce slowly.
            lows.append(wide.min(0).reshape(-1, channels).min(0))
            highs.append(wide.max(0).reshape(-1, channels).max(0))
            ends[0, half % 2] = np.minimum(ends[0, half % 2], lows[-1])
            ends[1, half % 2] = np.maximum(ends[1, half % 2], highs[-1])
        firsts, each = self._firsts[tensor.name], max(count // samples, 1)
        for start in range(0, count, each)[: _WITNESSES - len(firsts)]:
            own = rows[start : start + each]
            firsts.append(np.stack([-own.min(0, initial=0), own.max(0, initial=0)]))
        wanted = int(self._values_per_batch / channels + self._random.random())
        wanted = wanted if tensor.name in self._rows else max(wanted, 1)
        chosen = self._random.choice(count, wanted, False) if wanted < count else np.arange(count)
        self._rows[tensor.name].append(rows[chosen])
        self._counts[tensor.name] += count
        return float(np.min(lows)), float(np.max(highs))

    def result(self) -> Summaries:
        """Leaves out tensors with infinite values."""
        return {
            name: Summary(
                lows.min(0),
                highs.max(0),
                np.concatenate(self._rows.pop(name)),
                self._counts[name],
                self._samples,
                np.stack([lows.max(0), highs.min(0)]),
                np.min(self._firsts[name], 0) * np.array([[-1], [1]], np.float32),
            )
            for name, (lows, highs) in self._ends.items()
            if np.isfinite([lows, highs]).all()
        }
