"""Folds a scale, and a norm's shift, into the weights of the layers that read the result.

That spares a pass over the data and a rounding: the 1/255 before a first convolution, or gamma and
beta before a transformer's dense layers.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

import numpy as np

from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator, Expr, call
from quantize.kernels.steps import Step, Tensor
from quantize.planning.cover import Cover
from quantize.planning.sensitive import Flow, is_square
from quantize.settings import Settings

# The largest scale over the median. Past this, the other channels' weights would lose a bit.
SPREAD = 2.0
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


def fold_prologues(
    cover: Cover, settings: Settings, evaluate: Evaluator, detours: Collection[str]
) -> Cover:
    """`detours` names the nodes at which training adds something, so their steps must stay."""
    folder = _Folder(cover, settings, evaluate)
    changes: dict[Step, Step | None] = {}
    for step in cover.steps:
        if not step.activation and not any(name in detours for name in step.nodes):
            found = folder.changes_for(step)
            changes.update(found if changes.keys().isdisjoint(found) else {})
    steps = filter(None, (changes.get(step, step) for step in cover.steps))
    return dataclasses.replace(cover, steps=tuple(steps)) if changes else cover


class _Folder:
    def __init__(self, cover: Cover, settings: Settings, evaluate: Evaluator) -> None:
        self._flow, self._settings, self._evaluate = Flow(cover), settings, evaluate
        expressions = [expr for step in cover.steps for expr in step.expressions]
        self._uses = collections.Counter(name for e in expressions for name in set(e.tensors()))
        self._made = {tensor.name for tensor in (*cover.inputs, *self._flow.producers)}
        self._needed = {*self._uses, *(y.name for y in cover.outputs)}

    def changes_for(self, step: Step) -> dict[Step, Step | None]:
        """Returns what the step and those after it become, or nothing if it cannot be folded."""
        scale, shift = self._scale_and_shift(step)
        if scale is None:
            return {}
        magnitudes = np.abs(self._evaluate(scale))
        channels = magnitudes.size
        if magnitudes.max() > SPREAD * np.median(magnitudes):
            return {}
        changes: dict[Step, Step | None] = {step: None}
        pending = [(step.outputs[0], step.tensors[0])]
        for old, new in pending:
            if old.name in self._needed or (channels > 1 and old.shape[-1] != channels):
                return {}
            for reader in self._flow.readers.get(old, ()):
                if reader.tensors != [old] or self._asked(reader) != self._asked(step):
                    return {}
                changed = reader.renamed({old: new})
                if self._passes_on(reader, shift is not None):
                    (y,) = reader.outputs
                    pending.append((y, dataclasses.replace(y, name=f"{y.name}#unscaled")))
                    changes[reader] = changed.replace(outputs=pending[-1][1:])
                elif self._can_take(reader, channels, shift is not None):
                    changes[reader] = _folded(changed, scale, shift)
                else:
                    return {}
        return changes

    def _passes_on(self, step: Step, has_shift: bool) -> bool:
        if step.kernel == "IDENTITY":  # One that is in place may be dropout, or stop a gradient.
            return not step.attrs.get("in_place")
        if step.kernel == "TRANSPOSE":
            return int(self._evaluate(step.expressions[0])[-1]) == step.outputs[0].rank - 1
        return step.kernel in _RESHAPES or (step.kernel == "PAD" and not has_shift)

    def _asked(self, step: Step) -> int | None:
        return self._settings.rule_for(*step.nodes).activation_bits

    def _scale_and_shift(self, step: Step) -> tuple[Expr | None, Expr | None]:
        if len(step.tensors) != 1 or not step.outputs[0].is_real:
            return None, None
        if step.kernel == "MUL" and step.tensors[0].shape == step.outputs[0].shape:
            (scale,) = step.expressions
            is_stored = self._made.isdisjoint(scale.tensors())
            is_flat = is_stored and set(self._evaluate(scale).shape[:-1]) <= {1}
            return scale if is_flat else None, None
        if not is_scaling(step):
            return None, None
        scale, shift = step.expressions
        if not any(shift.tensors()) and not np.any(self._evaluate(shift)):
            return scale, None
        # A shift that centres the data is not worth losing: weights' errors would meet its mean.
        return (scale, shift) if self._is_normalised(step.tensors[0]) else (None, None)

    def _is_normalised(self, x: Tensor) -> bool:
        while (step := self._flow.producers.get(x)) and step.kernel in _RESHAPES:
            x = step.tensors[0]
        sources = step.tensors if step and step.kernel == "MUL" else []
        return any(is_square(reader) for x in sources for reader in self._flow.readers[x])

    def _can_take(self, step: Step, channels: int, has_shift: bool) -> bool:
        if not KERNELS[step.kernel].weights or is_scaling(step):
            return False
        weights = step.expressions[0]
        source = next(weights.tensors(), None)
        # Weights with several uses are stored once, and must stay so.
        if source is None or self._uses[source] > 1:
            return False
        if channels == 1 and not has_shift:
            return True
        *window, inputs, _ = self._evaluate(weights).shape
        is_padded = step.attrs.get("padding") == "SAME" and set(window) != {1}
        is_dense = step.kernel in ("FULLY_CONNECTED", "CONV_2D") and inputs == channels
        return is_dense and not (has_shift and is_padded)


def is_scaling(step: Step) -> bool:
    """Says whether a step is a scale and shift for each channel, written as a convolution."""
    return step.kernel == "DEPTHWISE_CONV_2D" and step.expressions[0].op == "broadcast"


def _folded(step: Step, scale: Expr, shift: Expr | None) -> Step:
    weights, bias = step.expressions[:2]
    if shift is not None:
        bias = bias + call("sum_inputs", weights * call("reshape", shift, [-1, 1]))
    factor = call("reshape", scale, [-1, 1])
    # The layer's own weights stay the first factor, where training from scratch looks for them.
    own, factor = (
        (weights.args[0], weights.args[1] * factor) if weights.op == "Mul" else (weights, factor)
    )
    return step.replace(inputs=(step.inputs[0], own * factor, bias, *step.inputs[3:]))
