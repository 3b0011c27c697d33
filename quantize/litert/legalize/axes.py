"""Writes an operator over tensors of at most four axes, which every runtime takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from graph_transforms.attributes import Shape
from quantize.ir.builder import Declined
from quantize.kernels import KERNELS, kernels_where
from quantize.litert.legalize.builder import (
    FileBuilder,
    fixed,
    merged,
    rewrite,
    values_of,
    with_size,
)
from quantize.litert.legalize.layers import dense_on_rows
from quantize.litert.operators import FileTensor, Operator

MAX_RANK = 4


@rewrite
def fewer_axes(b: FileBuilder, op: Operator) -> None:
    form = _elementwise if KERNELS[op.code].elementwise else _FORMS.get(op.code)
    if form is None:
        raise Declined("it has no form with fewer axes")
    form(b, op)


def _runs(shape: Shape, key: Callable[[int], Hashable]) -> list[list[int]]:
    """Groups neighbouring axes that have the same key. Axes of one element are left out."""
    axes = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    return [list(run) for _, run in itertools.groupby(axes, key)]


def _collapsed(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(merged(shape[axis] for axis in run) for run in runs)


def _around(shape: Shape, axis: int) -> Shape:
    """Puts an axis second to last, where Ethos-U takes strides too."""
    return 1, merged(shape[:axis]), shape[axis], merged(shape[axis + 1 :])


def _aligned(x: FileTensor, rank: int) -> Shape:
    return (1,) * (rank - len(x.shape)) + x.signature


def _broadcast(b: FileBuilder, x: FileTensor, old: Shape, new: Shape) -> FileTensor:
    if x.data is not None:
        data = np.broadcast_to(x.data.reshape(fixed(old)), fixed(new))
        return x.like(x.name, shape=data.shape, data=data)
    for axis, size in enumerate(new):
        if old[axis] != size:
            x, old = b.reshape(x, _around(old, axis)), with_size(old, axis, size)
            x = b.emit(
                "BROADCAST_TO", [x, fixed(_around(old, axis))], b.tensor(x, _around(old, axis))
            )
    return x


@rewrite
def operands_written_out(b: FileBuilder, op: Operator) -> None:
    whole = op.outputs[0].signature
    inputs = (_broadcast(b, x, _aligned(x, len(whole)), whole) for x in op.inputs)
    b.repeat(op, [b.reshape(x, whole) for x in inputs], *op.outputs)


@rewrite
def broadcast_by_tiling(b: FileBuilder, op: Operator) -> None:
    x, (y,) = op.inputs[0], op.outputs
    shape = fixed(_aligned(x, len(y.shape)))
    b.emit("TILE", [b.reshape(x, shape), np.floor_divide(y.shape, shape)], y)


def _broadcasting(
    b: FileBuilder, inputs: Sequence[FileTensor], whole: Shape, kept: int
) -> tuple[list[FileTensor], Shape]:
    """Merges the axes along which operands broadcast to `whole`. Each has `kept` more, last."""
    shapes = [_aligned(x, len(whole) + kept) for x in inputs]
    runs = _runs(whole, lambda axis: tuple(shape[axis] == 1 for shape in shapes))
    if len(runs) + kept > MAX_RANK:
        # They alternate too often, so the leading axes are written out.
        cut = runs[kept + 1 - MAX_RANK][0]
        filled = [(*whole[:cut], *shape[cut:]) for shape in shapes]
        inputs = [_broadcast(b, *operand) for operand in zip(inputs, shapes, filled)]
        shapes, runs = filled, [list(range(cut)), *runs[kept + 1 - MAX_RANK :]]
    sizes = [(*_collapsed(shape, runs), *shape[len(whole) :]) for shape in shapes]
    return list(map(b.reshape, inputs, sizes)), _collapsed(whole, runs)


def _elementwise(b: FileBuilder, op: Operator) -> None:
    (y,) = op.outputs
    inputs, shape = _broadcasting(b, op.inputs, y.signature, 0)
    b.finish(b.repeat(op, inputs, b.tensor(y, shape)), y)


def _batch_matmul(b: FileBuilder, op: Operator) -> None:
    (y,) = op.outputs
    inputs, batch = _broadcasting(b, op.inputs, y.signature[:-2], 2)
    b.finish(b.repeat(op, inputs, b.tensor(y, (*batch, *y.signature[-2:]))), y)


def _permuted(b: FileBuilder, x: FileTensor, shape: Shape, order: Sequence[int]) -> FileTensor:
    """Returns the transpose's codes in the right order, but not in its shape."""
    order = [axis for axis in order if shape[axis] != 1]
    places = sorted(order)
    blocks: list[list[int]] = []  # Axes that stay together, in their new order.
    for axis in order:
        if blocks and places.index(axis) == places.index(blocks[-1][-1]) + 1:
            blocks[-1].append(axis)
        else:
            blocks.append([axis])
    now = sorted(blocks)
    if len(blocks) <= 1:
        return x
    if len(blocks) <= MAX_RANK:
        permutation = list(map(now.index, blocks))
        inputs = [b.reshape(x, _collapsed(shape, now)), permutation]
        return b.emit("TRANSPOSE", inputs, b.tensor(x, _collapsed(shape, blocks)))
    # Bring the first block that is out of place to its place, and go on from there.
    place = next(i for i, block in enumerate(blocks) if block != now[i])
    found = now.index(blocks[place])
    moved = list(itertools.chain(*now[:place], now[found], *now[place:found], *now[found + 1 :]))
    x = _permuted(b, x, shape, moved)
    return _permuted(b, x, tuple(shape[axis] for axis in moved), list(map(moved.index, order)))


