"""What the user reads from a model, and the error in it, on a few samples.

Each result has a reading: a function of its values in which the mean squared difference is the
error that matters. For most that is the share of the variance, as `error.py` defines it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from quantize.analysis import error
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.linear import MILD_MASK
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import Feed

Reading = Callable[[Any], tf.Tensor]
Values = Sequence[Sequence[np.ndarray]]  # For each result, its batches.

# A kernel's fixed scale is what users expect of its results, so those count as varying this much.
# A mask of ones and zeros may have a few in a hundred wrong, as decisions may.
_LEAST_VARIANCE = {"LOGISTIC": 2.0**-8, "TANH": 2.0**-6, "LOG_SOFTMAX": 1.0, "SELECT_V2": 5.0}
_SOFTMAX_WEIGHT = 1 / 6  # With this, an error of 0.01 changes about one prediction in seven.
_CONFIDENT = 0.3  # The pretrained classifiers give 0.5 to 0.8, and embeddings under 0.02.
_BOX_WEIGHT = 4.0  # Moving each of a box's sides by a share of its size costs 4 such of overlap.


def origin(graph: LoweredGraph, tensor: Tensor) -> Op | None:
    """Returns the op that computes the values which a tensor passes on."""
    while op := graph.producers.get(tensor):
        reals = [x for x in op.tensors if x.is_real]
        if not reals or not (KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE"):
            return op
        tensor = reals[0]
    return None


def result_tensors(graph: LoweredGraph) -> list[Tensor]:
    """Returns the outputs, or where they are indices, masks or floats, what decides them.

    A softmax is judged before its own rounding, by its logits.
    """
    pending = list(graph.outputs)
    seen = set(pending)
    for tensor in pending:
        if not tensor.is_real and tensor in graph.producers:
            new = [x for x in graph.producers[tensor].tensors if x not in seen]
            seen.update(new)
            pending += new
    ends = [(tensor, origin(graph, tensor)) for tensor in pending if tensor.is_real]
    return list(dict.fromkeys(op.tensors[0] if _is(op, "SOFTMAX") else y for y, op in ends))  # type: ignore[union-attr]


def _is(op: Op | None, kernel: str) -> bool:
    return op is not None and op.kernel == kernel


def _is_suppressed(graph: LoweredGraph, boxes: Tensor) -> bool:
    nodes = {
        name
        for edge in graph.readers.get(boxes, ())
        for op in graph.after(edge)
        for name in op.nodes
    }
    is_read = any("NonMaxSuppression" in node.op and node.name in nodes for node in graph.floats)
    return is_read and boxes.shape[-1:] == (4,)


def _spans_decades(rows: np.ndarray, top: float) -> bool:
    """Says whether most values are positive and under 4 steps of 8 bits, but not of 16."""
    if rows.shape[1] > error.FEW_COLUMNS or not rows.min() > 0:
        return False
    shares = rows / top
    return bool(np.mean((shares > 2.0**-14) & (shares < 2.0**-6)) > 0.5)


def _are_logits(graph: LoweredGraph, tensor: Tensor, rows: np.ndarray) -> bool:
    """Says whether an output is a layer's scores for many classes, of which one mostly wins."""
    source = origin(graph, tensor)
    is_layer = source and KERNELS[source.kernel].weights and not source.activation
    is_many = tensor in graph.outputs and rows.shape[1] > error.FEW_COLUMNS
    return bool(is_layer and is_many and np.mean(special.softmax(rows, 1).max(1)) > _CONFIDENT)


def _is_softmax_input(graph: LoweredGraph, tensor: Tensor) -> bool:
    return tensor not in graph.outputs and any(_is(op, "SOFTMAX") for op in graph.readers[tensor])


