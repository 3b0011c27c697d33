"""Estimates the time that a graph's ops take, and weighs time against quantization error."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from quantize.ir.expressions import Evaluator, Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.targets import TARGETS, costs

CALL_NANOSECONDS = 5e3  # Setting an input, invoking and reading an output, around the ops.
OP_BYTES = 300  # An operator and its result, in the zoo's files.
# Errors, as shares of a result's variance. The pretrained MobileNetV2 and ResNet-18 are near the
# first, 25 dB, and change 2% of predictions. At the second, 15 dB, a classifier changes about 8%.
UNNOTICED, NOTICED = 0.003, 0.03
ENOUGH = 0.01  # 20 dB, at which an embedding keeps a cosine of 0.995.
# A classifier's user reads only the order of the top logits. The pretrained classifiers change as
# many predictions as those with a softmax do at this share of their error.
_LOGIT_SHARE = 1 / 8
UNUSABLE = 0.09  # Export refuses a file from 0.1.


def penalty(error: float, nanoseconds: float, is_in_logits: bool) -> float:
    """Returns what the precision solver minimises. A rise of 0.7 is worth twice the time.

    Halving an error is worth next to nothing at 35 dB, 1.6 times the time at 20 dB, and 5 times at
    10 dB.
    """
    error *= _LOGIT_SHARE if is_in_logits else 1
    # Far past what export takes, one file is nearly as bad as another.
    harm = 0.8 * math.log1p(error / UNNOTICED) + 2 * min(error / UNUSABLE, 2)
    return harm + math.log(nanoseconds + CALL_NANOSECONDS)


class Latency:
    def __init__(
        self, graph: LoweredGraph, target: str, sizes: Mapping[str, float], evaluate: Evaluator
    ) -> None:
        """`sizes` has each tensor's values for one sample."""
        self._target, self._sizes, self._evaluate = target, sizes, evaluate
        # XNNPACK runs `x * f(x)` as the table of `f` alone.
        self._tabled = {
            op
            for op in graph.ops
            if op.kernel == "MUL" and TARGETS[target].has_xnnpack
            for f in graph.before(op)
            if f.kernel in ("LOGISTIC", "TANH") and {*f.tensors, *f.outputs} == {*op.tensors}
        }

    def of(self, op: Op, bits: int = 8, values: float | None = None) -> float:
        """`values` stands in for the size of an op whose tensors were not observed."""
        kernel, form, macs = KERNELS[op.kernel], op.kernel, 0
        if kernel.weights:
            macs = math.prod(self._evaluate(op.expressions[0]).shape[:-1])
            if op.kernel == "DEPTHWISE_CONV_2D" and macs > costs.MAX_FAST_TAPS:
                form += "/large"
        elif op.kernel == "ADD" and [x.shape for x in op.tensors] == [op.outputs[0].shape] * 2:
            form += "/alike"
        elif op.kernel == "BATCH_MATMUL":
            macs = max(op.tensors[0].shape[-2 if op.attrs["adj_x"] else -1] or 1, 1)
        if values is None and bits == 8 and op in self._tabled:
            values = 0
        elif values is None:
            tensors = op.outputs if macs else (*op.tensors, *op.outputs)
            values = max(self._sizes.get(tensor.name, 0.0) for tensor in tensors)
        return costs.nanoseconds(self._target, form, bits, values, macs, kernel.keeps_range)

    def of_all(self, ops: Iterable[Op], bits: int = 8, values: float | None = None) -> float:
        return sum(self.of(op, bits, values) for op in ops)

    def in_float(self, ops: Iterable[Op]) -> float:
        """Returns the time of the layers' products in a float file, where a target has one."""
        macs = sum(
            math.prod(self._evaluate(op.expressions[0]).shape[:-1])
            * self._sizes.get(op.outputs[0].name, 0.0)
            for op in ops
            if KERNELS[op.kernel].weights
        )
        return macs * costs.FLOAT_PRODUCT * TARGETS[self._target].has_xnnpack

    def bytes(self, ops: Iterable[Op]) -> int:
        """Returns about what some ops take in a file, at 8 bits."""
        listed = list(ops)
        stored = {x for op in listed for x in op.expressions if self._is_stored(op, x)}
        return OP_BYTES * len(listed) + sum(math.prod(self._evaluate(x).shape) for x in stored)

    def _is_stored(self, op: Op, operand: Expr) -> bool:
        kernel = KERNELS[op.kernel]
        return (
            operand is op.inputs[1]
            if kernel.weights
            else kernel.gathers and operand is op.inputs[0]
        )

    def conversion(self, name: str) -> float:
        """Returns the time to take a tensor from one bit width to the other."""
        return costs.nanoseconds(self._target, "QUANTIZE/width", 8, self._sizes.get(name, 0.0))