def _transpose(b: FileBuilder, op: Operator) -> None:
    x, order = op.inputs
    b.finish(_permuted(b, x, x.signature, np.mod(values_of(order), op.rank).tolist()), *op.outputs)


def _reduction(b: FileBuilder, op: Operator) -> None:
    (x, listed), (y,) = op.inputs, op.outputs
    shape, axes = x.signature, sorted(set(np.mod(np.ravel(values_of(listed)), op.rank).tolist()))
    first = min(axes)
    inner = [axis for axis in range(first, op.rank) if axis not in axes]
    x = _permuted(b, x, shape, [*range(first), *axes, *inner])
    sizes = (1, *_collapsed(shape, [range(first), axes, inner]))
    result = b.tensor(y, with_size(sizes, 2, 1))
    b.finish(b.repeat(op, [b.reshape(x, sizes), [2]], result, keep_dims=True), y)


def _along_last(b: FileBuilder, op: Operator) -> None:
    def rows(x: FileTensor) -> Shape:
        return merged(x.signature[:-1]), x.signature[-1]

    x, *parameters = op.inputs
    results = [b.tensor(y, rows(y)) for y in op.outputs]
    b.repeat(op, [b.reshape(x, rows(x)), *parameters], *results)
    for result, y in zip(results, op.outputs):
        b.copy(result, y)


def _along_one_axis(b: FileBuilder, op: Operator) -> None:
    """Suits kernels that join, split or scan. A tensor that lacks the axis has one place on it."""
    slot = _AXIS_OPERANDS.get(op.code)
    rank = max(len(t.shape) for t in (*op.inputs, *op.outputs))
    axis = np.ravel(op.attrs["axis"] if slot is None else values_of(op.inputs[slot]))[0] % rank

    def around(x: FileTensor) -> Shape:
        shape = x.signature
        is_whole = len(shape) == rank
        return _around(shape if is_whole else (*shape[:axis], 1, *shape[axis:]), axis)[1:]

    def folded(x: FileTensor) -> Shape:
        return around(x) if len(x.shape) == rank else around(x)[::2]

    inputs = [
        np.ones(x.shape) if i == slot else b.reshape(x, folded(x)) if len(x.shape) > 1 else x
        for i, x in enumerate(op.inputs)
    ]
    results = [b.tensor(y, folded(y)) for y in op.outputs]
    b.repeat(op, inputs, *results, **({"axis": 1} if slot is None else {}))
    for result, y in zip(results, op.outputs):
        b.copy(result, y)


def _gather(b: FileBuilder, op: Operator) -> None:
    (x, indices), (y,) = op.inputs, op.outputs
    axis, batch = op.attrs["axis"], op.attrs["batch_dims"]
    shape, count = x.signature, merged(indices.signature[batch:])
    leading = [merged(shape[:batch])] * bool(batch)
    sizes = (*leading, merged(shape[batch:axis]), shape[axis], merged(shape[axis + 1 :]))
    inputs = [b.reshape(x, sizes), b.reshape(indices, [*leading, count])]
    result = b.tensor(y, with_size(sizes, len(sizes) - 2, count))
    b.finish(b.repeat(op, inputs, result, axis=len(sizes) - 2, batch_dims=len(leading)), y)


