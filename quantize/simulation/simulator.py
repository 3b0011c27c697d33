"""Runs steps on TensorFlow tensors, eagerly or into a graph, in float or as the file will."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from quantize.kernels import KERNELS, RangeRule
from quantize.kernels.expressions import Evaluator, Expr, sum_inputs
from quantize.kernels.steps import Step, Tensor
from quantize.kernels.table import compute
from quantize.planning.plan import Plan
from quantize.simulation import gradients, quantizers
from quantize.simulation.quantizers import Grid, Grids, Quantized


class FloatSimulator:
    """Runs steps without rounding. It keeps what it derives from weights and shapes, so it serves
    one set of weights and one input shape."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        """`read` gives a variable, or a graph's tensor that the input's values do not affect."""
        self.values: dict[str, tf.Tensor] = {}
        self.evaluate = Evaluator(
            lambda name: self.values[name] if name in self.values else read(name)
        )

    def admit(self, tensor: Tensor, value: Any) -> None:
        """Sets a tensor that no step of this simulator produced, such as an input."""
        self.values[tensor.name] = tf.cast(value, tensor.dtype)

    def run(self, step: Step) -> list[tf.Tensor]:
        """Computes a step from `values`, and adds its outputs to them."""
        results = self._results(step)
        self.values.update((y.name, result) for y, result in zip(step.outputs, results))
        return results

    def _results(self, step: Step) -> list[tf.Tensor]:
        return compute(step, self.operands(step))

    def operands(self, step: Step) -> list[tf.Tensor]:
        inputs = step.inputs
        return [self.values[x.name] if isinstance(x, Tensor) else self.evaluate(x) for x in inputs]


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
        self._sharers: dict[Any, dict[Any, Step]] = collections.defaultdict(dict)
        for step in plan.steps:
            if KERNELS[step.kernel].weights:
                self._sharers[_weight_key(step)].setdefault(self._bias_key(step), step)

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

    def operands(self, step: Step) -> list[tf.Tensor]:
        constants = self.constants(step)
        operands = super().operands(step)
        return [constants[i].values if i in constants else x for i, x in enumerate(operands)]

    def _results(self, step: Step) -> list[tf.Tensor]:
        kernel, operands = KERNELS[step.kernel], self.operands(step)
        if kernel.interpolates and step.bits == 16:
            results = [self._interpolated(step, *operands)]
        elif self.learns and _is_pointwise(step, operands):
            with gradients.pointwise_convolutions():
                results = compute(step, operands, activate=not self._clamp_activates(step))
        else:
            results = compute(step, operands, activate=not self._clamp_activates(step))
        if kernel.weights and kernel.weights.rounds_twice(step, self.plan.settings.target):
            results = [self._pushed(step, *results)]
        if kernel.keeps_range and not kernel.rounds:
            return results
        if kernel.ties_outwards:
            results = [quantizers.break_ties(results[0], self.grid(step.outputs[0]))]
        return [self._rounded(step, y, result) for y, result in zip(step.outputs, results)]

    def _pushed(self, step: Step, y: tf.Tensor) -> tf.Tensor:
        """In a second rounding, LiteRT's ties go up, and tflite-micro's away from zero."""
        push = quantizers.second_rounding(self.constants(step)[2].scale, self.grid(step.outputs[0]))
        is_up = self.plan.settings.target == "litert" or step.activation in ("RELU", "RELU6")
        return y + (push if is_up else tf.stop_gradient(tf.sign(y)) * push)

    def _rounded(self, step: Step, tensor: Tensor, value: tf.Tensor) -> tf.Tensor:
        kernel = KERNELS[step.kernel]
        if not (self._ranges and tensor.is_real):
            return self.quantize(tensor, value)
        if kernel.keeps_range or kernel.rule is RangeRule.FIXED:
            # Nothing can leave such a range, so there is nothing to mask or to learn.
            return gradients.passing(value, functools.partial(self.quantize, tensor))
        number, rows = self.plan.range_numbers[tensor.name], gradients.sample_rows(value)
        return self._ranges.quantize(value, number, self._clamp_activates(step), rows)

    def _clamp_activates(self, step: Step) -> bool:
        """Says whether clipping to the output's range already does the fused activation's work."""
        if step.activation is None or step.bits != 8 or not step.outputs[0].is_real:
            return False
        if not (self.learns or tf.executing_eagerly()):
            return False  # At exactly zero, FakeQuant's own gradient is not a ReLU's.
        grid = self.plan.range_of(step.outputs[0])
        low, high = quantizers.fixed_bounds(grid) if grid.fixed else grid.limits
        return low == 0 and (step.activation == "RELU" or high <= 6)

    def _interpolated(self, step: Step, x: tf.Tensor) -> tf.Tensor:
        kernel, source = KERNELS[step.kernel], self.grid(step.tensors[0])
        function = functools.partial(kernel.compute, **step.attrs)
        result = self.grid(step.outputs[0])
        exact = function(x if kernel.undefined is None else tf.maximum(x, source.scale))
        table = quantizers.interpolate(function, kernel.undefined, x, source, result)
        return table + (exact - tf.stop_gradient(exact))

    def constants(self, step: Step) -> dict[int, Quantized]:
        """Returns the real operands that the file stores, on their grids, by input slot."""
        is_weighted = KERNELS[step.kernel].weights is not None
        key = (_weight_key(step), self._bias_key(step)) if is_weighted else step
        if key not in self._constants:
            self._constants[key] = self._linear(step) if is_weighted else self._others(step)
        return self._constants[key]

    def _bias_key(self, step: Step) -> Any:
        return step.inputs[2], self.plan.range_numbers[step.tensors[0].name]

    def _linear(self, step: Step) -> dict[int, Quantized]:
        weights, bias = self.weights(step), self._static(step, 2)
        if step.input_mean:
            errors = (self._static(step, 1) - weights.values) * self.evaluate(step.input_mean)
            bias += sum_inputs(errors)
        scale = self.grid(step.tensors[0]).scale * weights.scale
        return {1: weights, 2: quantizers.quantize_bias(bias, scale, self._rounding)}

    def _static(self, step: Step, slot: int) -> tf.Tensor:
        operand = step.inputs[slot]
        assert isinstance(operand, Expr)
        return self.evaluate(operand)

    def weights(self, step: Step) -> Quantized:
        """Returns a step's weights. Steps that share them get one grid, which suits them all."""
        key = _weight_key(step)
        if key not in self._weights and self.learns and step.weight_bits < 8:
            firsts = (next(iter(steps.values())) for steps in self._sharers.values())
            narrow = [first for first in firsts if first.weight_bits < 8]
            floats = [self._static(first, 1) for first in narrow]
            rounded = gradients.damped(floats, list(map(self._rounded_weights, narrow)))
            self._weights.update(zip(map(_weight_key, narrow), rounded))
        elif key not in self._weights:
            self._weights[key] = self._rounded_weights(step)
        return self._weights[key]

    def _rounded_weights(self, step: Step) -> Quantized:
        floors = map(self._least_weight_scale, self._sharers[_weight_key(step)].values())
        is_learned = self.learns and step.weight_bits < 8
        return quantizers.quantize_weights(
            self._static(step, 1),
            step.weight_bits,
            step.per_channel,
            self.evaluate(step.weight_reach) if step.weight_reach else None,
            tf.stop_gradient(functools.reduce(tf.maximum, floors)),
            gradients.learning_scale(step.weight_bits) if is_learned else self._rounding,
        )

    def _least_weight_scale(self, step: Step) -> tf.Tensor:
        """A channel's scale must leave room for its bias, and a rescale that is not zero."""
        for_bias = tf.abs(self._static(step, 2)) * (1 / quantizers.MAX_BIAS[step.bits])
        least_ratio = KERNELS[step.kernel].least_ratio(step.bits)
        for_rescale = self.grid(step.outputs[0]).scale * (4 * least_ratio)
        return tf.maximum(for_bias, for_rescale) / self.grid(step.tensors[0]).scale

    def _others(self, step: Step) -> dict[int, Quantized]:
        if not any(tensor.is_real for tensor in (*step.tensors, *step.outputs)):
            return {}
        slots = [i for i, operand in enumerate(step.inputs) if isinstance(operand, Expr)]
        reals = {i: x for i in slots if (x := self._static(step, i)).dtype == tf.float32}
        return {slot: self._constant(step, value) for slot, value in reals.items()}

    def _constant(self, step: Step, value: tf.Tensor) -> Quantized:
        kernel = KERNELS[step.kernel]
        reals = [t for t in (*step.tensors, *step.outputs) if t.is_real]
        source, result = self.grid(reals[0]), self.grid(reals[-1])
        if kernel.keeps_range:
            if self._ranges:
                number = self.plan.range_numbers[reals[-1].name]
                rounded = self._ranges.quantize(value, number, is_rectified=False, rows=0)
            else:
                rounded = quantizers.quantize(value, result)
            return Quantized(rounded, result.scale, result.zero_point)
        # Anything past `reach` saturates the output whatever the other operand is, so a mask's
        # -1e9 need not set the constant's scale.
        reach, least_scale = tf.float32.max, 4 * kernel.least_ratio(step.bits) * result.scale
        if kernel.combines == "sum":
            reach = source.high - source.low + result.high - result.low
        elif kernel.combines == "product":
            least_scale = least_scale / source.scale
            if step.kernel == "MUL":
                # At 16 bits the rescale must stay below 1, or the kernel's product overflows.
                share = 0.45 if step.bits == 16 else 1.0
                reach = share * (result.high - result.low) / source.scale

        def clipped(x: tf.Tensor) -> tf.Tensor:
            return tf.maximum(tf.minimum(x, tf.stop_gradient(reach)), tf.stop_gradient(-reach))

        value = gradients.passing(value, clipped) if self.learns else clipped(value)
        return quantizers.quantize_constant(value, step.bits, least_scale, self._rounding)


def _weight_key(step: Step) -> Any:
    return step.inputs[1], step.weight_bits, step.per_channel, step.weight_reach


def _is_pointwise(step: Step, operands: list[tf.Tensor]) -> bool:
    if step.kernel != "CONV_2D":
        return False
    return (*operands[1].shape[:2], step.attrs["stride_h"], step.attrs["stride_w"]) == (1,) * 4
