"""Composes a long, even softmax from 8-bit kernels, which is many times quicker than 16 bits.

The 8-bit SOFTMAX has a fixed step of 1/256, too coarse for weights that are all small. A product
has a range of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from quantize.kernels.expressions import vector
from quantize.kernels.steps import Operand, Step, Tensor
from quantize.planning import faint
from quantize.planning.cover import Cover, replaced
from quantize.planning.norms import NARROW
from quantize.planning.sensitive import Flow
from quantize.settings import Settings


def compose_even_softmaxes(cover: Cover, settings: Settings, spans: Mapping[str, float]) -> Cover:
    """Returns the cover itself if it has no such softmax. Otherwise observe the result anew."""

    def is_even(step: Step) -> bool:
        bits = settings.rule_for(*step.nodes).activation_bits or settings.activation_bits
        length = step.outputs[0].shape[-1]
        if step.kernel != "SOFTMAX" or not length or (bits, settings.target) != (8, "litert"):
            return False
        # A row's sum lies between one over its largest weight and its length.
        return spans.get(step.outputs[0].name, 1.0) * length <= NARROW

    parts = {s: _composed(s) for s in faint.probabilities(Flow(cover), spans) if is_even(s)}
    if not parts:
        return cover
    roots = (s for step in cover.steps for s in parts.get(step, ()) if s.kernel == "RSQRT")
    narrow_roots = (*cover.narrow_roots, *(root.outputs[0].name for root in roots))
    return dataclasses.replace(replaced(cover, parts), narrow_roots=narrow_roots)


def _composed(softmax: Step) -> list[Step]:
    (x,), (y,) = softmax.tensors, softmax.outputs
    steps: list[Step] = []

    def emit(kernel: str, like: Tensor, *others: Operand, **attrs: bool) -> Tensor:
        inputs = (like, *others)
        shape = (*like.shape[:-1], 1) if attrs else like.shape
        output = Tensor(f"{y.name}#even{len(steps)}", shape)
        steps.append(softmax.replace(kernel=kernel, inputs=inputs, outputs=(output,), attrs=attrs))
        return output

    last = vector([x.rank - 1])
    powers = emit("EXP", emit("SUB", x, emit("REDUCE_MAX", x, last, keep_dims=True)))
    root = emit("RSQRT", emit("SUM", powers, last, keep_dims=True))
    inverse = emit("MUL", root, root)
    return [*steps, softmax.replace(kernel="MUL", inputs=(powers, inverse), attrs={})]