@rewrite
def gather_on_first_axis(b: FileBuilder, op: Operator) -> None:
    (x, indices), (y,) = op.inputs, op.outputs
    axis, batch, shape = op.attrs["axis"], op.attrs["batch_dims"], x.signature
    sizes = _collapsed(
        shape, [range(batch), range(batch, axis), [axis], range(axis + 1, len(shape))]
    )
    samples, before, places, after = sizes
    count, rest = merged(indices.signature[batch:]), merged([before, after])
    rows = b.reshape(_permuted(b, x, sizes, [0, 2, 1, 3]), [samples, places, rest])
    inputs = [rows, b.reshape(indices, [samples, count])]
    picked = b.repeat(op, inputs, b.tensor(y, (samples, count, rest)), axis=1, batch_dims=1)
    b.finish(_permuted(b, picked, (samples, count, before, after), [0, 2, 1, 3]), y)


def _kept_places(op: Operator) -> list[range]:
    """Returns the places that a slice keeps along each axis."""
    sizes, bounds = op.inputs[0].shape, list(map(values_of, op.inputs[1:]))
    if op.code == "SLICE":
        return [
            range(n)[i : None if count < 0 else i + count] for n, i, count in zip(sizes, *bounds)
        ]
    kept = []
    for axis, (size, start, stop, stride) in enumerate(zip(sizes, *bounds)):
        masks = (op.attrs.get(f"{name}_mask", 0) for name in ("begin", "end", "shrink_axis"))
        from_first, to_last, is_one = (mask >> axis & 1 for mask in masks)
        part = slice(None if from_first else start, None if to_last else stop, stride)
        kept.append(range(start % size, start % size + 1) if is_one else range(size)[part])
    return kept


@rewrite
def slice_each_axis(b: FileBuilder, op: Operator) -> None:
    x, shape = op.inputs[0], op.inputs[0].signature
    for axis, kept in enumerate(_kept_places(op)):
        if kept == range(op.inputs[0].shape[axis]):
            continue
        fixed([shape[axis]])
        x, shape = b.reshape(x, _around(shape, axis)), with_size(shape, axis, len(kept))
        bounds = [[0, 0, kept.start, 0], [0, 0, max(kept.stop, 0), 0], [1, 1, kept.step, 1]]
        masks = {"begin_mask": 0b1011, "end_mask": 0b1011 if kept.stop >= 0 else 0b1111}
        x = b.emit("STRIDED_SLICE", [x, *bounds], b.tensor(x, _around(shape, axis)), **masks)
    b.finish(x, *op.outputs)


def _each_axis(b: FileBuilder, op: Operator) -> None:
    """Suits kernels that have an entry for each axis, and treat the axes one by one."""
    (x, entries, *rest), (y,) = op.inputs, op.outputs
    shape, neutral = x.signature, 1 if op.code == "TILE" else [0, 0]
    for axis, entry in enumerate(values_of(entries)):
        if entry != neutral:
            x, shape = (
                b.reshape(x, _around(shape, axis)),
                with_size(shape, axis, y.signature[axis]),
            )
            inputs = [x, [neutral, neutral, entry, neutral], *rest]
            x = b.repeat(op, inputs, b.tensor(y, _around(shape, axis)))
    b.finish(x, y)


def _broadcast_to(b: FileBuilder, op: Operator) -> None:
    x, (y,) = op.inputs[0], op.outputs
    b.finish(_broadcast(b, x, _aligned(x, len(y.shape)), y.signature), y)


def _reshape(b: FileBuilder, op: Operator) -> None:
    b.copy(op.inputs[0], *op.outputs)


_AXIS_OPERANDS = {
    "SPLIT": 0,
    "SPLIT_V": 2,
    "REVERSE_V2": 1,
    "CUMSUM": 1,
    "ARG_MAX": 1,
    "ARG_MIN": 1,
}
_FORMS = {
    "TRANSPOSE": _transpose,
    "BATCH_MATMUL": _batch_matmul,
    "FULLY_CONNECTED": dense_on_rows,
    "GATHER": _gather,
    "BROADCAST_TO": _broadcast_to,
    **dict.fromkeys(kernels_where(lambda kernel: kernel.reduces), _reduction),
    **dict.fromkeys(kernels_where(lambda kernel: kernel.only_reshapes), _reshape),
    **dict.fromkeys(["SOFTMAX", "LOG_SOFTMAX", "TOPK_V2"], _along_last),
    **dict.fromkeys(["CONCATENATION", "PACK", "UNPACK", *_AXIS_OPERANDS], _along_one_axis),
    **dict.fromkeys(["SLICE", "STRIDED_SLICE"], slice_each_axis),
    **dict.fromkeys(["PAD", "PADV2", "MIRROR_PAD", "TILE"], _each_axis),
}
