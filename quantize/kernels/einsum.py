"""Einsum, as transposes and reshapes around one product."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graph_transforms.graph import Node, Value
from quantize.ir.builder import Declined, Size, product
from quantize.ir.expressions import call, named, vector
from quantize.ir.ops import Operand, Tensor
from quantize.kernels import linear, reduction
from quantize.kernels.builder import Builder, known, lowers, shape_of

Labels = list[str]


def _labels(subscript: str, value: Value) -> Labels:
    """Returns a label for each axis. Those under "..." are numbered from the right."""
    before, dots, after = subscript.partition("...")
    hidden = len(shape_of(value)) - len(before) - len(after) if dots else 0
    labels = [*before, *map(str, range(-hidden, 0)), *after]
    if len(set(labels)) != len(labels):
        raise Declined("it takes a diagonal")
    return labels


def _permutation(labels: Labels, wanted: Sequence[str]) -> list[int]:
    return [labels.index(label) for label in wanted]


def _summed_out(b: Builder, value: Value, labels: Labels, kept: Labels) -> tuple[Operand, Labels]:
    axes = [i for i, label in enumerate(labels) if label not in kept]
    if not axes:
        return b.operand(value), labels
    return reduction.reduce(b, "SUM", b.tensor(value), axes), [c for c in labels if c in kept]


@lowers("Einsum")
def _einsum(node: Node, b: Builder) -> Tensor:
    terms, _, result = node.attr("equation").replace(" ", "").partition("->")
    out = _labels(result, node.output())
    values = list(node.inputs)
    labels = list(map(_labels, terms.split(","), values))
    if len(values) == 1:
        x, left = _summed_out(b, values[0], labels[0], out)
        assert isinstance(x, Tensor)
        return b.transpose(x, _permutation(left, out))
    if b.region.is_static(values[0]):
        values, labels = values[::-1], labels[::-1]
    x, left = _summed_out(b, values[0], labels[0], out + labels[1])
    y, right = _summed_out(b, values[1], labels[1], out + labels[0])
    assert isinstance(x, Tensor)
    x_sizes = dict(zip(left, b.sizes(x)))
    y_sizes = dict(zip(right, b.sizes(y) if isinstance(y, Tensor) else known(*shape_of(values[1]))))
    shared = [c for c in out if c in left and c in right]
    rows = [c for c in out if c not in right]
    columns = [c for c in out if c not in left]
    inner = [c for c in left if c not in out]

    def arranged(operand: Operand, own: Labels, groups: Sequence[Labels]) -> Operand:
        sizes = x_sizes if operand is x and own is left else y_sizes
        order = _permutation(own, [c for group in groups for c in group])
        merged = [product([sizes[c] for c in group]) for group in groups]
        if isinstance(operand, Tensor):
            return b.reshape(b.transpose(operand, order), merged)
        return call("reshape", call("transpose", operand, order), vector(merged))

    row_sizes: list[Size] = [x_sizes[c] for c in rows]
    column_sizes = [y_sizes[c] for c in columns]
    if b.region.is_parameter(values[1]) and not shared:
        units = known(*(shape_of(values[1])[right.index(c)] for c in columns))
        is_foldable = len(columns) == 1 or (columns and out == rows + columns)
        axis = out.index(columns[-1]) - len(out) if columns else -1
        epilogue = linear.absorb_epilogue(b, axis, units) if is_foldable else linear.Epilogue()
        data = arranged(x, left, [*([c] for c in rows), inner] if rows else [[], inner])
        weights = arranged(named(values[1].name), right, [inner, columns])
        assert isinstance(data, Tensor) and not isinstance(weights, Tensor)
        z = linear.dense(b, data, weights, math.prod(units), epilogue)
        z = b.reshape(z, [*row_sizes, *column_sizes])
        return epilogue.finish(b, b.transpose(z, _permutation(rows + columns, out)))

    batch = [[c] for c in shared]
    # The kernel transposes its second operand itself, which spares a pass where that is its order.
    adj_y = bool(inner) and right[-1] == inner[-1]
    lhs = arranged(x, left, [*batch, rows, inner])
    rhs = arranged(y, right, [*batch, columns, inner] if adj_y else [*batch, inner, columns])
    batch_sizes = [y_sizes[c] if x_sizes[c] == 1 else x_sizes[c] for c in shared]
    sizes = [*batch_sizes, product(row_sizes), product(column_sizes)]
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    z = linear.batch_matmul(b, lhs, rhs, shape, adj_y=adj_y)
    z = b.reshape(z, [*batch_sizes, *row_sizes, *column_sizes])
    return b.transpose(z, _permutation(shared + rows + columns, out))
