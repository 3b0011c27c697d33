"""Kernels that apply one function to each element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node
from quantize.ir.expressions import Evaluator, Expr, literal
from quantize.ir.ops import Op, Tensor
from quantize.kernels.builder import Builder, constant, lowers
from quantize.kernels.table import (
    ACTIVATIONS,
    BELOW,
    BOTH_SIDES,
    ONLY_8,
    Clipping,
    RangeRule,
    by_width,
    row,
)

FOLLOWS, FIXED = RangeRule.FOLLOWS, RangeRule.FIXED
_TINY = 1e-30  # Keeps roots and logarithms finite at zero, where the kernels saturate.

row(
    "RELU",
    tf.nn.relu,
    (2, 3),
    FOLLOWS,
    covers="Relu",
    elementwise=True,
    commutes_with_scale=True,
    rectifies=True,
)
# tflite-micro's does not rescale.
row(
    "RELU6",
    tf.nn.relu6,
    (2, 3),
    FOLLOWS,
    covers="Relu6",
    rounds=True,
    elementwise=True,
    commutes_with_scale=True,
    rectifies=True,
)
row(
    "RELU_N1_TO_1",
    ACTIVATIONS["RELU_N1_TO_1"],
    (1, 1),
    bits=ONLY_8,
    elementwise=True,
    saturates=BOTH_SIDES,
    clipping=Clipping.FREE_WHERE_FLAT,
)
row(
    "RELU_0_TO_1",
    lambda x: tf.clip_by_value(x, 0.0, 1.0),
    (1, 1),
    bits=ONLY_8,
    elementwise=True,
    saturates=BOTH_SIDES,
    clipping=Clipping.FREE_WHERE_FLAT,
)
# At 16 bits a larger input scale overflows the multiplier.
_GATE = {"rule": FIXED, "tolerance": (1, 16), "input_spans": (2.0**-8, 2.0**16)}
row(
    "LOGISTIC",
    tf.sigmoid,
    (2, 3),
    covers="Sigmoid",
    fixed=by_width((1 / 256, -128), (2.0**-15, 0)),
    elementwise=True,
    saturates=BOTH_SIDES,
    takes_masks=True,
    clipping=Clipping.FREE_WHERE_FLAT,
    **_GATE,
)
row(
    "TANH",
    tf.tanh,
    (2, 3),
    covers="Tanh",
    fixed=by_width((1 / 128, 0), (2.0**-15, 0)),
    elementwise=True,
    saturates=BOTH_SIDES,
    clipping=Clipping.FREE_WHERE_FLAT,
    **_GATE,
)

_TABLE = {"interpolates": True, "tolerance": (1, 3)}
row(
    "HARD_SWISH",
    lambda x: x * tf.nn.relu6(x + 3.0) * (1 / 6),
    (1, 1),
    combines="sum",
    ratios=(0.0, 64.0),
    bits=ONLY_8,
    elementwise=True,
    clipping=Clipping.FREE_WHERE_FLAT,
    rectifies=True,
)
row(
    "ELU",
    tf.nn.elu,
    (1, 1),
    bits=ONLY_8,
    elementwise=True,
    saturates=BELOW,
    clipping=Clipping.FREE_WHERE_FLAT,
)
row(
    "GELU",
    tf.nn.gelu,
    (2, 2),
    options="Gelu",
    elementwise=True,
    clipping=Clipping.FREE_WHERE_FLAT,
    rectifies=True,
    **_TABLE,
)
row(
    "LEAKY_RELU",
    tf.nn.leaky_relu,
    (1, 2),
    options="LeakyRelu",
    elementwise=True,
    commutes_with_scale=True,
    clipping=Clipping.TOLERATED,
    rectifies=True,
)
row(
    "PRELU",
    lambda x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x),
    (1, 1),
    bits=ONLY_8,
    elementwise=True,
    commutes_with_scale=True,
    clipping=Clipping.TOLERATED,
    rectifies=True,
)
row(
    "ABS",
    tf.abs,
    (2, 3),
    covers="Abs",
    version=lambda op: 5 * op.reads("int32"),
    elementwise=True,
    commutes_with_scale=True,
    clipping=Clipping.TOLERATED,
)
row("EXP", tf.exp, (2, 2), elementwise=True, saturates=BELOW, takes_masks=True, **_TABLE)
row(
    "LOG",
    lambda x: tf.math.log(tf.maximum(x, _TINY)),
    (2, 2),
    undefined=-32768,
    elementwise=True,
    **_TABLE,
)
row(
    "RSQRT",
    lambda x: tf.math.rsqrt(tf.maximum(x, _TINY)),
    (2, 3),
    covers="Rsqrt",
    undefined=32767,
    elementwise=True,
    **_TABLE,
)


def _look_up(x: tf.Tensor, function: Expr) -> tf.Tensor:
    # A range always holds zero, which may lie outside the function's domain.
    y = Evaluator(lambda name: tf.stop_gradient(x))(function)
    is_defined = tf.math.is_finite(y)
    safe = tf.where(is_defined, x, 1.0)
    extreme = tf.where(tf.math.is_nan(y), 0.0, tf.clip_by_value(y, -1 / _TINY, 1 / _TINY))
    return tf.where(is_defined, Evaluator(lambda name: safe)(function), extreme)


# Any function of "x", as a GATHER from a table of its 256 results.
row("LOOKUP", _look_up, (1, 1), bits=ONLY_8, elementwise=True)


@lowers("LeakyRelu")
def _leaky_relu(node: Node, b: Builder) -> Tensor:
    return b.emit("LEAKY_RELU", b.tensor(node.inputs[0]), alpha=node.attr("alpha"))


@lowers("Elu")
def elu(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    if b.has("ELU") or not b.has("EXP"):
        return b.emit("ELU", x)
    negative = b.emit("EXP", b.emit("MINIMUM", x, literal(0.0)))
    return b.emit("ADD", b.emit("ADD", negative, literal(-1.0)), b.emit("RELU", x))


@lowers("Exp|Log")
def _exp_or_log(node: Node, b: Builder) -> Tensor:
    return b.emit(node.op.upper(), b.tensor(node.inputs[0]))


def square_root(b: Builder, x: Tensor) -> Tensor:
    """Only the newest LiteRT has a quantized SQRT."""
    return b.emit("SQRT", x) if b.has("SQRT") else b.emit("MUL", x, b.emit("RSQRT", x))


@lowers("Sqrt")
def _sqrt(node: Node, b: Builder) -> Tensor:
    return square_root(b, b.tensor(node.inputs[0]))


def _trained_grid(op: Op) -> tuple[float, int]:
    low, high = op.attrs["low"], op.attrs["high"]
    if op.bits == 16:
        return high / 32767, 0
    scale = (high - low) / 255
    return scale, int(np.clip(math.floor(-low / scale + 0.5), 0, 255)) - 128


# A range that the model was trained with. It writes no op: its input takes that range.
row(
    "FAKE_QUANT",
    lambda x, low, high, bits: tf.clip_by_value(x, low, high),
    (1, 1),
    RangeRule.SHARED,
    fixed=_trained_grid,
    only_width=lambda op: op.attrs["bits"],
    rounds=True,
    written_as="",
)


@lowers("FakeQuantWithMinMaxVars|FakeQuantWithMinMaxArgs")
def _fake_quant(node: Node, b: Builder) -> Tensor:
    if node.op.endswith("Args"):
        low, high = node.attr("min"), node.attr("max")
    else:
        low, high = (constant(value, "range").item() for value in node.inputs[1:])
    # The op shifts its range until zero is one of its levels. Float32 decides which on a tie.
    first = node.attr("narrow_range")
    levels = 2 ** node.attr("num_bits") - 1 - first
    scale = np.maximum(np.float32(high) - np.float32(low), np.float32(_TINY)) / np.float32(levels)
    zero = math.floor(float(np.float32(first) - np.float32(low) / scale) + 0.5) - first
    low = -float(scale) * min(max(zero, 0), levels)
    high, bits = low + levels * float(scale), 8 if node.attr("num_bits") <= 8 else 16
    if bits == 16:
        high = max(-low * (32767 / 32768), high)
        low = -high * (32768 / 32767)
    return b.emit("FAKE_QUANT", b.tensor(node.inputs[0]), low=low, high=high, bits=bits)


row(
    "QUANTIZE",
    lambda x: x,
    (1, 1),
    version=lambda op: 2 * (op.outputs[0].dtype == "int16"),
    elementwise=True,
    clipping=Clipping.TOLERATED,
)


def _dequantize_version(op: Any) -> int:
    (x,) = op.inputs
    versions = {"float16": 3, "int4": 6, "int2": 7}
    return versions.get(x.dtype) or 5 * (x.is_quantized and len(x.scale) > 1)


row("DEQUANTIZE", lambda x: x, (2, 3), version=_dequantize_version, elementwise=True)
