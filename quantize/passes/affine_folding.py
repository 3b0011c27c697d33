"""Folds a scale and a shift into the weights of the layers that read the result.

That spares a pass over the data and a rounding: the 1/255 before a first convolution, or gamma and
beta before a transformer's dense layers.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from quantize.analysis.structure import is_clustered
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, kernels_where
from quantize.passes.compilation import Compilation
from quantize.passes.precision.priors import is_scaling, is_square
from quantize.simulation.executor import batches

# The largest scale over the others. Past this, the other channels' weights would lose a bit.
SPREAD = 2.0
_RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes) - {"IDENTITY"}  # It may be dropout.


class _Affine(NamedTuple):
    """Ops that compute `x * scale + shift`, with one number or one for each channel."""

    ops: list[Op]
    scale: Expr
    shift: Expr | None = None


def fold_affine_inputs(c: Compilation) -> LoweredGraph:
    return c.rewritten(_Folder(c).changes_for)


class _Folder:
    def __init__(self, c: Compilation) -> None:
        lowered, self._settings, self._evaluate = c.graph, c.settings, c.evaluate
        self._graph = lowered
        # Training adds something at these nodes, so their ops must stay.
        self._detours = c.program.training.detours
        self._samples = dict(zip(lowered.inputs, next(batches(c.program, c.samples))))
        self._uses = lowered.expression_uses
        self._made = {tensor.name for tensor in (*lowered.inputs, *self._graph.producers)}
        self._needed = {*self._uses, *(y.name for y in lowered.outputs)}

    def changes_for(self, op: Op) -> dict[Op, list[Op]]:
        """Returns what the op and those after it become, if it is a scale and a shift."""
        if not (chain := self._chain(op)):
            return {}
        ops, scale, shift = chain
        magnitudes = np.abs(self._evaluate(scale))
        channels = max(np.size(self._evaluate(e)) for e in (scale, shift) if e is not None)
        usual, is_norm = np.median(magnitudes), self._is_normalised(op.tensors[0])
        # Outside a norm, a small scale belongs to large values, which need their weights' bits.
        least = usual if is_norm else magnitudes.min()
        if not magnitudes.max() <= SPREAD * least or not (is_norm or self._is_centred(chain)):
            raise Declined("its scales are uneven, or its shift would meet the weights' errors")
        # A change of units alone costs nothing. Anything more would show beside finer activations,
        # or in coarser weights.
        is_free = is_norm or (channels == 1 and shift is None)
        changes: dict[Op, list[Op]] = {folded: [] for folded in ops}
        pending = [(ops[-1].outputs[0], op.tensors[0])]
        for old, new in pending:
            if old.name in self._needed or (channels > 1 and old.shape[-1] != channels):
                raise Declined("its result is needed as it is")
            for reader in self._graph.readers.get(old, ()):
                if reader.tensors != [old] or self._asked(reader) != self._asked(op):
                    raise Declined(f"{reader.layer!r} has another operand or another bit width")
                changed = reader.renamed({old: new})
                if self._passes_on(reader, shift is not None):
                    (y,) = reader.outputs
                    pending.append((y, y.derived("unscaled")))
                    changes[reader] = [changed.replace(outputs=pending[-1][1:])]
                elif (is_free or self._is_plain(reader)) and self._can_take(
                    reader, channels, shift is not None
                ):
                    changes[reader] = [_folded(changed, scale, shift)]
                else:
                    raise Declined(f"the weights of {reader.layer!r} cannot take it")
        return changes

    def _passes_on(self, op: Op, has_shift: bool) -> bool:
        if op.kernel == "IDENTITY":  # One that is in place may be dropout, or stop a gradient.
            return not op.attrs.get("in_place")
        if op.kernel == "TRANSPOSE":
            return int(self._evaluate(op.expressions[0])[-1]) == op.outputs[0].rank - 1
        return op.kernel in _RESHAPES or (op.kernel == "PAD" and not has_shift)

    def _asked(self, op: Op) -> int | None:
        return self._settings.rule_for(*op.nodes).activation_bits

    def _link(self, op: Op) -> _Affine | None:
        x, (y, *_), operands = op.inputs[0], op.outputs, op.expressions
        if len(op.tensors) != 1 or not y.is_real or op.tensors[0].shape != y.shape:
            return None
        if op.activation or any(name in self._detours for name in op.nodes):
            return None
        if is_scaling(op):
            is_unshifted = not any(operands[1].tensors()) and not np.any(
                self._evaluate(operands[1])
            )
            return _Affine([op], operands[0], None if is_unshifted else operands[1])
        if op.kernel not in ("MUL", "ADD", "SUB") or (op.kernel, x) == ("SUB", operands[0]):
            return None
        (value,) = operands
        if not self._made.isdisjoint(value.tensors()) or set(self._evaluate(value).shape[:-1]) - {
            1
        }:
            return None
        if op.kernel == "MUL":
            return _Affine([op], value)
        return _Affine([op], literal(1.0), value if op.kernel == "ADD" else -value)

    def _chain(self, op: Op) -> _Affine | None:
        """Returns the op, with the next one if that goes on where it stops."""
        after = self._graph.after(op)
        is_single = len(after) == 1 and op.outputs[0].name not in self._needed
        if not (first := self._link(op)) or not is_single:
            return first
        second = self._link(after[0])
        if second is None or self._asked(after[0]) != self._asked(op):
            return first
        shifts = [first.shift and first.shift * second.scale, second.shift]
        shift = functools.reduce(operator.add, filter(None, shifts)) if any(shifts) else None
        return _Affine([op, *after], first.scale * second.scale, shift)

    def _is_centred(self, chain: _Affine) -> bool:
        """Says whether the data lies near zero without the shift: weights' errors meet its mean."""
        x = self._samples.get(chain.ops[0].tensors[0])
        if chain.shift is None or x is None or not x.size:
            return chain.shift is None
        spreads = np.ptp(np.float32(x).reshape(-1, x.shape[-1] if x.ndim > 1 else 1), 0)
        reach = np.abs(self._evaluate(chain.scale)) * spreads
        return bool((np.abs(self._evaluate(chain.shift)) <= reach).all())

    def _is_plain(self, op: Op) -> bool:
        settings, rule = self._settings, self._settings.rule_for(*op.nodes)
        bits = rule.activation_bits or settings.activation_bits
        return (rule.weight_bits or settings.weight_bits, bits) == (8, 8)

    def _is_normalised(self, x: Tensor) -> bool:
        while (op := self._graph.producers.get(x)) and op.kernel in _RESHAPES:
            x = op.tensors[0]
        sources = op.tensors if op and op.kernel == "MUL" else []
        return any(is_square(reader) for x in sources for reader in self._graph.readers[x])

    def _can_take(self, op: Op, channels: int, has_shift: bool) -> bool:
        if not KERNELS[op.kernel].weights or is_scaling(op):
            return False
        weights = op.expressions[0]
        source = next(weights.tensors(), None)
        # Weights with several uses are stored once, and must stay so.
        if source is None or self._uses[source] > 1:
            return False
        if channels == 1 and not has_shift:
            return True
        if channels > 1 and is_clustered(np.asarray(self._evaluate(weights))):
            return False
        *window, inputs, _ = self._evaluate(weights).shape
        is_padded = op.attrs.get("padding") == "SAME" and set(window) != {1}
        is_dense = op.kernel in ("FULLY_CONNECTED", "CONV_2D") and channels in (1, inputs)
        return is_dense and not (has_shift and is_padded)


def _folded(op: Op, scale: Expr, shift: Expr | None) -> Op:
    weights, bias = op.expressions[:2]
    if shift is not None:
        bias = bias + call("sum_inputs", weights * call("reshape", shift, [-1, 1]))
    factor = call("reshape", scale, [-1, 1])
    # The layer's own weights stay the first factor, where training from scratch looks for them.
    own, factor = (
        (weights.args[0], weights.args[1] * factor) if weights.op == "Mul" else (weights, factor)
    )
    return op.replace(inputs=(op.inputs[0], own * factor, bias, *op.inputs[3:]))
