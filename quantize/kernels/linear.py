"""What all kernels with weights share: folding the scale, shift and activation that follow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node, Value
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, named
from quantize.ir.ops import Operand, Tensor
from quantize.kernels import layout
from quantize.kernels.builder import LOWERINGS, Builder, known, lowers, shape_of
from quantize.kernels.table import Clipping, Weights, row

# XNNPACK refuses a larger rescale, and the other kernels flush a smaller one to zero.
RESCALE = {"combines": "product", "ratios": (2.0**-31, 256.0)}
# More products of two 8-bit codes could wrap a 32-bit sum.
MAX_PRODUCTS = 2**15
# Weights are rounded so that their sum cannot wrap, and ESP-NN counts the inputs in 16 bits.
MAX_DENSE_INPUTS = 2**16 - 1
MASKED = -5e3  # Before a softmax, values below this are a mask's. The usual one is -1e9.
MILD_MASK = -500.0  # Those below this may be, where a gap parts them from the rest.


@dataclasses.dataclass
class Epilogue:
    """The nodes after a linear op that its kernel can take over."""

    links: list[affine.Link] = dataclasses.field(default_factory=list)
    moves: list[Node] = dataclasses.field(default_factory=list)  # Reshapes among the links.
    activation: str | None = None

    def fold(self, weights: Expr | None, channels: int) -> tuple[Expr, Expr]:
        """Returns the weights and the bias with the links folded in. No weights count as ones."""
        scale, shift = affine.fold(self.links, _flat)
        if weights is None:
            weights = call("broadcast", 1.0 if scale is None else scale, [1, 1, 1, channels])
        elif scale is not None:
            weights = weights * scale
        return weights, call("broadcast", 0.0 if shift is None else shift, [channels])

    def finish(self, b: Builder, y: Tensor) -> Tensor:
        """Repeats the reshapes that the fold went past."""
        for node in self.moves:
            b.stand_ins[node.inputs[0]] = y
            result = LOWERINGS[node.op](node, b)
            assert isinstance(result, Tensor)
            y = result
        return y


def _flat(value: Value) -> Expr:
    is_flat = value.shape is not None and len(value.shape) <= 1
    return named(value.name) if is_flat else call("reshape", named(value.name), [-1])


def absorb_epilogue(b: Builder, axis: int, trailing: Sequence[int] = ()) -> Epilogue:
    """Absorbs what follows the builder's last node, whose channels lie on `axis`.

    `trailing` gives the sizes of the last axes where several of them make up the channels.
    """
    epilogue = Epilogue()
    value = b.last.output()
    passed: list[Node] = []  # Absorbed only if something that folds comes after them.

    def take(*nodes: Node) -> None:
        epilogue.moves += [node for node in passed if node.op != "Identity"]
        b.absorb(*passed, *nodes)
        passed.clear()

    # Training may put dropout at an Identity. It moves past the fold, so the shape must stay.
    may_move = len(trailing) < 2
    while node := b.region.free_reader(value):
        if node.op == "Identity":
            passed.append(node)
            may_move = False
        elif (link := _link(b, node, value, axis, trailing)) and not _is_mask(link):
            epilogue.links.append(link)
            take(node)
        elif may_move and (moved := _moved_axis(b, node, value, axis)) is not None:
            passed.append(node)
            axis = moved
        elif may_move and axis == -1 and (split := _split_channels(b, node, value)):
            passed.append(node)
            trailing, may_move = split, False
        else:
            epilogue.activation, nodes = b.activation_after(value)
            if nodes:
                take(*nodes)
            break
        value = node.output()
    return epilogue


def _is_mask(link: affine.Link) -> bool:
    """Says whether a link adds a mask. ADD can clip that to what matters; a bias cannot be."""
    if link.kind not in ("add", "sub") or (terms := link.operands[0].constant) is None:
        return False
    terms = terms if link.kind == "add" else -terms
    return bool(terms.min() < MILD_MASK and terms.max() == 0)


def _link(
    b: Builder, node: Node, x: Value, axis: int, trailing: Sequence[int]
) -> affine.Link | None:
    shape = shape_of(x)
    if len(trailing) < 2:
        channels = affine.Channels(len(shape), axis, shape[axis] or 1)
        return affine.link_at(node, x, channels, b.region.is_parameter)
    if node.op in ("Add", "AddV2") and node.inputs[0] is x:
        bias = node.inputs[1]
        fits = bias.shape is not None and list(bias.shape[-len(trailing) :]) == list(trailing)
        if fits and set(shape_of(bias)[: -len(trailing)]) <= {1} and b.region.is_parameter(bias):
            return affine.Link(node, "add", (bias,))
    if node.op in ("BiasAdd", *affine.FUSED_BATCH_NORMS):
        return None
    return affine.link_at(node, x, affine.Channels(len(shape), -1, 1), b.region.is_parameter)


def _split_channels(b: Builder, node: Node, x: Value) -> list[int] | None:
    """Returns the sizes into which a reshape splits the last axis, as into attention's heads."""
    after = node.output().shape or ()
    if b.in_place or node.op != "Reshape" or not b.region.is_static(node.inputs[1]):
        return None
    tails = (after[-count:] for count in range(2, len(after) + 1) if None not in after[-count:])
    return next((known(*t) for t in tails if math.prod(known(*t)) == shape_of(x)[-1]), None)


