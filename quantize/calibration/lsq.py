"""Writes a layer's fitted weights as float ones, in a form from which training can go on (LSQ)."""

from __future__ import annotations

import numpy as np

from quantize.ir.expressions import Expr, call, sum_inputs
from quantize.ir.ops import Op, QuantSpec
from quantize.ir.tuning import Tuning
from quantize.simulation.quantizers import weight_codes

ROOM = 0.38  # In levels.


def _blocks(weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return weights.reshape(len(scales), -1, weights.shape[-1])


def latent_weights(
    spec: QuantSpec, codes: np.ndarray, scales: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns float weights that round to the codes. `scales` are [blocks, 1, channels].

    Narrow weights stay as near their old values as that allows. From the middle of a level, a
    short fine-tune would never reach the next.
    """
    room = ROOM if spec.bits < 8 else 0.0
    latent = _blocks(weights, scales) / scales
    latent -= _blocks(codes, scales)
    latent.clip(-room, room, out=latent)
    latent += _blocks(codes, scales)
    latent *= scales
    return latent.reshape(weights.shape)


def clip_ratio(spec: QuantSpec, latent: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns the share of the largest weight at which the simulator finds the fitted scales."""
    blocks = _blocks(latent, scales)
    largest = np.maximum(blocks.max(1, keepdims=True), -blocks.min(1, keepdims=True))
    ends = scales * weight_codes(spec.bits)[1]
    largest, ends = (largest, ends) if spec.per_channel else (largest.max(), ends.flat[0])
    ratio = ends / np.where(largest > 0, largest, ends)
    return ratio.ravel() if spec.per_channel and not spec.block_size else ratio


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
