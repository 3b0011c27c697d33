"""Which part of its operands an op needs for a part of its result, along one axis.

The parts are ranges of "rows", whichever the axis is. An op that runs on a part of its operand may
make more rows than were asked for, and those beside a cut may be wrong. They are dropped.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.kernels.convolution import same_padding
from quantize.litert.operators import FileTensor, Operator
from quantize.memory.aliasing import ELEMENTWISE, RESHAPES
from quantize.memory.kernel_sets import CONVOLUTIONS, REDUCTIONS

POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
RESIZES = ("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
_SLICEABLE = ("int8", "int16", "int32", "float32")
_MAX_RANK = 5  # Of a SLICE.

Rows = tuple[int, int]  # The first, and one past the last.


@dataclasses.dataclass(frozen=True)
class Window:
    """Each row of the result comes from the same row of the operands."""

    axes: dict[int, int]  # The axis of each operand that is cut, by its slot. Others are whole.

    def stop(self, row: int) -> int:
        """Returns how far operands are read for the rows before `row`, had they no ends."""
        return row

    def read(self, rows: Rows) -> Rows:
        """Returns the operands' rows to run the op on."""
        return rows

    def made(self, read: Rows) -> Rows:
        """Returns the rows that the op then makes."""
        return read


@dataclasses.dataclass(frozen=True)
class _Resampling(Window):
    operand_rows: int
    result_rows: int
    size: int = 1
    stride: int = 1
    padding: int = 0  # Before the first row.


class _Sliding(_Resampling):
    """A convolution or pool with VALID padding."""

    def stop(self, row: int) -> int:
        return (row - 1) * self.stride + self.size

    def read(self, rows: Rows) -> Rows:
        return rows[0] * self.stride, self.stop(rows[1])

    def made(self, read: Rows) -> Rows:
        return read[0] // self.stride, (read[1] - self.size) // self.stride + 1


class _SlidingSame(_Resampling):
    """With whole strides cut from each end of its operand, it pads the rest as it did the whole."""

    def stop(self, row: int) -> int:
        start = (row - 1) * self.stride
        stop = max(start - self.padding + self.size, start + 1)
        return stop + (self.operand_rows - stop) % self.stride

    def read(self, rows: Rows) -> Rows:
        start = max(rows[0] * self.stride - self.padding, 0)
        return start - start % self.stride, min(self.stop(rows[1]), self.operand_rows)

    def made(self, read: Rows) -> Rows:
        return read[0] // self.stride, -(-read[1] // self.stride)


