"""Runs a stage of consecutive ops in parts, so that its inner tensors never exist whole.

The parts are strips of rows or columns, or groups of channels. Rows that two strips both read are
kept from one to the next rather than computed again. No code of any result changes.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantize.kernels.convolution import same_padding
from quantize.litert.operators import FileTensor, Operator, constant
from quantize.memory import windows
from quantize.memory.aliasing import APART, RESHAPES
from quantize.memory.windows import Rows, Window

CHANNEL_GROUP = 8  # The vendors' fast kernels want whole vectors of channels.
_MAX_JOINED = 10  # The most operands that tflite-micro's CONCATENATION takes.


def cuts(ops: Sequence[Operator], axis: int) -> Iterator[tuple[int, Window]]:
    """Yields the axis and window of each op from the last back, as far as they can be cut alike."""
    rank, axes = len(ops[-1].outputs[0].shape), dict[FileTensor, int | None]()
    for op in reversed(ops):
        if len(op.outputs) != 1:
            return
        (y,) = op.outputs
        own = axes.get(y, axis if len(y.shape) == rank else None)
        if own is None or y.shape[own] < 2 or not (window := windows.window(op, own)):
            return
        yield own, window
        for slot, x in enumerate(op.inputs):
            wanted = window.axes.get(slot)
            axes[x] = wanted if axes.get(x, wanted) == wanted else None


def takes_columns(ops: Sequence[Operator], count: int) -> bool:
    """Says whether ops that can be cut along either axis of an image can be cut along both."""
    shapes = (op.outputs[0].shape for op in ops)
    is_wide = all(len(shape) == 4 and shape[2] >= 4 * count for shape in shapes)
    return is_wide and all(own == 2 for own, _ in cuts(ops, axis=2))


def _unpadded(op: Operator, axis: int) -> list[Operator]:
    """Returns a convolution as PAD and a VALID one, if that is less work than rows to drop.

    A strip has no padding where it was cut, but SAME adds it all round.
    """
    if op.code not in ("CONV_2D", "DEPTHWISE_CONV_2D") or op.attrs["padding"] != "SAME":
        return [op]
    x, paddings = op.inputs[0], np.zeros((4, 2), np.int32)
    for i in (1, 2):
        paddings[i] = same_padding(x.shape[i], windows.filter_size(op, i), windows.stride(op, i))
    is_copied = paddings.sum() > paddings[axis].sum()
    is_cheap = op.code == "DEPTHWISE_CONV_2D" and paddings[axis].sum() <= 2
    if not paddings[axis].any() or (is_copied and is_cheap):
        return [op]
    padded = x.like(f"{x.name}_padded", shape=tuple((x.shape + paddings.sum(1)).tolist()))
    attrs = {**op.attrs, "padding": "VALID"}
    return [
        Operator("PAD", [x, constant("paddings", paddings)], [padded]),
        dataclasses.replace(op, inputs=[padded, *op.inputs[1:]], attrs=attrs),
    ]


def _resized(x: FileTensor, axis: int, rows: Rows) -> FileTensor:
    """Returns a tensor for some rows of another. That of a constant holds them."""
    start, stop = rows
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    short_name = "/".join(x.name.split("/")[-2:])  # Names take flash, and parts are many.
    part = x.like(f"{short_name}[{start}:{stop}]", shape=shape)
    if x.data is not None:
        part.data = x.data.take(range(start, stop), axis)
        if x.is_quantized and len(x.scale) > 1 and x.axis == axis:
            part.scale = x.scale[start:stop]
    return part


class _Piece(NamedTuple):
    tensor: FileTensor
    start: int  # The row of the whole that is the tensor's first.
    rows: Rows  # Those that are right.
    strip: int  # The number of the one that made it.


class _Writer:
    """Emits the ops that make and gather pieces of tensors."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.strip = 0
        self.pieces = collections.defaultdict[FileTensor, list[_Piece]](list)
        self._parts: dict[tuple[FileTensor, int, Rows], FileTensor] = {}
        self._constants: dict[Any, FileTensor] = {}

    def _constant(self, values: Any) -> FileTensor:
        """Equal ones are shared, as in the file, so that the search counts them once."""
        key = tuple(np.ravel(values).tolist()), np.ndim(values)
        if key not in self._constants:
            self._constants[key] = constant("const", values)
        return self._constants[key]

    def _slice(self, x: FileTensor, axis: int, rows: Rows) -> FileTensor:
        if rows == (0, x.shape[axis]):
            return x
        if (x, axis, rows) not in self._parts:
            y = self._parts[x, axis, rows] = _resized(x, axis, rows)
            if x.data is None:
                begin = self._constant([rows[0] * (i == axis) for i in range(len(x.shape))])
                self.operators.append(Operator("SLICE", [x, begin, self._constant(y.shape)], [y]))
        return self._parts[x, axis, rows]

    def join(self, parts: Sequence[FileTensor], axis: int, y: FileTensor) -> None:
        while len(parts) > _MAX_JOINED:
            count = min(_MAX_JOINED, len(parts) - _MAX_JOINED + 1)
            group = _resized(y, axis, (0, sum(x.shape[axis] for x in parts[:count])))
            self.join(parts[:count], axis, group)
            parts = [group, *parts[count:]]
        if len(parts) == 1:
            self.operators.append(Operator("RESHAPE", [*parts, self._constant(y.shape)], [y]))
        else:
            self.operators.append(Operator("CONCATENATION", list(parts), [y], {"axis": axis}))

    def gather(self, x: FileTensor, axis: int, rows: Rows) -> FileTensor:
        """Returns a tensor that holds just these rows."""
        if x not in self.pieces:
            return self._slice(x, axis, rows)
        parts, (row, stop) = [], rows
        while row < stop:
            holders = (piece for piece in reversed(self.pieces[x]) if piece.rows[0] <= row)
            piece = max(holders, key=lambda piece: min(piece.rows[1], stop))
            own = row - piece.start, min(piece.rows[1], stop) - piece.start
            count = len(self.operators)
            parts.append(self._slice(piece.tensor, axis, own))
            if piece.strip < self.strip and len(self.operators) > count:
                self._set_aside(self.operators.pop())
            row = piece.rows[1]
        if len(parts) == 1:
            return parts[0]
        self.join(parts, axis, y := _resized(x, axis, rows))
        self.pieces[x].append(_Piece(y, rows[0], rows, self.strip))
        return y

    def _set_aside(self, slicing: Operator) -> None:
        """Copies out early the rows that wait for a later strip, or they would split a gap."""
        place = len(self.operators)
        while slicing.inputs[0] not in (*(op := self.operators[place - 1]).inputs, *op.outputs):
            place -= 1
        self.operators.insert(place, dataclasses.replace(slicing, attrs={APART: True}))

    def make(self, op: Operator, axis: int, window: Window, rows: Rows) -> None:
        read = window.read(rows)
        made = window.made(read)
        inputs = [
            self.gather(x, window.axes[slot], read) if slot in window.axes else x
            for slot, x in enumerate(op.inputs)
        ]
        y, code = _resized(op.outputs[0], axis, made), op.code
        if code in RESHAPES:
            code, inputs = "RESHAPE", [inputs[0], self._constant(y.shape)]
        elif code in windows.RESIZES:
            inputs[1] = self._constant(y.shape[1:3])
        elif code in ("SLICE", "TRANSPOSE_CONV"):
            inputs[2 if code == "SLICE" else 0] = self._constant(y.shape)
        elif isinstance(window, windows.Padding):
            paddings = np.array(inputs[1].data)
            paddings[axis] = read[0] + window.padding - made[0], made[1] - read[1] - window.padding
            inputs[1] = self._constant(paddings)
        if isinstance(window, windows.Padding) and inputs[0].shape == y.shape:
            y = inputs[0]
        else:
            self.operators.append(dataclasses.replace(op, code=code, inputs=inputs, outputs=[y]))
        self.pieces[op.outputs[0]].append(_Piece(y, made[0], rows, self.strip))


