"""Composes a long, even softmax from 8-bit kernels, which is many times quicker than 16 bits.

The 8-bit SOFTMAX has a fixed step of 1/256, too coarse for weights that are all small. A product
has a range of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from quantize.ir.expressions import vector
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Operand, Tensor
from quantize.passes.precision import faint
from quantize.passes.precision.norms import NARROW
from quantize.settings import Settings


def compose_even_softmaxes(
    lowered: LoweredGraph, settings: Settings, spans: Mapping[str, float]
) -> LoweredGraph:
    """Returns the graph itself if it has no such softmax. Otherwise observe the result anew."""

    def is_even(op: Op) -> bool:
        bits = settings.rule_for(*op.nodes).activation_bits or settings.activation_bits
        length = op.outputs[0].shape[-1]
        if op.kernel != "SOFTMAX" or not length or (bits, settings.target) != (8, "litert"):
            return False
        # A row's sum lies between one over its largest weight and its length.
        return spans.get(op.outputs[0].name, 1.0) * length <= NARROW

    parts = {s: _composed(s) for s in faint.probabilities(lowered, spans) if is_even(s)}
    if not parts:
        return lowered
    roots = (s for op in lowered.ops for s in parts.get(op, ()) if s.kernel == "RSQRT")
    narrow_roots = (*lowered.narrow_roots, *(root.outputs[0].name for root in roots))
    return dataclasses.replace(lowered.replaced(parts), narrow_roots=narrow_roots)


def _composed(softmax: Op) -> list[Op]:
    (x,), (y,) = softmax.tensors, softmax.outputs
    ops: list[Op] = []

    def emit(kernel: str, like: Tensor, *others: Operand, **attrs: bool) -> Tensor:
        inputs = (like, *others)
        shape = (*like.shape[:-1], 1) if attrs else like.shape
        output = y.derived(f"even{len(ops)}", shape=shape)
        ops.append(softmax.replace(kernel=kernel, inputs=inputs, outputs=(output,), attrs=attrs))
        return output

    last = vector([x.rank - 1])
    powers = emit("EXP", emit("SUB", x, emit("REDUCE_MAX", x, last, keep_dims=True)))
    root = emit("RSQRT", emit("SUM", powers, last, keep_dims=True))
    inverse = emit("MUL", root, root)
    return [*ops, softmax.replace(kernel="MUL", inputs=(powers, inverse), attrs={})]
