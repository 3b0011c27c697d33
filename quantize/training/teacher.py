"""The float model as a teacher, and how far a student's outputs are from its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from quantize.data import Samples
from quantize.errors import ModelError
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.kernels import KERNELS
from quantize.simulation.executor import batches
from quantize.simulation.float_model import FloatModel

# Of (target, result), for each element.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
# One op of an 8-bit probability. Smaller ones round to zero, which has no logarithm.
_FLOOR = 1 / 256


class Teacher:
    """Runs a program in float with the weights that the source had."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._model = FloatModel(program)

    def reset_states(self) -> None:
        self._model.state = [state.initial for state in self._program.states]

    def __call__(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns each output as a flat array, and moves the state on."""
        results = map(self._model.run, batches(self._program, Samples(tuple(batch))))
        return [np.concatenate(list(map(np.ravel, pieces))) for pieces in zip(*results)]


def choose_losses(program: Program, plan: Plan, targets: Sequence[np.ndarray]) -> dict[int, Loss]:
    """Returns a loss for each output that can be learned from, by its position."""
    is_fixed_size = all(None not in port.shape[1:] for port in program.inputs)
    losses: dict[int, Loss] = {}
    for i, port in enumerate(program.outputs):
        # Where values decide the size, as of a list of detections, elements do not pair up.
        varies = is_fixed_size and None in port.shape[1:]
        if plan.outputs[i].is_floating and tf.as_dtype(port.dtype).is_floating and not varies:
            kernel = _last_kernel(plan, i)
            losses[i] = _BY_KERNEL.get(kernel) or _squared_error(targets[i])
    if not losses:
        raise ModelError(
            "Distillation needs an output of real numbers, and this model has none. Prepare it "
            "with `outputs` that name its scores, or train it with `fit`."
        )
    return losses


def _last_kernel(plan: Plan, output: int) -> str:
    """Returns the kernel that computed an output's values, however they were moved after that."""
    producers = plan.producers
    op = producers.get(plan.outputs[output])
    while op and (KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE"):
        sources = [x for x in op.tensors if x.is_floating]
        op = producers.get(sources[0]) if len(sources) == 1 else None
    return op.kernel if op else ""


def _divergence(target: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    """Kullback-Leibler's, in the form that holds for masses that do not sum to one."""
    target, result = tf.maximum(target, 0.0) + _FLOOR, tf.maximum(result, 0.0) + _FLOOR
    return target * tf.math.log(target / result) - target + result


def _squared_error(sample: np.ndarray) -> Loss:
    """Suits logits too, as the divergence at a high temperature. It is free of the unit."""
    spread = float(np.std(sample[np.isfinite(sample)], dtype=np.float64)) or 1.0
    return lambda target, result: (
        tf.square(tf.where(tf.math.is_finite(target), result - target, 0.0) / spread) / 2
    )


_BY_KERNEL: dict[str, Loss] = {
    "SOFTMAX": _divergence,
    "LOG_SOFTMAX": lambda target, result: _divergence(tf.exp(target), tf.exp(result)),
    "LOGISTIC": lambda p, q: _divergence(p, q) + _divergence(1 - p, 1 - q),
}
