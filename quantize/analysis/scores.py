"""How close one output is to the float model's, and to the labels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.analysis import error
from quantize.analysis.selections import Matching
from quantize.errors import DataError

MAX_SQNR = 200.0  # Stands for no error at all, since JSON has no infinity.
# A file is far from the float model under this SQNR, or over this share of changed predictions.
FAR_SQNR, FAR_CHANGED = 10.0, 0.25
_FEW = 8  # So many logits may all lie between 0 and 1 by chance; so few rows show no variation.
_MASKED = -1e8  # Scores up to this only have to stay the lowest.
_KEPT_VALUES = 2**22  # Of one output, for its SQNR.


def capped(decibels: float) -> float:
    return min(max(decibels, -MAX_SQNR), MAX_SQNR)


def energy(x: np.ndarray) -> float:
    return float(np.vdot(x, x))


@dataclasses.dataclass(frozen=True)
class OutputScore:
    """A figure is None where the output or the labels give it no meaning."""

    name: str
    sqnr: float  # In decibels, of the variation about the mean.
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
    is_real: bool = True  # Otherwise it holds class numbers, counts or a mask.
    # Whether it lists selected rows, such as detections. Then `changed` is the share of rows that
    # have no match in the other list, and the other figures are those of the matched rows.
    is_selection: bool = False
    overlap: float | None = None  # The mean intersection over union of matched boxes.
    is_random: bool = False  # Then the figures compare two draws, and say nothing of the file.

    def is_far(self, margin: float = 1) -> bool:
        """Says whether the error, times `margin`, shows that the output cannot be relied on."""
        is_noisy, is_changed = self._faults(margin)
        if self.is_selection:  # Rounding rightly reshuffles a tail of low scores.
            return False
        if not self.is_real:  # A count may well be off by one, and a class number has no size.
            return is_noisy and is_changed
        # Labels do not make class scores of an embedding, whose largest value matches none of them.
        is_apt = self.float_accuracy is None or self.float_accuracy > FAR_CHANGED
        return is_noisy or (is_changed and self.is_classifier and is_apt)

    @property
    def is_doubtful(self) -> bool:
        """Whether it would be far if its values were logits, or if every detection counted."""
        is_noisy, is_changed = self._faults(1)
        if self.is_selection:
            return is_changed or (is_noisy and self.is_real)
        return self.is_real and is_changed and self.sqnr < 2 * FAR_SQNR

    def _faults(self, margin: float) -> tuple[bool, bool]:
        if self.is_random:
            return False, False
        is_noisy = self.sqnr + error.decibels(margin) < FAR_SQNR
        return is_noisy, (self.changed or 0) * margin > FAR_CHANGED

    def __str__(self) -> str:
        if self.is_random:
            return f"{self.name}: not measured, as it is drawn at random"
        parts = [f"SQNR {self.sqnr:.1f} dB"]
        if self.overlap is not None:
            parts.insert(0, f"{self.changed:.2%} of boxes unmatched, mean IoU {self.overlap:.3f}")
        elif self.is_selection and self.changed is not None:
            parts.insert(0, f"{self.changed:.2%} of entries changed")
        elif self.changed is not None:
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
        return min(y.sqnr for y in [y for y in self.outputs if not y.is_random] or self.outputs)

    @property
    def changed(self) -> float | None:
        known = [
            y for y in self.outputs if y.is_classifier or y.overlap is not None
        ] or self.outputs
        return max((y.changed for y in known if y.changed is not None), default=None)

    def is_far(self, margin: float = 1) -> bool:
        return any(output.is_far(margin) for output in self.outputs)

    def complaint(self) -> str:
        """Returns a sentence on the outputs that are far from float, or may be. Empty if none."""
        far = [y for y in self.outputs if y.is_far()]
        found = far or [y for y in self.outputs if y.is_doubtful]
        head = f"The file {'is' if far else 'may be'} far from float on {self.samples:,} samples"
        return f"{head}: {'; '.join(map(str, found))}." if found else ""

    def lines(self) -> list[str]:
        which = (
            f", of which tuning saw {self.fitted}" if self.fitted else " that tuning did not fit"
        )
        head = (
            f"against the float model, on {self.samples:,} sample{'s' * (self.samples > 1)}{which}:"
        )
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


class _Gaps:
    """Adds up an output's distance from float. It keeps an even draw of its rows, for the SQNR."""

    def __init__(self, name: str, samples: int) -> None:
        self._name, self._values_per_sample = name, _KEPT_VALUES / samples
        self._random = np.random.default_rng(0)
        self._kept: list[np.ndarray] = []
        self._sum = self._largest = self._peak = 0.0
        self._size = 0

    def add(self, wanted: np.ndarray, actual: np.ndarray, samples: int) -> None:
        if not wanted.size:
            return
        if wanted.dtype.kind in "OSU":  # Text is equal or not.
            wanted, actual = np.ones(wanted.shape), wanted == actual
        if wanted.dtype.kind == "c":
            wanted, actual = (np.stack([x.real, x.imag], -1) for x in (wanted, actual))
        rows = np.stack([error.as_rows(wanted), error.as_rows(actual)])
        if np.isnan(rows[0]).any():
            raise DataError(
                f"The float model gives NaN at {self._name!r} on the samples. Check that they are "
                "scaled as in training."
            )
        is_masked = (rows[0] <= _MASKED) | np.isinf(rows[0])
        if is_masked.any():
            rows[:, is_masked] = rows[0].mean(where=~is_masked) if not is_masked.all() else 0
        gaps = np.abs(rows[1] - rows[0])
        self._sum, self._size = self._sum + float(gaps.sum()), self._size + gaps.size
        self._largest = max(self._largest, float(gaps.max()))
        self._peak = max(self._peak, float(np.abs(rows[0]).max()))
        quota = math.ceil(self._values_per_sample * samples / rows.shape[2])
        is_whole = quota >= len(gaps)
        self._kept.append(rows if is_whole else self._random.choice(rows, quota, False, axis=1))

    def score(self, is_pooled: bool, **figures: Any) -> OutputScore:
        """`is_pooled` judges all columns together: a class need not occur among the samples."""
        sqnr = MAX_SQNR
        if self._kept:
            is_pooled = is_pooled or len({x.shape[2] for x in self._kept}) > 1
            is_pooled = is_pooled or sum(x.shape[1] for x in self._kept) < _FEW
            parts = [x.reshape(2, -1) if is_pooled else x for x in self._kept]
            sqnr = capped(error.sqnr(*np.concatenate(parts, 1)))
        mean = self._sum / max(self._size, 1)
        return OutputScore(self._name, sqnr, mean, self._largest, self._peak, **figures)


