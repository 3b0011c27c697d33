"""Turns any layer with weights into a matrix product, at chosen places of its output."""

from __future__ import annotations

import numpy as np

from quantize.ir.ops import Op
from quantize.kernels.convolution import same_padding


def patches(
    op: Op,
    x: np.ndarray,
    weight_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    places: np.ndarray,
) -> np.ndarray:
    """Returns the [groups, places, window * group size] inputs that the weights multiply.

    `places` count the rows of the output, which is flattened up to its channels.
    """
    if op.kernel == "FULLY_CONNECTED":
        return x.reshape(-1, weight_shape[0])[places][None]
    sample, row, column = np.unravel_index(places, y_shape[:3])
    rows, has_row = _taps(op, "h", row, weight_shape[0], x.shape[1], y_shape[1])
    columns, has_column = _taps(op, "w", column, weight_shape[1], x.shape[2], y_shape[2])
    windows = x[sample[:, None, None], rows[:, :, None], columns[:, None, :]]
    windows[~(has_row[:, :, None] & has_column[:, None, :])] = 0
    groups = x.shape[3] // weight_shape[2]
    windows = windows.reshape(len(places), -1, groups, weight_shape[2])
    return windows.transpose(2, 0, 1, 3).reshape(groups, len(places), -1)


def _taps(
    op: Op, axis: str, places: np.ndarray, window: int, size: int, output_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each tap of each window lies along one axis, and whether it meets a value."""
    stride, rate = op.attrs[f"stride_{axis}"], op.attrs.get(f"dilation_{axis}_factor", 1)
    is_transposed = op.kernel == "TRANSPOSE_CONV"
    offsets = np.arange(window) * rate
    if op.attrs["padding"] == "SAME":
        offsets -= same_padding(output_size if is_transposed else size, offsets[-1] + 1, stride)[0]
    if is_transposed:
        taps, between = np.divmod(places[:, None] - offsets, stride)
    else:
        taps, between = places[:, None] * stride + offsets, np.zeros((), int)
    return taps.clip(0, size - 1), (taps >= 0) & (taps < size) & (between == 0)


def as_matrices(weights: np.ndarray, groups: int) -> np.ndarray:
    """Returns weights as [groups, window * group size, outputs of a group]."""
    return weights.reshape(-1, groups, weights.shape[-1] // groups).transpose(1, 0, 2)


def from_matrices(matrices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return matrices.transpose(1, 0, 2).reshape(shape)