class _Spreading(_Resampling):
    """Each row of the operand reaches `size` rows of the result, as in a transposed convolution."""

    def stop(self, row: int) -> int:
        covering = self.operand_rows - (self.result_rows - row) // self.stride
        return max((row - 1 + self.padding) // self.stride + 1, covering)

    def read(self, rows: Rows) -> Rows:
        first = min(rows[0] + self.padding - self.size + self.stride, rows[0]) // self.stride
        return _clipped(first, self.stop(rows[1]), self.operand_rows)

    def made(self, read: Rows) -> Rows:
        return read[0] * self.stride, self.result_rows - (self.operand_rows - read[1]) * self.stride


class Padding(_Resampling):
    def stop(self, row: int) -> int:
        return row - self.padding

    def read(self, rows: Rows) -> Rows:
        return _clipped(self.stop(rows[0]), self.stop(rows[1]), self.operand_rows)

    def made(self, read: Rows) -> Rows:
        start, stop = (row + self.padding for row in read)
        return start if read[0] else 0, stop if read[1] < self.operand_rows else self.result_rows


def _clipped(start: int, stop: int, count: int) -> Rows:
    start = min(max(start, 0), count - 1)
    return start, min(max(stop, start + 1), count)


def filter_size(op: Operator, axis: int) -> int:
    """Returns the rows that a convolution's or pool's filter spans."""
    if op.code in POOLS:
        return int(op.attrs["filter_height" if axis == 1 else "filter_width"])
    dilation = op.attrs.get(f"dilation_{' hw'[axis]}_factor", 1)
    return int((op.inputs[1].shape[axis] - 1) * dilation + 1)


def stride(op: Operator, axis: int) -> int:
    return int(op.attrs[f"stride_{' hw'[axis]}"])


def _spatial(op: Operator, axis: int) -> Window | None:
    slot = 2 if op.code == "TRANSPOSE_CONV" else 0
    before, after = op.inputs[slot].shape[axis], op.outputs[0].shape[axis]
    ends, factor = ({slot: axis}, before, after), after // before
    if op.code == "DEPTH_TO_SPACE":
        return _Spreading(*ends, factor, factor)
    if op.code in RESIZES:
        is_nearest, is_centred = op.code == RESIZES[0], op.attrs["half_pixel_centers"]
        # Positions are rounded, and only these factors round alike wherever a cut falls.
        is_exact = factor.bit_count() == 1 or (is_nearest and is_centred)
        if op.attrs["align_corners"] or factor * before != after or not is_exact:
            return None
        if is_nearest:
            return _Spreading(*ends, factor, factor)
        padding = factor // 2 if is_centred else factor - 1
        return _Spreading(*ends, 2 * factor - (not is_centred), factor, padding)
    size, step, is_same = filter_size(op, axis), stride(op, axis), op.attrs["padding"] == "SAME"
    if op.code == "TRANSPOSE_CONV":
        return _Spreading(*ends, size, step, is_same * same_padding(after, size, step)[0])
    if is_same:
        return _SlidingSame(*ends, size, step, same_padding(before, size, step)[0])
    return _Sliding(*ends, size, step)


def _filtering(op: Operator, axis: int) -> Window | None:
    """Ops on images, and dense layers."""
    x, y = op.inputs[0], op.outputs[0]
    if axis < len(y.shape) - 1:
        if op.code == "FULLY_CONNECTED":
            return Window({0: axis}) if x.shape[:-1] == y.shape[:-1] else None
        return _spatial(op, axis) if axis else Window({2 * (op.code == "TRANSPOSE_CONV"): 0})
    if op.code in (*POOLS, *RESIZES):
        return Window({0: axis})
    if op.code in ("DEPTH_TO_SPACE", "TRANSPOSE_CONV") or op.inputs[1].data is None:
        return None
    bias = {2: 0} if len(op.inputs) > 2 and op.inputs[2].shape else {}
    if op.code == "DEPTHWISE_CONV_2D":
        return Window({0: 3, 1: 3} | bias) if x.shape[3] == y.shape[3] else None
    return Window({1: 0} | bias) if x.shape[-1] == op.inputs[1].shape[-1] else None


def _reshaping(x: FileTensor, y: FileTensor, axis: int) -> Window | None:
    for other, size in enumerate(x.shape):
        if (size, math.prod(x.shape[:other])) == (y.shape[axis], math.prod(y.shape[:axis])):
            return Window({0: other})
    return None


def window(op: Operator, axis: int) -> Window | None:
    """Returns None unless the op gives the same codes when its result is made in parts."""
    if op.tables or op.calls or len(op.outputs) != 1:
        return None
    (y,), x = op.outputs, op.inputs[0]
    moving = [t for t in (*op.inputs, y) if t.data is None and t.shape]
    if any(t.dtype not in _SLICEABLE or len(t.shape) > _MAX_RANK or 0 in t.shape for t in moving):
        return None
    rank = len(y.shape)
    if op.code in ELEMENTWISE:  # An operand that is broadcast along the axis stays whole.
        own = {slot: axis - rank + len(t.shape) for slot, t in enumerate(op.inputs)}
        return Window({i: at for i, at in own.items() if at >= 0 and op.inputs[i].shape[at] > 1})
    if op.code in (*CONVOLUTIONS, *POOLS, *RESIZES, "DEPTH_TO_SPACE", "FULLY_CONNECTED"):
        return _filtering(op, axis) if y.is_quantized else None
    if op.code in RESHAPES:
        return _reshaping(x, y, axis)
    if op.code == "CONCATENATION" and axis != op.attrs["axis"] % rank:
        return Window(dict.fromkeys(range(len(op.inputs)), axis))
    if op.code in ("SOFTMAX", "LOG_SOFTMAX") and axis < rank - 1:
        return Window({0: axis})
    if op.code == "GATHER" and op.attrs["axis"] == 0 and axis < len(op.inputs[1].shape):
        return None if op.attrs["batch_dims"] else Window({1: axis})
    if len(op.inputs) < 2 or any(t.data is None for t in op.inputs[1:]):
        return None
    parameter = np.asarray(op.inputs[1].data)
    if op.code in (*REDUCTIONS, "ARG_MAX", "ARG_MIN"):
        reduced = parameter.ravel() % len(x.shape)
        kept = [i for i in range(len(x.shape)) if i not in reduced or rank == len(x.shape)]
        return None if kept[axis] in reduced else Window({0: kept[axis]})
    if op.code == "TRANSPOSE":
        return Window({0: int(parameter[axis])})
    if op.code in ("PAD", "PADV2"):
        return Padding({0: axis}, x.shape[axis], y.shape[axis], padding=int(parameter[axis, 0]))
    if op.code == "SLICE" and x.shape[axis] == y.shape[axis]:
        return Window({0: axis})
    return None
