"""Moves arithmetic on whole numbers from float to int32, where a scale cannot make it inexact.

Models compute lengths, and indices from rounded coordinates, in float. Each such value is a
fraction: an int32 tensor over a fixed denominator.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.kernels.logic import MOVES
from quantize.kernels.whole_numbers import ROUNDINGS
from quantize.sources.expansions.expander import Expander, Unexpandable, constant, rules

_MAX_DENOMINATOR = 1024
_EXACT = 2**24  # Float32 holds every whole number up to this.
# Ops that commute with a positive factor, and which of their inputs take it.
_SCALED = {
    **dict.fromkeys(
        [*MOVES, "Neg", "Sum", "Max", "Min", "Tile", "BroadcastTo", "Unpack"], slice(1)
    ),
    **dict.fromkeys(["Abs", "Relu"], slice(1)),
    **dict.fromkeys(["Add", "AddV2", "Sub", "Minimum", "Maximum", "ClipByValue"], slice(None)),
    **dict.fromkeys(["Select", "SelectV2"], slice(1, None)),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
}


class _Fraction(NamedTuple):
    numerator: Value
    denominator: int = 1


class _Fractions:
    def __init__(self, e: Expander) -> None:
        self._e = e

    def __call__(self, value: Value) -> _Fraction:
        if value not in self._e.cache:
            self._e.cache[value] = None
            self._e.cache[value] = self._of(value)
        if (found := self._e.cache[value]) is None or found.denominator > _MAX_DENOMINATOR:
            raise Unexpandable
        return found

    def _add(self, op: str, x: Value, y: Value | int) -> Value:
        graph, name = self._e.graph, f"{x.node.name}/{op}"
        y = y if isinstance(y, Value) else graph.add_constant(f"{name}/y", np.int32(y))
        return self._e.adopt(graph.add(op, name, [x, y], T=tf.int32))

    def cast(self, x: Value, source: tf.DType, result: tf.DType) -> Value:
        if source == result:
            return x
        name = f"{x.node.name}/{result.name}"
        return self._e.adopt(self._e.graph.add("Cast", name, [x], SrcT=source, DstT=result))

    def _scaled(self, x: Value, factor: int) -> Value:
        return x if factor == 1 else self._add("Mul", x, factor)

    def _common(self, values: Sequence[Value]) -> tuple[list[Value], int]:
        fractions = list(map(self, values))
        common = math.lcm(*(d for _, d in fractions))
        return [self._scaled(x, common // d) for x, d in fractions], common

    def _of(self, value: Value) -> _Fraction:
        node = value.node
        if (array := value.constant) is not None:
            for d in (2**power for power in range(_MAX_DENOMINATOR.bit_length())):
                if np.all(np.abs(array) <= _EXACT / d) and not np.any(array * d % 1):
                    return _Fraction(self._e.graph.add_constant(node.name, np.int32(array * d)), d)
        elif node.op == "Cast" and node.attr("SrcT") in (tf.int32, tf.int64, tf.bool):
            return _Fraction(self.cast(node.inputs[0], node.attr("SrcT"), tf.int32))
        elif node.op in ROUNDINGS:
            try:
                return self.rounded(node.op, self(node.inputs[0]))
            except Unexpandable:  # A real value. The cast of its rounding has a lowering rule.
                return _Fraction(self.cast(value, tf.float32, tf.int32))
        elif node.op == "Mul":
            (x, d), (y, other) = map(self, node.inputs)
            return _Fraction(self._add("Mul", x, y), d * other)
        elif node.op in ("RealDiv", "Div", "FloorDiv"):
            divisor = constant(node.inputs[1])
            if divisor.shape == () and 0 < divisor <= _MAX_DENOMINATOR and not divisor % 1:
                x, d = self(node.inputs[0])
                quotient = _Fraction(x, d * int(divisor))
                return self.rounded("Floor", quotient) if node.op == "FloorDiv" else quotient
        elif node.op in _SCALED:
            inputs = list(node.inputs)
            inputs[_SCALED[node.op]], d = self._common(inputs[_SCALED[node.op]])
            copy = self._e.graph.add_copy(node, node.name, inputs)
            copy.set_attr("T", tf.int32)
            self._e.adopt(copy)
            return _Fraction(copy.output(value.index), d)
        raise Unexpandable

    def rounded(self, op: str, fraction: _Fraction) -> _Fraction:
        """Rounds as an op does. A cast rounds towards zero."""
        x, d = fraction
        if d == 1:
            return fraction
        if op == "Cast":  # Negative values round up.
            is_negative = self._add("Maximum", self._add("Minimum", x, 0), -1)
            x = self._add("Sub", x, self._scaled(is_negative, d - 1))
        elif op == "Ceil":
            x = self._add("AddV2", x, d - 1)
        elif op != "Floor":  # A tie goes up only from an odd number.
            is_odd = self._add("FloorMod", self._add("FloorDiv", x, d), 2)
            x = self._add("AddV2", self._add("AddV2", self._scaled(x, 2), d - 1), is_odd)
            d *= 2
        return _Fraction(self._add("FloorDiv", x, d))


def _cast(node: Node, e: Expander) -> None:
    source = node.inputs[0].node
    if node.attr("SrcT") != tf.float32 or node.attr("DstT") not in (tf.int32, tf.int64):
        return
    while source.op in MOVES:
        source = source.inputs[0].node
    if source.op == "Cast" and source not in e.cache:  # Lowering sees through that.
        return
    fractions = _Fractions(e)
    whole, _ = fractions.rounded("Cast", fractions(node.inputs[0]))
    if whole.node.op != "Cast" or whole.node.inputs != node.inputs:
        e.replace(node.output(), fractions.cast(whole, tf.int32, node.attr("DstT")))


def _rounding(node: Node, e: Expander) -> None:
    fractions = _Fractions(e)
    whole = fractions.rounded(node.op, fractions(node.inputs[0]))
    result = fractions.cast(whole.numerator, tf.int32, tf.float32)
    e.cache[result.node] = None
    e.replace(node.output(), result)


RULES = {"Cast": _cast, **rules("|".join(ROUNDINGS), _rounding)}
