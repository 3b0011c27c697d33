"""Runs ops on TensorFlow tensors, eagerly or into a graph, in float or as the file will."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from quantize.ir.expressions import Evaluator, Expr, sum_inputs
from quantize.ir.ops import Op, Operand, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS, RangeRule
from quantize.kernels.table import compute
from quantize.simulation import gradients, quantizers
from quantize.simulation.quantizers import Grid, Grids, Quantized
from quantize.targets import TARGETS

# The largest sum of one channel's weight codes that Vela takes. Times 255, it still fits 32 bits.
MAX_WEIGHT_SUM = 127 * 2**16


class FloatSimulator:
    """Runs ops without rounding. It keeps what it derives from weights and shapes, so it serves
    one set of weights and one input shape."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        """`read` gives a variable, or a graph's tensor that the input's values do not affect."""
        self.values: dict[str, tf.Tensor] = {}
        self._read = lambda name: self.values[name] if name in self.values else read(name)
        self.evaluate = Evaluator(self._read)

    def forget(self) -> None:
        """Drops what was derived from the weights, for a caller that goes layer by layer."""
        self.evaluate = Evaluator(self._read)

    def admit(self, tensor: Tensor, value: Any) -> None:
        """Sets a tensor that no op of this simulator produced, such as an input."""
        self.values[tensor.name] = tf.cast(value, tensor.dtype)

    def run(self, op: Op) -> list[tf.Tensor]:
        """Computes an op from `values`, and adds its outputs to them."""
        results = self._results(op)
        self.values.update((y.name, result) for y, result in zip(op.outputs, results))
        return results

    def _results(self, op: Op) -> list[tf.Tensor]:
        return compute(op, self.operands(op))

    def operands(self, op: Op) -> list[tf.Tensor]:
        return list(map(self._operand, op.inputs))

    def _operand(self, x: Operand) -> tf.Tensor:
        if isinstance(x, Tensor):
            return self.values[x.name]
        return self.evaluate.keeping_only(x) if tf.executing_eagerly() else self.evaluate(x)


class Simulator(FloatSimulator):
    """Rounds inputs, weights, biases, constants and results as the integer file does."""

    def __init__(
        self, plan: Plan, grids: Grids, read: Callable[[str], Any], *, learns: bool = False
    ) -> None:
        """With `learns`, a graph gets gradients that train ranges and scales. No value changes."""
        super().__init__(read)
        self.learns = learns
        self.plan = plan
        self.grids = grids
        self._ranges = gradients.LearnedRanges(grids) if learns else None
        self._rounding = gradients.passing if learns else quantizers.with_identity_gradient
        self._weights: dict[Any, Quantized] = {}
        self._constants: dict[Any, dict[int, Quantized]] = {}
        self._sharers: dict[Any, dict[Any, Op]] = collections.defaultdict(dict)
        for op in plan.ops:
            if KERNELS[op.kernel].weights:
                self._sharers[_weight_key(op)].setdefault(self._bias_key(op), op)

    def forget(self) -> None:
        super().forget()
        self._weights.clear()
        self._constants.clear()

    def grid(self, tensor: Tensor) -> Grid:
        return self.grids[self.plan.range_numbers[tensor.name]]

    def quantize(self, tensor: Tensor, value: tf.Tensor) -> tf.Tensor:
        return quantizers.quantize(value, self.grid(tensor)) if tensor.is_real else value

    def admit(self, tensor: Tensor, value: Any) -> None:
        value = tf.cast(value, tensor.dtype)
        if self.learns and tensor.is_real:
            # An input does not change in training, and learning its range would take the first
            # layer's gradient for nothing else.
            grid = quantizers.frozen(self.grid(tensor))
            self.values[tensor.name] = quantizers.quantize(value, grid)
        else:
            self.values[tensor.name] = self.quantize(tensor, value)

    def operands(self, op: Op) -> list[tf.Tensor]:
        constants = self.constants(op)
        operands = [
            constants[i].values if i in constants else self._operand(x)
            for i, x in enumerate(op.inputs)
        ]
        if op.activations.mode == "dynamic":
            # A dense layer has a scale for each row, and a convolution one for each image.
            axes = [-1] if op.kernel == "FULLY_CONNECTED" else [1, 2, 3]
            operands[0] = quantizers.quantize_dynamically(operands[0], axes)
        return operands

    def _results(self, op: Op) -> list[tf.Tensor]:
        kernel, operands = KERNELS[op.kernel], self.operands(op)
        if op.activations.mode != "static":
            return compute(op, operands)
        if kernel.interpolates and op.bits == 16:
            results = [self._interpolated(op, *operands)]
        elif self.learns and _is_pointwise(op, operands):
            with gradients.pointwise_convolutions():
                results = compute(op, operands, activate=not self._clamp_activates(op))
        else:
            results = compute(op, operands, activate=not self._clamp_activates(op))
        if kernel.weights and kernel.weights.rounds_twice(op, self.plan.settings.target):
            results = [self._pushed(op, *results)]
        if kernel.keeps_range and not kernel.rounds:
            return results
        if kernel.ties_outwards:
            results = [quantizers.break_ties(results[0], self.grid(op.outputs[0]))]
        return [self._rounded(op, y, result) for y, result in zip(op.outputs, results)]

    def _pushed(self, op: Op, y: tf.Tensor) -> tf.Tensor:
        """In a second rounding, LiteRT's ties go up, and tflite-micro's away from zero."""
        push = quantizers.second_rounding(self.constants(op)[2].scale, self.grid(op.outputs[0]))
        is_up = TARGETS[self.plan.settings.target].has_xnnpack or op.activation in ("RELU", "RELU6")
        return y + (push if is_up else tf.stop_gradient(tf.sign(y)) * push)

    def _rounded(self, op: Op, tensor: Tensor, value: tf.Tensor) -> tf.Tensor:
        kernel = KERNELS[op.kernel]
        if not (self._ranges and tensor.is_real):
            return self.quantize(tensor, value)
        if kernel.keeps_range or kernel.rule is RangeRule.FIXED:
            # Nothing can leave such a range, so there is nothing to mask or to learn.
            return gradients.passing(value, functools.partial(self.quantize, tensor))
        number, rows = self.plan.range_numbers[tensor.name], gradients.sample_rows(value)
        return self._ranges.quantize(value, number, self._clamp_activates(op), rows)

    def _clamp_activates(self, op: Op) -> bool:
        """Says whether clipping to the output's range already does the fused activation's work."""
        if op.activation is None or op.bits != 8 or not op.outputs[0].is_real:
            return False
        if not (self.learns or tf.executing_eagerly()):
            return False  # At exactly zero, FakeQuant's own gradient is not a ReLU's.
        grid = self.plan.range_of(op.outputs[0])
        low, high = quantizers.fixed_bounds(grid) if grid.fixed else grid.limits
        return low == 0 and (op.activation == "RELU" or high <= 6)

    def _interpolated(self, op: Op, x: tf.Tensor) -> tf.Tensor:
        kernel, source = KERNELS[op.kernel], self.grid(op.tensors[0])
        function = functools.partial(kernel.compute, **op.attrs)
        result = self.grid(op.outputs[0])
        exact = function(x if kernel.undefined is None else tf.maximum(x, source.scale))
        table = quantizers.interpolate(function, kernel.undefined, x, source, result)
        return table + (exact - tf.stop_gradient(exact))

    def constants(self, op: Op) -> dict[int, Quantized]:
        """Returns the real operands that the file stores, on their grids, by input slot."""
        is_weighted = KERNELS[op.kernel].weights is not None
        key = (_weight_key(op), self._bias_key(op)) if is_weighted else op
        if key not in self._constants:
            self._constants[key] = self._linear(op) if is_weighted else self._others(op)
        return self._constants[key]

    def _bias_key(self, op: Op) -> Any:
        return op.inputs[2:3], self.plan.range_numbers.get(op.tensors[0].name)

    def _linear(self, op: Op) -> dict[int, Quantized]:
        weights = self.weights(op)
        if op.kernel == "EMBEDDING_LOOKUP":
            return {1: weights}
        bias = self._static(op, 2)
        if op.input_mean:
            errors = (self._static(op, 1) - weights.values) * self.evaluate(op.input_mean)
            bias += sum_inputs(errors)
        if op.activations.mode != "static":
            return {1: weights, 2: Quantized(bias, None)}
        scale = self.grid(op.tensors[0]).scale * weights.scale
        return {1: weights, 2: quantizers.quantize_bias(bias, scale, self._rounding)}

    def _static(self, op: Op, slot: int) -> tf.Tensor:
        operand = op.inputs[slot]
        assert isinstance(operand, Expr)
        # Eagerly, only the rounded weights are kept. A graph must compute each expression once.
        is_kept = not (KERNELS[op.kernel].weights and tf.executing_eagerly())
        return self.evaluate(operand) if is_kept else self.evaluate.once(operand)

    def weights(self, op: Op) -> Quantized:
        """Returns an op's weights. Ops that share them get one grid, which suits them all."""
        key = _weight_key(op)
        if key not in self._weights and self.learns and op.weights.bits < 8:
            firsts = (next(iter(ops.values())) for ops in self._sharers.values())
            narrow = [first for first in firsts if first.weights.bits < 8]
            floats = [self._static(first, 1) for first in narrow]
            rounded = gradients.damped(floats, list(map(self._rounded_weights, narrow)))
            self._weights.update(zip(map(_weight_key, narrow), rounded))
        elif key not in self._weights:
            self._weights[key] = self._rounded_weights(op)
        return self._weights[key]

    def _rounded_weights(self, op: Op) -> Quantized:
        weights, spec = self._static(op, 1), op.weights
        if spec.mode == "float":
            return _as_float(weights, spec.bits)
        clip_ratio = self.evaluate(op.clip_ratio) if op.clip_ratio else None
        is_learned = self.learns and spec.bits < 8
        rounding = gradients.learning_scale(spec.bits) if is_learned else self._rounding
        if spec.block_size:
            return quantizers.quantize_blocks(weights, spec, clip_ratio, rounding)
        floors = map(self._least_weight_scale, self._sharers[_weight_key(op)].values())
        least_scale = tf.stop_gradient(functools.reduce(tf.maximum, floors))
        return quantizers.quantize_weights(
            weights, spec.bits, spec.per_channel, clip_ratio, least_scale, rounding
        )

    def _least_weight_scale(self, op: Op) -> tf.Tensor:
        """A channel's scale must leave room for its bias, and a rescale that is not zero."""
        if op.activations.mode != "static" or op.kernel == "EMBEDDING_LOOKUP":
            return tf.constant(quantizers.MIN_SPAN**2)
        for_bias = tf.abs(self._static(op, 2)) * (1 / quantizers.MAX_BIAS[op.bits])
        least_ratio = KERNELS[op.kernel].least_ratio(op.bits)
        for_rescale = self.grid(op.outputs[0]).scale * (4 * least_ratio)
        source, weights = self.grid(op.tensors[0]).scale, self._static(op, 1)
        least = tf.maximum(for_bias, for_rescale) / source
        if (count := weights.shape[:-1].num_elements()) <= MAX_WEIGHT_SUM // 254:
            return least
        # In so long a sum the codes must be small enough that no input can wrap the accumulator.
        total = sum_inputs(tf.abs(weights)) + tf.abs(self._static(op, 2)) / (source * 2**op.bits)
        return tf.maximum(least, total / max(MAX_WEIGHT_SUM - count / 2, MAX_WEIGHT_SUM / 2))

    def _others(self, op: Op) -> dict[int, Quantized]:
        slots = [i for i, operand in enumerate(op.inputs) if isinstance(operand, Expr)]
        if op.weights.mode == "float":
            return {slot: _as_float(self._static(op, slot), op.weights.bits) for slot in slots}
        if not any(tensor.is_real for tensor in (*op.tensors, *op.outputs)):
            return {}
        reals = {i: x for i in slots if (x := self._static(op, i)).dtype == tf.float32}
        return {slot: self._constant(op, value) for slot, value in reals.items()}

    def _constant(self, op: Op, value: tf.Tensor) -> Quantized:
        kernel = KERNELS[op.kernel]
        reals = [t for t in (*op.tensors, *op.outputs) if t.is_real]
        source, result = self.grid(reals[0]), self.grid(reals[-1])
        if kernel.keeps_range:
            if self._ranges:
                number = self.plan.range_numbers[reals[-1].name]
                rounded = self._ranges.quantize(value, number, is_rectified=False, rows=0)
            else:
                rounded = quantizers.quantize(value, result)
            return Quantized(rounded, result.scale, result.zero_point)
        # Anything past `limit` saturates the output whatever the other operand is, so a mask's
        # -1e9 need not set the constant's scale.
        limit, least_scale = tf.float32.max, 4 * kernel.least_ratio(op.bits) * result.scale
        if kernel.combines == "sum":
            limit = source.high - source.low + result.high - result.low
        elif kernel.combines == "product":
            least_scale = least_scale / source.scale
            if op.kernel == "MUL":
                # At 16 bits the rescale must stay below 1, or the kernel's product overflows.
                share = 0.45 if op.bits == 16 else 1.0
                limit = share * (result.high - result.low) / source.scale

        def clipped(x: tf.Tensor) -> tf.Tensor:
            return tf.maximum(tf.minimum(x, tf.stop_gradient(limit)), tf.stop_gradient(-limit))

        value = gradients.passing(value, clipped) if self.learns else clipped(value)
        symmetric = op.kernel in TARGETS[self.plan.settings.target].symmetric_operands
        return quantizers.quantize_constant(value, op.bits, least_scale, self._rounding, symmetric)


def _as_float(x: tf.Tensor, bits: int) -> Quantized:
    rounded = quantizers.with_identity_gradient(x, quantizers.to_float16) if bits == 16 else x
    return Quantized(rounded, None)


def _weight_key(op: Op) -> Any:
    return op.inputs[1], op.weights, op.clip_ratio


def _is_pointwise(op: Op, operands: list[tf.Tensor]) -> bool:
    if op.kernel != "CONV_2D":
        return False
    return (*operands[1].shape[:2], op.attrs["stride_h"], op.attrs["stride_w"]) == (1,) * 4
