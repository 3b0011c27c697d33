"""Writes a mask that cancels a huge constant, `kept * 1e9 - 1e9`, as `(kept - 1) * 1e9`.

Ranges leave out a mask's huge values, so those cannot be relied on to cancel.
"""

from __future__ import annotations

import numpy as np

from quantize.ir.builder import Rewrite
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op
from quantize.kernels.linear import MILD_MASK
from quantize.passes.compilation import Compilation


def factor_masks(c: Compilation) -> LoweredGraph:
    def number(op: Op) -> float | None:
        values = [np.asarray(c.evaluate(x)) for x in op.expressions]
        return values[0].item() if len(values) == 1 and values[0].size == 1 else None

    def factored(op: Op) -> Replacements | None:
        if op.kernel not in ("ADD", "SUB") or len(op.tensors) != 1 or not op.outputs[0].is_real:
            return None
        (scaled,) = op.tensors
        product = c.graph.producers.get(scaled)
        if not product or product.kernel != "MUL" or product.activation:
            return None
        factor, offset = number(product), number(op)
        if not factor or offset is None or abs(offset) != abs(factor) or abs(factor) < -MILD_MASK:
            return None
        b, (x,), (size,) = Rewrite(op, "mask"), product.tensors, product.expressions
        operands = [part / size if isinstance(part, Expr) else x for part in op.inputs]
        b.emit("MUL", b.emit(op.kernel, *operands, shape=op.outputs[0].shape), size)
        is_needed = c.graph.sole_reader(scaled) is not op
        return {op: b.finished()} | ({} if is_needed else {product: []})

    return c.rewritten(factored)