def _reading(
    graph: LoweredGraph, tensor: Tensor, rows: np.ndarray, ends: tuple[float, float], rank: int
) -> Callable[[Any, Any], tf.Tensor]:
    """Returns a function of some rows and of the float model's. `rank` is that of one sample."""
    if _is_softmax_input(graph, tensor):
        # The Hellinger distance: logits count as far as they compete.
        weight = math.sqrt(_SOFTMAX_WEIGHT * rows.shape[1])
        return lambda x, _: weight * tf.exp(tf.nn.log_softmax(x) / 2)
    if _is_suppressed(graph, tensor):
        least = np.ptp(rows) / 256 + 1e-30
        return lambda x, wanted: (
            x * (_BOX_WEIGHT / np.tile(np.abs(wanted[:, 2:] - wanted[:, :2]) + least, 2))
        )
    source = origin(graph, tensor)
    top = 1.0 if _is(source, "LOGISTIC") else float(ends[1] if ends[1] < np.inf else rows.max())
    if rank <= 1 and _spans_decades(rows, top):  # Relative error, as far down as 16 bits reach.
        return lambda x, _: tf.math.log(tf.abs(x) + top * 2.0**-14)
    least = _LEAST_VARIANCE.get(source.kernel, 0) if source else 0
    # A mask only has to stay beyond the scores, as it does at the end of the range.
    low = ends[0] if rows.min() < MILD_MASK else -np.inf
    high = ends[1] if rows.max() > -MILD_MASK > ends[1] else np.inf
    low = -16 if _is(source, "LOG_SOFTMAX") else low
    normalise = error.normalised(rows.clip(low, high), least)
    return lambda x, _: normalise(tf.clip_by_value(x, low, high))


class Results:
    """Holds the float model's results for some batches."""

    def __init__(
        self, executor: Executor, feeds: Sequence[Feed], extremes: Mapping[str, tuple[float, float]]
    ) -> None:
        graph = self._graph = executor.lowered
        self.feeds, self.tensors = feeds, result_tensors(graph)
        self.exact = self.values(executor)
        self._readings, self._widths = [], []
        self.holds_logits = bool(self.tensors)
        for tensor, batches in zip(self.tensors, self.exact):
            rank = batches[0].ndim - (executor.program.batch_size != 0)
            is_column = rank < 1 or len({x.shape[-1] for x in batches}) > 1
            self._widths.append(1 if is_column else max(batches[0].shape[-1], 1))
            rows = np.concatenate([x.reshape(-1, self._widths[-1]) for x in batches], dtype=float)
            rows = np.nan_to_num(rows if len(rows) else np.zeros((1, rows.shape[1])))
            ends = extremes.get(tensor.name, (-np.inf, np.inf))
            self.holds_logits &= _are_logits(graph, tensor, rows)
            self._readings.append(_reading(graph, tensor, rows, ends, rank))

    @property
    def holds_classes(self) -> bool:
        return self.holds_logits or all(_is_softmax_input(self._graph, x) for x in self.tensors)

    def values(self, executor: Executor) -> Values:
        """Runs this graph, or a plan that was made of it."""
        outputs = dict(zip(self._graph.outputs, executor.lowered.outputs))
        found: dict[Tensor, list[np.ndarray]] = {outputs.get(y, y): [] for y in self.tensors}

        def keep(tensor: Tensor, value: tf.Tensor) -> None:
            if tensor in found:
                found[tensor].append(np.asarray(value))

        for batch, state in self.feeds:
            executor.state = list(state)
            executor.run(batch, keep)
        executor.forget_weights()
        return list(found.values())

    def read(self, result: int, batch: int, value: Any) -> tf.Tensor:
        """Returns the reading of one result's values, as [rows, columns]."""
        shape = -1, self._widths[result]
        wanted = self.exact[result][batch].reshape(shape)
        return self._readings[result](tf.reshape(value, shape), wanted)

    def squared_errors(self, result: int, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns [rows, columns] for each batch. One whose size follows the data is left out."""
        return [
            np.nan_to_num(
                np.square(self.read(result, i, x) - self.read(result, i, y)), nan=1, posinf=1
            )
            for i, (x, y) in enumerate(zip(self.exact[result], batches))
            if x.shape == y.shape and x.size
        ]

    def errors(self, values: Values) -> np.ndarray:
        """Returns each result's error."""
        found = np.zeros(len(self.tensors))
        for result, batches in enumerate(values):
            if parts := self.squared_errors(result, batches):
                found[result] = error.combined(np.concatenate(parts).mean(0, dtype=float))
        return found

    def losses(self, values: Values) -> np.ndarray:
        """Returns the error of each sample, or of each batch where samples cannot be told apart."""
        sizes = [len(np.atleast_1d(batch[0])) for batch, _ in self.feeds]
        found = []
        for result, batches in enumerate(values):
            parts = self.squared_errors(result, batches)
            if len(parts) == len(sizes):
                found.append(
                    [x.reshape(math.gcd(len(x), n), -1).mean(1) for x, n in zip(parts, sizes)]
                )
        if len({tuple(map(len, batches)) for batches in found}) > 1:
            found = [[x.mean(keepdims=True) for x in batches] for batches in found]
        return np.sum([np.concatenate(batches) for batches in found] or [np.zeros(1)], 0)
