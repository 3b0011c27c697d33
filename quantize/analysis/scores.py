"""How close one output is to the float model's, and to the labels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.errors import DataError

MAX_SQNR = 200.0  # Stands for no error at all, since JSON has no infinity.
_FEW = 8  # So many logits may all lie between 0 and 1 by chance.


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return MAX_SQNR
    ratio = 10 * math.log10(signal / noise) if signal / noise > 0 else -MAX_SQNR
    return min(ratio, MAX_SQNR)


def energy(x: np.ndarray) -> float:
    return float(np.vdot(x, x))


@dataclasses.dataclass(frozen=True)
class OutputScore:
    """A figure is None where the output or the labels give it no meaning."""

    name: str
    sqnr: float  # In decibels.
    # The mean and the largest distance from the float model's values, and the largest of those.
    mean_gap: float
    max_gap: float
    peak: float
    changed: float | None = None  # The share of predictions that differ from the float model's.
    # Whether the output is known to choose a class. If not, `changed` only supposes that it does.
    is_classifier: bool = False
    accuracy: float | None = None  # Top-1.
    float_accuracy: float | None = None
    error: float | None = None  # The root mean square, from the labels.
    float_error: float | None = None

    def __str__(self) -> str:
        parts = [f"SQNR {self.sqnr:.1f} dB"]
        if self.changed is not None:
            what = "predictions" if self.is_classifier else "largest outputs"
            parts.insert(0, f"{self.changed:.2%} of {what} changed")
        if self.accuracy is not None:
            parts.insert(0, f"top-1 {self.accuracy:.2%} (float {self.float_accuracy:.2%})")
        if self.error is not None:
            parts.insert(0, f"RMS error {self.error:.4g} (float {self.float_error:.4g})")
        return f"{self.name}: {', '.join(parts)}"


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """A file against its float model. Each single figure is that of the worst output."""

    samples: int
    outputs: tuple[OutputScore, ...]
    fitted: int = 0  # How many of the samples tuning may have fitted.

    @property
    def sqnr(self) -> float:
        return min(output.sqnr for output in self.outputs)

    @property
    def changed(self) -> float | None:
        known = [y for y in self.outputs if y.is_classifier] or self.outputs
        return max((y.changed for y in known if y.changed is not None), default=None)

    def lines(self) -> list[str]:
        which = (
            f", of which tuning saw {self.fitted}" if self.fitted else " that tuning did not fit"
        )
        head = f"against the float model, on {self.samples:,} samples{which}:"
        return [head, *(f"  {output}" for output in self.outputs)]


def labels_for(labels: Any, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[Any]:
    """Returns each output's labels, or None. `shapes` are those of one sample."""
    flat = [] if labels is None else tf.nest.flatten(labels)
    if isinstance(labels, Mapping) and any(name in labels for name in names):
        flat = [labels.get(name) for name in names]
    elif len(flat) != len(names):
        first = next((i for i, s in enumerate(shapes) if len(flat) == 1 and _fits(flat[0], s)), -1)
        flat = [flat[0] if i == first else None for i in range(len(names))]
    return [y if y is not None and _fits(y, shape) else None for y, shape in zip(flat, shapes)]


def _fits(labels: np.ndarray, shape: Sequence[int]) -> bool:
    if labels.dtype.kind not in "biuf":
        return False
    size = labels[0].size
    return size == math.prod(shape) or (size == math.prod(shape[:-1]) and _is_whole(labels))


def _is_whole(labels: np.ndarray) -> bool:
    return labels.dtype.kind != "f" or bool(np.all(labels == np.trunc(labels)))


def _is_distribution(x: np.ndarray) -> bool:
    return x.shape[-1] > 1 and x.min(initial=0) >= 0 and np.allclose(x.sum(-1), 1, atol=1e-3)


class Scorer:
    """Adds up one output's figures, batch by batch."""

    def __init__(
        self, name: str, first: np.ndarray, labels: np.ndarray | None, is_sigmoid: bool
    ) -> None:
        """`first` is a batch of float outputs, and `labels` has a row for every sample."""
        self._name = name
        self._is_real = first.dtype.kind == "f"
        self._width = first.shape[-1] if first.ndim > 1 else 1
        self._classes = self._targets = None
        if labels is not None:
            rows = labels.reshape(len(labels), -1, min(self._width, labels[0].size))
            is_binary = self._width == 1 and bool(np.isin(labels, (0, 1)).all())
            if labels[0].size < first[0].size or not self._is_real or is_binary:
                self._classes = labels.reshape(len(labels), -1)
            elif _is_distribution(rows):
                self._classes = rows.argmax(-1)
            else:
                self._targets = labels.reshape(len(labels), -1)
        is_choice = not self._is_real or (first.ndim > 1 and _is_distribution(first))
        is_choice = is_choice or (is_sigmoid and first[0].size == 1)
        self._is_classifier = self._classes is not None or (is_choice and labels is None)
        is_vector = first[0].size == self._width > 1 and labels is None
        self._predicts = self._is_classifier or is_vector
        is_share = is_sigmoid or (first.size > _FEW and first.min() >= 0 and first.max() <= 1)
        self._threshold = 0.5 if is_share else 0.0  # A single score is otherwise a logit.
        self._signal = self._noise = self._gaps = self._largest = self._peak = 0.0
        self._size = self._count = self._changed = 0
        self._against_labels = np.zeros(2)  # Hits or squared errors: the float model's, the file's.

    def _decide(self, y: np.ndarray) -> np.ndarray:
        if self._is_real:
            y = y.argmax(-1) if self._width > 1 else y > self._threshold
        return y.reshape(len(y), -1)

    def add(self, wanted: np.ndarray, actual: np.ndarray, rows: np.ndarray) -> None:
        if np.isnan(wanted).any():
            raise DataError(
                f"The float model gives NaN at {self._name!r} on the samples. Check that they are "
                "scaled as in training."
            )
        gaps = np.abs(np.subtract(actual, wanted, dtype=np.float64))
        self._signal += energy(wanted.astype(np.float64))
        self._noise += energy(gaps)
        self._gaps += float(gaps.sum())
        self._size += gaps.size
        self._peak = max(self._peak, float(np.abs(wanted).max(initial=0)))
        self._largest = max(self._largest, float(gaps.max(initial=0)))
        if self._predicts:
            choices = self._decide(wanted), self._decide(actual)
            self._count += choices[0].size
            self._changed += int(np.sum(choices[0] != choices[1]))
            if self._classes is not None:
                self._against_labels += [np.sum(c == self._classes[rows]) for c in choices]
        elif self._targets is not None:
            targets = self._targets[rows].reshape(wanted.shape)
            self._count += targets.size
            self._against_labels += [
                energy(y.astype(np.float64) - targets) for y in (wanted, actual)
            ]

    def score(self) -> OutputScore:
        figures: dict[str, Any] = {}
        means = (self._against_labels / max(self._count, 1)).tolist()
        if self._predicts:
            figures.update(changed=self._changed / self._count, is_classifier=self._is_classifier)
        if self._classes is not None:
            figures.update(float_accuracy=means[0], accuracy=means[1])
        if self._targets is not None:
            figures.update(float_error=math.sqrt(means[0]), error=math.sqrt(means[1]))
        sqnr = decibels(self._signal, self._noise)
        mean_gap = self._gaps / max(self._size, 1)
        return OutputScore(self._name, sqnr, mean_gap, self._largest, self._peak, **figures)
