"""`distill`: fine-tuning without labels, towards what the float model computes."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.data import collect
from quantize.errors import DataError, QuantizeError
from quantize.kernels import KERNELS
from quantize.simulation.model import QuantizedModel
from quantize.training.teacher import Teacher, choose_losses

Batch = Sequence[np.ndarray]
HELD_OUT_SHARE = 0.15
MAX_HELD_OUT = 512
# Each stage's share of the steps, and whether weights may change their codes in it. Every such
# change is a jolt, and undoes some of what calibration arranged. So biases, gains and ranges get
# their chance first, and afterwards settle on the codes that were found.
STAGES = ((0.2, False), (0.6, True), (0.2, False))
CHECKS = 10
WARM_UP_SHARE = 0.1
# A held-out loss this many times the first one means that the steps are too long.
DIVERGED = 4.0
UNKNOWN_SIZE = 0.1  # Of a variable that is all zeros.


@dataclasses.dataclass(frozen=True)
class DistillReport:
    """The losses are on the held-out samples."""

    steps: int
    kept_step: int  # After which the model's weights were taken; 0 if it is unchanged.
    loss_before: float
    loss_after: float

    def __str__(self) -> str:
        if not self.kept_step:
            return f"{self.steps} steps of fine-tuning did not help, so the model is unchanged"
        return (
            f"Fine-tuned for {self.kept_step} of {self.steps} steps: the loss against the float "
            f"model fell from {self.loss_before:.3g} to {self.loss_after:.3g} on held-out samples"
        )


def distill(
    qmodel: QuantizedModel,
    data: Any,
    *,
    steps: int = 500,
    learning_rate: float | None = None,
    batch_size: int = 32,
    max_samples: int = 8192,
) -> DistillReport:
    """Fine-tunes `qmodel` in place to follow the float model on `data`, which needs no labels.

    Some samples are held out, and the model ends with the weights that did best on them, which
    may be those that it came with. `learning_rate` is the longest step, as a share of the size of
    each variable's values; by default it follows from the width of the weights.
    """
    _check_arguments(qmodel, steps, learning_rate, batch_size)
    program = qmodel.program
    inputs = collect(data, max_samples).fit_to(program.inputs, program.batch_size).inputs
    fitted, held_out = _split(qmodel, len(inputs[0]), batch_size)
    best = original = qmodel.get_weights()
    states = [state.numpy() for state in qmodel.states]
    try:
        student = _Student(qmodel, [[x[rows] for x in inputs] for rows in held_out])
        rate = learning_rate or _default_rate(qmodel)
        first = least = student.held_out_losses()
        kept_step = 0
        with progress.bar("Fine-tuning", steps) as advance:
            for step, rows in zip(range(1, steps + 1), fitted):
                share, moves_codes = _schedule((step - 0.5) / steps)
                student.learn([x[rows] for x in inputs], rate * share, moves_codes)
                advance(1)
                if step * CHECKS // steps == (step - 1) * CHECKS // steps:
                    continue
                losses = student.held_out_losses()
                if losses.mean() < least.mean() and _is_clearly_lower(losses, first):
                    best, least, kept_step = qmodel.get_weights(), losses, step
                elif not losses.mean() <= DIVERGED * first.mean():
                    student.restart(best)
                    rate /= 4
        original = best
    finally:
        qmodel.set_weights(original)
        for variable, value in zip(qmodel.states, states):
            variable.assign(value)
    return DistillReport(steps, kept_step, float(first.mean()), float(least.mean()))


def _check_arguments(qmodel: Any, steps: Any, learning_rate: Any, batch_size: Any) -> None:
    if not isinstance(qmodel, QuantizedModel):
        raise QuantizeError(
            f"`distill` takes the result of `quantize.prepare`, not a {type(qmodel).__name__}."
        )
    if not qmodel.trainable_variables:
        raise QuantizeError("The model has nothing to train. Set its `trainable` to True.")
    for name, value, least in (("steps", steps, 0), ("batch_size", batch_size, 1)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise QuantizeError(f"{name} is {value!r}, but must be an integer of {least} or more.")
    is_positive = isinstance(learning_rate, numbers.Real) and 0 < float(learning_rate) < math.inf
    if learning_rate is not None and not is_positive:
        raise QuantizeError(f"learning_rate is {learning_rate!r}, but must be positive, or None.")


def _split(
    qmodel: QuantizedModel, count: int, batch_size: int
) -> tuple[Iterator[np.ndarray], list[np.ndarray]]:
    """Returns the rows of endless batches to learn from, and those of the held-out batches."""
    piece = qmodel.program.batch_size or 1
    if qmodel.states:  # The samples are a series, so they keep their order.
        if count < 2 * piece:
            raise DataError(f"Distillation needs at least {2 * piece} samples, but got {count}.")
        size = max(min(batch_size, int(count * HELD_OUT_SHARE)) // piece, 1) * piece
        series = np.arange(count // size * size).reshape(-1, size)
        held = min(math.ceil(len(series) * HELD_OUT_SHARE), math.ceil(MAX_HELD_OUT / size))
        return itertools.cycle(series[:-held]), list(series[-held:])
    if count < 2:
        raise DataError("Distillation needs at least 2 samples, since it holds some out.")
    random = np.random.default_rng(0)
    held = min(math.ceil(count * HELD_OUT_SHARE), MAX_HELD_OUT)
    held_out, fitted = np.split(random.permutation(count), [held])
    # Every batch has one size, so that the models are traced once.
    size = math.ceil(min(batch_size, len(fitted)) / piece) * piece

    def in_batches(rows: np.ndarray) -> np.ndarray:
        return np.resize(rows, (math.ceil(len(rows) / size), size))

    epochs = (in_batches(random.permutation(fitted)) for _ in itertools.count())
    return itertools.chain.from_iterable(epochs), list(in_batches(held_out))


def _default_rate(qmodel: QuantizedModel) -> float:
    """Coarser weights have further to go to their next level, and more to gain from it."""
    widths = [step.weights.bits for step in qmodel.plan.ops if KERNELS[step.kernel].weights]
    return 0.04 / 2 ** min(widths, default=8)


def _schedule(elapsed: float) -> tuple[float, bool]:
    """Returns the share of the learning rate, which rises and falls in each stage, and its kind."""
    for length, moves_codes in STAGES:
        if elapsed <= length:
            part = elapsed / length
            return min(part / WARM_UP_SHARE, math.cos(math.pi / 2 * part) ** 2), moves_codes
        elapsed -= length
    return 0.0, False


def _is_clearly_lower(losses: np.ndarray, others: np.ndarray) -> bool:
    """Asks for a gain of one standard error, so that a few lucky samples do not decide."""
    gains = others - losses
    return bool(gains.mean() > gains.std() / math.sqrt(max(len(gains) - 1, 1)))


def _describe_variables(qmodel: QuantizedModel) -> Iterator[tuple[float, bool]]:
    """Yields the size of each trainable variable's values, and whether it decides on codes."""
    sources = dict(zip(map(id, qmodel.parameters), qmodel.program.variables))
    for variable in qmodel.trainable_variables:
        if source := sources.get(id(variable)):
            size = float(np.sqrt(np.mean(np.square(source.value, dtype=np.float64))))
            is_kernel = source.value.ndim > 1 and source.value.size > source.value.shape[-1]
            yield size or UNKNOWN_SIZE, is_kernel
        else:  # The logarithm of a range, or of a weight scale.
            yield 1.0, variable is not qmodel.range_stretch


