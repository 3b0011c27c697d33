"""A Keras callback that shows what quantization does to a model while it trains."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from quantize import tf_internals
from quantize.data import Samples, collect
from quantize.errors import DataError, QuantizeError
from quantize.ir.ops import Tensor
from quantize.ir.tuning import untuned
from quantize.kernels.linear import MASKED
from quantize.simulation.executor import Executor, batches
from quantize.simulation.model import QuantizedModel
from quantize.simulation.quantizers import Grids


class QuantizationLogger(keras.callbacks.Callback):
    """Measures clipping, the ranges and the gap to float after each epoch.

    The epoch's logs gain `clipped`, the largest share of one range's values that fall outside it,
    and `sqnr`, the decibels by which the outputs exceed their distance from those of the same
    weights in float. `history` has these for each epoch, with "clipped/", "low/" and "high/" for
    each range.

    Args:
      data: Samples in any form that `prepare` takes. By default, a few of the calibration's.
      log_dir: Where to write all of `history` for TensorBoard.
      max_samples: How many of the samples to measure on.
    """

    def __init__(
        self,
        data: Any = None,
        log_dir: str | os.PathLike[str] | None = None,
        max_samples: int = 128,
    ) -> None:
        super().__init__()
        self.history: list[dict[str, float]] = []
        self._collected = None if data is None else collect(data, max_samples)
        self._log_dir = log_dir

    def on_train_begin(self, logs: Any = None) -> None:
        # A model that has a train_step of its own may hold the quantized one as a layer.
        found = [x for x in tf_internals.all_layers([self.model]) if isinstance(x, QuantizedModel)]
        if len(found) != 1:
            raise QuantizeError("QuantizationLogger needs one model from `quantize.prepare`.")
        (self._qmodel,) = found
        program = self._qmodel.program
        if self._collected is not None:
            self._samples = self._collected.fit_to(program.inputs, program.batch_size)
        elif self._qmodel.examples is not None:
            self._samples = self._qmodel.examples
        else:
            raise DataError("A loaded model holds no samples, so give QuantizationLogger `data`.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = _measure(self._qmodel, self._samples)
        self.history.append(figures)
        if logs is not None:
            logs.update(clipped=figures["clipped"], sqnr=figures["sqnr"])
        if (
            self._log_dir is not None
            and self.model.distribute_strategy.extended.should_save_summary
        ):
            self._write(os.path.join(self._log_dir, "quantization"), epoch, figures)

    def _write(self, folder: str, epoch: int, figures: Mapping[str, float]) -> None:
        writer = tf.summary.create_file_writer(folder)
        with writer.as_default():
            for name, value in figures.items():
                # Unlike tf.summary.scalar, this needs no TensorBoard where the model trains.
                tf.raw_ops.WriteScalarSummary(
                    writer=tf_internals.resource_of(writer),
                    step=epoch,
                    tag=name,
                    value=np.float32(value),
                )
        writer.close()


def _measure(qmodel: QuantizedModel, samples: Samples) -> dict[str, float]:
    plan = qmodel.plan
    grids = Grids(plan.ranges, qmodel.bounds()).all
    lows, highs, scales = map(np.asarray, (grids.low, grids.high, grids.scale))
    outside, counts = np.zeros((2, len(plan.ranges)))

    def count(tensor: Tensor, value: tf.Tensor) -> None:
        if tensor.is_real:
            x, i = np.asarray(value), plan.range_numbers[tensor.name]
            # A fixed range's top is one step short, and a mask is meant to be clipped.
            is_low = (x < lows[i] - scales[i]) & (x >= MASKED)
            outside[i] += np.count_nonzero(is_low | (x > highs[i] + scales[i]))
            counts[i] += x.size

    rounded = qmodel.executor()
    exact = Executor(qmodel.program, plan, untuned(qmodel.parameter_values()))
    signal = noise = np.finfo(np.float32).tiny.item()
    for batch in batches(qmodel.program, samples):
        for a, b in zip(exact.run(batch, count), rounded.run(batch)):
            if a.dtype.is_floating and a.shape == b.shape:
                signal += np.square(a, dtype=np.float64).sum()
                noise += np.square(a - b, dtype=np.float64).sum()
    shares = outside / np.maximum(counts, 1)
    figures = {"clipped": float(shares.max(initial=0)), "sqnr": 10 * math.log10(signal / noise)}
    for kind, column in (("clipped", shares), ("low", lows), ("high", highs)):
        for grid, value in zip(plan.ranges, column):
            figures[f"{kind}/{grid.name.removesuffix(':0')}"] = float(value)
    return figures