def _moved_axis(b: Builder, node: Node, x: Value, axis: int) -> int | None:
    """Returns where a reshape or a transpose leaves the channels, if it leaves them whole."""
    if node.inputs[0] is not x or not all(map(b.region.is_static, node.inputs[1:])):
        return None
    before, after = shape_of(x), node.output().shape
    if node.op == "Transpose" and (permutation := node.inputs[1].constant) is not None:
        return list(permutation % len(before)).index(axis % len(before)) - len(before)
    if node.op in ("Reshape", "Squeeze", "ExpandDims") and after and None not in before[axis:]:
        inner = math.prod(known(*before[axis:][1:]))
        for moved in range(-1, -len(after) - 1, -1):
            if None in after[moved:]:
                break
            if after[moved] == before[axis] and math.prod(known(*after[moved:][1:])) == inner:
                return moved
    return None


def _fully_connected(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, **_: Any) -> tf.Tensor:
    return tf.matmul(x, weights) + bias


def _fully_connected_version(op: Any) -> int:
    if op.reads("int2", 1):
        return 14
    if op.reads("float32") and not op.reads("float32", 1):
        return 12  # Dynamic range, with a scale for each channel.
    if op.is_packed:
        return 13 if op.is_wide else 10
    return 6 if len(op.inputs) == 2 else 5 * op.attrs["keep_num_dims"]


row(
    "FULLY_CONNECTED",
    _fully_connected,
    (4, 7),
    options="FullyConnected",
    weights=Weights((1, 0), delegates_packed=True),
    fuses=True,
    version=_fully_connected_version,
    clipping=Clipping.TOLERATED,
    **RESCALE,
)


