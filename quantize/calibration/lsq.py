"""Writes a layer's fitted weights as float ones, in a form from which training can go on."""

from __future__ import annotations

import numpy as np

from quantize.ir.expressions import Expr, call, sum_inputs
from quantize.ir.ops import Op
from quantize.ir.tuning import Tuning
from quantize.simulation.quantizers import weight_codes

ROOM = 0.38  # In levels.


def latent_weights(
    op: Op, fitted: np.ndarray, scales: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns float weights that round to the fitted ones.

    Narrow weights stay as near their old values as that allows. From the middle of a level, a
    short fine-tune would never reach the next.
    """
    room = scales * np.float32(ROOM if op.weights.bits < 8 else 0)
    return np.clip(weights, fitted - room, fitted + room)


def reach(op: Op, latent: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns the share of the largest weight at which the simulator finds the fitted grid."""
    largest = np.abs(latent).reshape(-1, len(scales)).max(0)
    ends = scales * weight_codes(op.weights.bits)[1]
    largest, ends = (largest, ends) if op.weights.per_channel else (largest.max(), ends[0])
    return ends / np.where(largest > 0, largest, ends)


def centred(op: Op, weights: np.ndarray, means: np.ndarray, tuning: Tuning) -> Op:
    """Ties the bias to the weights, so that turning them leaves each channel's mean where it is.

    A live batch norm does the same. Without it, a weight that moves one level shifts the channel by
    its input's whole mean, which costs more than all else that it does. `weights` are the op's
    present ones, and `means` those of the inputs that they multiply.
    """
    x, live, bias, *rest = op.inputs
    assert isinstance(live, Expr)
    sizes = np.sqrt(sum_inputs(weights**2) + 1e-30)
    mean = tuning.add("input_mean", means)
    size = call("Sqrt", call("sum_inputs", call("Square", live)) + 1e-30)
    kept = tuning.add("output_mean", sum_inputs(means * weights) / sizes) * size
    bias = kept - call("sum_inputs", mean * live) + bias
    return op.replace(inputs=(x, live, bias, *rest), input_mean=mean)