class _Student:
    """Trains a model with Adam, in steps that are relative to each variable's size.

    A graph's weights may be of any size, and a frozen one no longer shows how it was trained.
    """

    def __init__(self, qmodel: QuantizedModel, held_out: Sequence[Batch]) -> None:
        self._qmodel = qmodel
        self._teacher = Teacher(qmodel.program)
        self._held_out = [(batch, self._teacher(batch)) for batch in held_out]
        targets = list(map(np.concatenate, zip(*(targets for _, targets in self._held_out))))
        self._losses = choose_losses(qmodel.program, qmodel.plan, targets)
        self._variables = qmodel.trainable_variables
        self._sizes, self._sets_codes = np.array(list(_describe_variables(qmodel))).T
        self._moments = [[tf.Variable(tf.zeros(v.shape)) for _ in "mv"] for v in self._variables]
        self._age = 0
        self._measure = tf.function(self._element_losses, autograph=False)
        self._update = tf.function(self._descend, autograph=False)

    def learn(self, batch: Batch, rate: float, moves_codes: bool) -> None:
        self._age += 1
        rates = rate * self._sizes * (1 if moves_codes else 1 - self._sets_codes)
        targets = self._wanted(self._teacher(batch))
        self._update(batch, targets, rates.astype(np.float32), tf.constant(float(self._age)))

    def restart(self, weights: Sequence[np.ndarray]) -> None:
        self._qmodel.set_weights(weights)
        self._age = 0
        for moment in itertools.chain(*self._moments):
            moment.assign(tf.zeros_like(moment))
        self._reset_states()

    def held_out_losses(self) -> np.ndarray:
        """Returns the loss of each sample."""
        self._reset_states()
        losses = []
        for batch, targets in self._held_out:
            outputs = self._measure(batch, self._wanted(targets))
            parts = [np.array_split(y.numpy(), len(batch[0])) for y in outputs]
            losses += [sum(p.sum() / max(p.size, 1) for p in sample) for sample in zip(*parts)]
        self._reset_states()
        return np.array(losses, np.float64)

    def _reset_states(self) -> None:
        self._qmodel.reset_states()
        self._teacher.reset_states()

    def _wanted(self, targets: Batch) -> list[np.ndarray]:
        return [targets[i].astype(np.float32) for i in self._losses]

    def _element_losses(self, batch: Sequence[tf.Tensor], targets: Any) -> list[tf.Tensor]:
        program = self._qmodel.program
        inputs = {port.name: x for port, x in zip(program.inputs, batch)}
        # Without dropout or noise, as the teacher runs.
        results = tf.nest.flatten(self._qmodel(inputs, training=False))
        outputs = dict(zip(tf.nest.flatten(program.output_structure), results))
        return [
            loss(target, tf.cast(tf.reshape(outputs[i], [-1]), tf.float32))
            for (i, loss), target in zip(self._losses.items(), targets)
        ]

    def _descend(self, batch: Any, targets: Any, rates: tf.Tensor, age: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.add_n(list(map(tf.reduce_mean, self._measure(batch, targets))))
        gradients = tape.gradient(loss, [variable.value for variable in self._variables])
        beta1, beta2 = 0.9, 0.99
        shared = {"beta1": beta1, "beta2": beta2, "epsilon": 1e-15}
        shared.update(beta1_power=beta1**age, beta2_power=beta2**age)
        for variable, gradient, rate, (m, v) in zip(
            self._variables, gradients, tf.unstack(rates), self._moments
        ):
            if gradient is not None:
                tf.raw_ops.ResourceApplyAdam(
                    var=variable.value.handle,
                    m=m.handle,
                    v=v.handle,
                    lr=rate,
                    grad=tf.convert_to_tensor(gradient),
                    **shared,
                )
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable))
