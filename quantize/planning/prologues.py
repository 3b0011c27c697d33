"""Folds a scale and a shift into the weights of the layers that read the result.

That spares a pass over the data and a rounding: the 1/255 before a first convolution, or gamma and
beta before a transformer's dense layers.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator, Expr, call, literal
from quantize.kernels.steps import Step, Tensor
from quantize.planning.cover import Cover, replaced
from quantize.planning.sensitive import Flow, is_square
from quantize.settings import Settings

# The largest scale over the others. Past this, the other channels' weights would lose a bit.
SPREAD = 2.0
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


class _Affine(NamedTuple):
    """Steps that compute `x * scale + shift`, with one number or one for each channel."""

    steps: list[Step]
    scale: Expr
    shift: Expr | None = None


def fold_prologues(
    cover: Cover,
    settings: Settings,
    evaluate: Evaluator,
    detours: Collection[str],
    batch: Sequence[np.ndarray],
) -> Cover:
    """`detours` names the nodes at which training adds something, so their steps must stay.
    `batch` has some samples of each input."""
    folder = _Folder(cover, settings, evaluate, detours, dict(zip(cover.inputs, batch)))
    changes: dict[Step, list[Step]] = {}
    for step in cover.steps:
        found = folder.changes_for(step)
        changes.update(found if changes.keys().isdisjoint(found) else {})
    return replaced(cover, changes)


class _Folder:
    def __init__(
        self,
        cover: Cover,
        settings: Settings,
        evaluate: Evaluator,
        detours: Collection[str],
        samples: Mapping[Tensor, np.ndarray],
    ) -> None:
        self._flow, self._settings, self._evaluate = Flow(cover), settings, evaluate
        self._detours, self._samples = detours, samples
        expressions = [expr for step in cover.steps for expr in step.expressions]
        self._uses = collections.Counter(name for e in expressions for name in set(e.tensors()))
        self._made = {tensor.name for tensor in (*cover.inputs, *self._flow.producers)}
        self._needed = {*self._uses, *(y.name for y in cover.outputs)}

    def changes_for(self, step: Step) -> dict[Step, list[Step]]:
        """Returns what the step and those after it become, or nothing if it cannot be folded."""
        if not (chain := self._chain(step)):
            return {}
        steps, scale, shift = chain
        magnitudes = np.abs(self._evaluate(scale))
        channels = max(np.size(self._evaluate(e)) for e in (scale, shift) if e is not None)
        usual, is_norm = np.median(magnitudes), self._is_normalised(step.tensors[0])
        # Outside a norm, a small scale belongs to large values, which need their weights' bits.
        least = usual if is_norm else magnitudes.min()
        if not magnitudes.max() <= SPREAD * least or not (is_norm or self._is_centred(chain)):
            return {}
        # A change of units alone costs nothing. Anything more would show beside finer activations,
        # or in coarser weights.
        is_free = is_norm or (channels == 1 and shift is None)
        changes: dict[Step, list[Step]] = {folded: [] for folded in steps}
        pending = [(steps[-1].outputs[0], step.tensors[0])]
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
                    changes[reader] = [changed.replace(outputs=pending[-1][1:])]
                elif (is_free or self._is_plain(reader)) and self._can_take(
                    reader, channels, shift is not None
                ):
                    changes[reader] = [_folded(changed, scale, shift)]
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

    def _link(self, step: Step) -> _Affine | None:
        x, (y, *_), operands = step.inputs[0], step.outputs, step.expressions
        if len(step.tensors) != 1 or not y.is_real or step.tensors[0].shape != y.shape:
            return None
        if step.activation or any(name in self._detours for name in step.nodes):
            return None
        if is_scaling(step):
            is_unshifted = not any(operands[1].tensors()) and not np.any(
                self._evaluate(operands[1])
            )
            return _Affine([step], operands[0], None if is_unshifted else operands[1])
        if step.kernel not in ("MUL", "ADD", "SUB") or (step.kernel, x) == ("SUB", operands[0]):
            return None
        (value,) = operands
        if not self._made.isdisjoint(value.tensors()) or set(self._evaluate(value).shape[:-1]) - {
            1
        }:
            return None
        if step.kernel == "MUL":
            return _Affine([step], value)
        return _Affine([step], literal(1.0), value if step.kernel == "ADD" else -value)

    def _chain(self, step: Step) -> _Affine | None:
        """Returns the step, with the next one if that goes on where it stops."""
        after = self._flow.after(step)
        is_single = len(after) == 1 and step.outputs[0].name not in self._needed
        if not (first := self._link(step)) or not is_single:
            return first
        second = self._link(after[0])
        if second is None or self._asked(after[0]) != self._asked(step):
            return first
        shifts = [first.shift and first.shift * second.scale, second.shift]
        shift = functools.reduce(operator.add, filter(None, shifts)) if any(shifts) else None
        return _Affine([step, *after], first.scale * second.scale, shift)

    def _is_centred(self, chain: _Affine) -> bool:
        """Says whether the data lies near zero without the shift: weights' errors meet its mean."""
        x = self._samples.get(chain.steps[0].tensors[0])
        if chain.shift is None or x is None or not x.size:
            return chain.shift is None
        spreads = np.ptp(np.float32(x).reshape(-1, x.shape[-1] if x.ndim > 1 else 1), 0)
        reach = np.abs(self._evaluate(chain.scale)) * spreads
        return bool((np.abs(self._evaluate(chain.shift)) <= reach).all())

    def _is_plain(self, step: Step) -> bool:
        settings, rule = self._settings, self._settings.rule_for(*step.nodes)
        bits = rule.activation_bits or settings.activation_bits
        return (rule.weight_bits or settings.weight_bits, bits) == (8, 8)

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
        is_dense = step.kernel in ("FULLY_CONNECTED", "CONV_2D") and channels in (1, inputs)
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