class _Stage:
    """Ops that are cut along one axis. `results` are those of their tensors that others need."""

    def __init__(self, ops: Sequence[Operator], results: Collection[FileTensor], axis: int) -> None:
        axes = [own for own, _ in cuts(ops, axis)][::-1]
        self._steps = [
            (part, own, window)
            for op, own in zip(ops, axes, strict=True)
            for part in _unpadded(op, own)
            if (window := windows.window(part, own))
        ]
        self._axes = {op.outputs[0]: own for op, own, _ in self._steps}
        self._rows = {y: y.shape[own] for y, own in self._axes.items()}
        self._results = [y for y in self._axes if y in results]
        read = {x for op, _, _ in self._steps for x in op.inputs}
        self._leaves = [y for y in self._axes if y not in read]
        last = ops[-1].outputs[0]
        self._height = last.shape[axis]
        self._unit = CHANNEL_GROUP if axis == len(last.shape) - 1 else 1

    def _stops(self, row: int) -> dict[FileTensor, int]:
        """Returns how far each tensor must have got for the last to get to a row."""
        stops = {y: row * self._rows[y] // self._height for y in self._leaves}
        if row >= self._height:
            stops |= {y: self._rows[y] for y in self._results}
        for op, _, window in reversed(self._steps):
            (y,) = op.outputs
            stop = window.stop(own := min(stops[y], self._rows[y]))
            stop = window.read((own - 1, own))[1] if own > 0 else stop
            for x in (op.inputs[slot] for slot in window.axes):
                stops[x] = max(stops.get(x, stop), stop)
        return {y: min(stops[y], rows) for y, rows in self._rows.items()}

    def _edges(self, parts: int, lead: int = 0) -> list[int]:
        rows = ((self._height + lead) * i // parts - lead for i in range(parts))
        return sorted({self._height, *(row - row % self._unit for row in rows)})

    def strips(self, writer: _Writer, parts: int) -> None:
        """Each op takes up where it left off in the strip before."""

        def is_idle(lead: int) -> bool:
            return max(self._stops(-lead).values()) <= 0

        # Early ops run ahead of late ones. That lead is shared out, or it swells the first strip.
        lead = bisect.bisect_left(range(4 * self._height), True, key=is_idle)
        done = dict.fromkeys(self._axes, 0)
        joined: dict[FileTensor, list[FileTensor]] = {y: [] for y in self._results}
        for edge in self._edges(parts, lead)[1:]:
            writer.strip += 1
            stops = self._stops(edge)
            wanted = {y: (done[y], stop) for y, stop in stops.items() if stop > done[y]}
            self._repeat_copies(writer, wanted)
            for op, axis, window in self._steps:
                if rows := wanted.get(y := op.outputs[0]):
                    writer.make(op, axis, window, rows)
                    done[y] = rows[1]
                    if y in joined:
                        joined[y].append(writer.gather(y, axis, rows))
        for y, pieces in joined.items():
            writer.join(pieces, self._axes[y], y)

    def _repeat_copies(self, writer: _Writer, wanted: dict[FileTensor, Rows]) -> None:
        """To pad a few rows of the stage's input again takes fewer ops than to keep them."""
        for (op, _, window), (reader, _, reading) in itertools.pairwise(self._steps):
            (y,) = op.outputs
            is_own = y not in self._results and op.inputs[0] not in self._axes
            if isinstance(window, windows.Padding) and is_own and self._readers(y) == [reader]:
                writer.pieces[y].clear()
                wanted.pop(y, None)
                if rows := wanted.get(reader.outputs[0]):
                    wanted[y] = reading.read(rows)

    def _readers(self, x: FileTensor) -> list[Operator]:
        return [op for op, _, _ in self._steps if x in op.inputs]

    def columns(self, writer: _Writer, count: int, strips: int) -> None:
        """Each column stands alone, with its overlap computed again, and is cut into strips."""
        joined: dict[FileTensor, list[FileTensor]] = {y: [] for y in self._results}
        for start, stop in itertools.pairwise(self._edges(count)):
            shares = {
                y: (start * self._rows[y] // self._height, stop * self._rows[y] // self._height)
                for y in self._results
            }
            wanted = dict(shares)
            for op, _, window in reversed(self._steps):
                low, high = window.read(wanted[op.outputs[0]])
                for x in (op.inputs[slot] for slot in window.axes):
                    other = wanted.get(x, (low, high))
                    wanted[x] = min(other[0], low), max(other[1], high)
            tile = _Writer()
            for op, axis, window in self._steps:
                tile.make(op, axis, window, wanted[op.outputs[0]])
            for y, rows in shares.items():
                joined[y].append(tile.gather(y, self._axes[y], rows))
            results = [pieces[-1] for pieces in joined.values()]
            _Stage(tile.operators, results, axis=1).strips(writer, strips)
        for y, pieces in joined.items():
            writer.join(pieces, self._axes[y], y)


def tiled(
    ops: Sequence[Operator],
    results: Collection[FileTensor],
    axis: int,
    parts: int,
    columns: int = 1,
) -> list[Operator]:
    """Returns ops that make the same results in parts, along an axis of the last op's result.

    Strips of an image's rows may be cut into columns as well.
    """
    writer = _Writer()
    if columns == 1:
        _Stage(ops, results, axis).strips(writer, parts)
    else:
        _Stage(ops, results, axis=2).columns(writer, columns, parts)
    return writer.operators