class SelectionScorer:
    """Adds up the figures of an output whose rows were matched to the float model's."""

    def __init__(self, name: str, samples: int) -> None:
        self._gaps = _Gaps(name, samples)
        self._changed = self._count = 0
        self._overlaps: list[float] = []
        self._is_real, self._has_boxes = True, False

    def add(
        self, wanted: np.ndarray, actual: np.ndarray, samples: int, matching: Matching | None
    ) -> None:
        """`matching` is None if another output decided it."""
        self._gaps.add(wanted, actual, samples)
        self._is_real = wanted.dtype.kind == "f"
        if matching:
            self._changed += matching.unmatched
            self._count += matching.total
            self._overlaps += matching.overlaps.tolist()
            self._has_boxes = matching.has_boxes
        elif not self._is_real:
            self._changed += int(np.sum(wanted != actual))
            self._count += wanted.size

    def score(self) -> OutputScore:
        is_counted = self._count or self._has_boxes
        return self._gaps.score(
            is_pooled=False,
            changed=self._changed / max(self._count, 1) if is_counted else None,
            is_real=self._is_real,
            is_selection=True,
            overlap=float(np.mean(self._overlaps or 0)) if self._has_boxes else None,
        )


class Scorer:
    """Adds up one output's figures, batch by batch."""

    def __init__(
        self,
        name: str,
        samples: int,
        first: np.ndarray,
        labels: np.ndarray | None,
        is_sigmoid: bool,
    ) -> None:
        """`first` is a batch of float outputs, and `labels` has a row for every sample."""
        self._gaps = _Gaps(name, samples)
        self._is_real = first.dtype.kind in "fc"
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
        is_scores = first.dtype.kind == "f" and first.ndim > 1
        is_scores = is_scores and any(map(_is_distribution, (first, np.exp(np.minimum(first, 1)))))
        self._is_pooled = is_scores or is_sigmoid
        is_choice = not self._is_real or is_scores
        is_choice = is_choice or (is_sigmoid and first[0].size == 1)
        self._is_classifier = self._classes is not None or (is_choice and labels is None)
        is_vector = first[0].size == self._width > 1 and labels is None
        self._predicts = self._is_classifier or is_vector
        is_share = is_sigmoid or (
            first.dtype.kind == "f" and first.size > _FEW and 0 <= first.min() <= first.max() <= 1
        )
        self._threshold = 0.5 if is_share else 0.0  # A single score is otherwise a logit.
        self._count = self._changed = 0
        self._against_labels = np.zeros(2)  # Hits or squared errors: the float model's, the file's.

    def _decide(self, y: np.ndarray) -> np.ndarray:
        if self._is_real:
            y = y.argmax(-1) if self._width > 1 else y > self._threshold
        return y.reshape(len(y), -1)

    def add(self, wanted: np.ndarray, actual: np.ndarray, rows: np.ndarray) -> None:
        self._gaps.add(wanted, actual, len(rows))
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
            figures.update(
                changed=self._changed / max(self._count, 1), is_classifier=self._is_classifier
            )
        if self._classes is not None:
            figures.update(float_accuracy=means[0], accuracy=means[1])
        if self._targets is not None:
            figures.update(float_error=math.sqrt(means[0]), error=math.sqrt(means[1]))
        return self._gaps.score(self._is_pooled, is_real=self._is_real, **figures)