def _halves(b: Builder, x: Any, axis: int, count: int | None) -> list[Any]:
    """Cuts a tensor or an expression in two, along an axis of `count` places."""
    (count,) = known(count)
    halves = range(count // 2), range(count // 2, count)
    if isinstance(x, Expr):
        return [call("take", x, half, axis) for half in halves]
    return [layout.slice_axis(b, x, axis % x.rank, half) for half in halves]


def dense(b: Builder, x: Tensor, weights: Expr, units: int, epilogue: Epilogue) -> Tensor:
    """Emits a product with [inputs, units] weights over the last axis."""
    if b.bits <= 16 and not b.in_place and (x.shape[-1] or 0) > MAX_DENSE_INPUTS:
        weights, bias = epilogue.fold(weights, units)
        first, second = (
            dense(b, part, rows, units, Epilogue())
            for part, rows in zip(
                _halves(b, x, -1, x.shape[-1]), _halves(b, weights, 0, x.shape[-1])
            )
        )
        return b.emit("ADD", b.emit("ADD", first, bias), second, activation=epilogue.activation)
    return b.emit(
        "FULLY_CONNECTED",
        x,
        *epilogue.fold(weights, units),
        shape=(*x.shape[:-1], units),
        activation=epilogue.activation,
        keep_num_dims=x.rank != 2,
    )


def _batch_matmul(x: tf.Tensor, y: tf.Tensor, adj_x: bool, adj_y: bool) -> tf.Tensor:
    if x is y and x.shape[-2] == 1 and adj_y and not adj_x:
        return tf.reduce_sum(tf.square(x), -1, keepdims=True)  # Far quicker than many products.
    return tf.matmul(x, y, transpose_a=adj_x, transpose_b=adj_y)


row(
    "BATCH_MATMUL",
    _batch_matmul,
    (2, 3),
    options="BatchMatMul",
    clipping=Clipping.TOLERATED,
    **RESCALE,
)


def batch_matmul(
    b: Builder, x: Operand, y: Operand, shape: Any, adj_x: bool = False, adj_y: bool = False
) -> Tensor:
    operands = (x, -2 if adj_x else -1), (y, -1 if adj_y else -2)
    count = max(t.shape[axis] or 0 for t, axis in operands if isinstance(t, Tensor))
    if b.bits <= 16 and not b.in_place and count > MAX_PRODUCTS:
        halves = zip(*(_halves(b, *operand, count) for operand in operands))
        return b.emit("ADD", *(batch_matmul(b, u, v, shape, adj_x, adj_y) for u, v in halves))
    return b.emit("BATCH_MATMUL", x, y, shape=shape, adj_x=adj_x, adj_y=adj_y)


def _is_matrix(b: Builder, value: Value, data_rank: int) -> bool:
    """Says whether a value is one matrix of weights, with batch axes of size one at most."""
    batch = shape_of(value)[:-2]
    is_single = not b.in_place and set(batch) == {1} and len(batch) + 2 <= data_rank
    return b.region.is_parameter(value) and (not batch or is_single)


@lowers("MatMul|BatchMatMul|BatchMatMulV2|BatchMatMulV3")
def _matmul(node: Node, b: Builder) -> Tensor:
    names = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    adj_x, adj_y = map(node.attr, names)
    left, right = node.inputs
    if not b.tensor(node.output()).is_real:
        raise Declined("it multiplies integers")
    # W @ x is the transpose of x' @ W'.
    is_swapped = b.region.is_parameter(left) and len(shape_of(left)) == 2
    if is_swapped:
        left, right, adj_x, adj_y = right, left, not adj_y, not adj_x
    elif not _is_matrix(b, right, len(shape_of(left))):
        return batch_matmul(
            b, b.operand(left), b.operand(right), shape_of(node.output()), adj_x, adj_y
        )
    x = b.move_axis(b.tensor(left), -2, -1) if adj_x else b.tensor(left)
    sizes, weights = shape_of(right)[-2:], named(right.name)
    if len(shape_of(right)) > 2:
        weights = call("reshape", weights, known(*sizes))
    weights = call("transpose", weights) if adj_y else weights
    (units,) = known(sizes[0 if adj_y else 1])
    epilogue = absorb_epilogue(b, -2 if is_swapped else -1)
    y = dense(b, x, weights, units, epilogue)
    return epilogue.finish(b, b.move_axis(y, -2, -1) if is_swapped else y)


def scale_and_shift(node: Node, b: Builder) -> Tensor | None:
    """Lowers a chain that follows no linear op, such as a batch norm before its activation.

    A 1x1 depthwise convolution does that in one pass, with a scale for each channel and a 32-bit
    shift, where MUL and ADD would round both to 8 bits. Returns None if `node` starts no chain
    with a scale that differs between channels, or with several links.
    """
    data = [value for value in node.inputs if not b.region.is_static(value)]
    shape = data[0].shape
    if len(data) != 1 or not shape or data[0].dtype != tf.float32:
        return None
    for axis in range(-1, -len(shape) - 1, -1):
        channels = affine.Channels(len(shape), axis, shape[axis] or 1)
        if shape[axis] and (
            first := affine.link_at(node, data[0], channels, b.region.is_parameter)
        ):
            break
    else:
        return None
    chain = affine.chain_after(node.output(), channels, b.region.is_parameter, b.region.free_reader)
    links = [link for link in [first, *chain] if link.kind != "same"]
    scales = [v for link in links if link.kind in ("mul", "div", "norm") for v in link.operands]
    if first.kind != "norm" and all(set(shape_of(v)) <= {1} for v in scales):
        # MUL can clip the huge factor of a mask to what matters; a weight cannot be clipped.
        factors = [link.operands[0].constant for link in links if link.kind == "mul"]
        is_mask = any(f is not None and abs(f.item()) > -MILD_MASK for f in factors)
        # Over an image's three channels the convolution is far slower than MUL and ADD.
        is_thin = len(links) == 2 and len(shape) == 4 and channels.count < 4
        if len(links) < 2 or is_mask or is_thin:
            return None
    x = b.move_axis(b.tensor(data[0]), axis, -1)
    epilogue = absorb_epilogue(b, axis)
    epilogue.links.insert(0, first)
    return epilogue.finish(b, b.move_axis(per_channel(b, x, channels.count, epilogue), -1, axis))


def per_channel(b: Builder, x: Tensor, channels: int, epilogue: Epilogue) -> Tensor:
    """Emits an epilogue that follows no linear op. The channels fill the last axes of `x`."""
    is_image = x.rank == 4 and x.shape[-1] == channels
    y = b.emit(
        "DEPTHWISE_CONV_2D",
        x if is_image else b.reshape(x, [1, -1, 1, channels]),
        *epilogue.fold(None, channels),
        activation=epilogue.activation,
        padding="VALID",
        depth_multiplier=1,
        stride_h=1,
        stride_w=1,
        dilation_h_factor=1,
        dilation_w_factor=1,
    )
    return y if is_image else b.reshape(y, b.sizes(x))
