"""Composes what the kernels lack: 16-bit forms of those that have only 8, and finer weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.analysis.masks import Extremes
from quantize.ir.expressions import call, literal, vector
from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Operand, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.table import compute
from quantize.passes.affine_folding import is_scaling
from quantize.settings import Settings

DEEPEST = -16.0  # LOG_SOFTMAX clips here.
CELLS = [2**power for power in range(8, 15)]  # The sizes that a function's table may have.
# Of the results' span. A function that oscillates fills that span, and needs far more cells.
TABLE_ERROR, STEEP_TABLE_ERROR = 2.0**-13, 2.0**-9
NEAR = 1 / 256  # The share of their span within which values are told apart finely.
STEEP = 4  # The times that a function crosses the span of its results.
_CLAMPS = {"RELU_0_TO_1": 0.0, "RELU_N1_TO_1": -1.0}


class _Form:
    """Collects the ops that stand for one."""

    def __init__(self, op: Op, extremes: Extremes) -> None:
        self.op = op
        self.x = op.tensors[0]
        self._extremes = extremes
        self._ops: list[Op] = []

    def ends(self, tensor: Tensor) -> tuple[float, float]:
        return self._extremes.get(tensor.name, (0.0, 0.0))

    def results(self, x: np.ndarray) -> np.ndarray:
        """A range holds zero, where a function may have a pole that no sample came near."""
        (y,) = compute(self.op, [tf.constant(x, tf.float32)])
        return y.numpy().clip(*self.ends(self.op.outputs[0]))

    def is_steep(self) -> bool:
        places = np.sort(np.random.default_rng(0).uniform(*self.ends(self.x), 1000))
        results = self.results(places)
        return bool(np.abs(np.diff(results)).sum() > STEEP * np.ptp(results))

    def emit(
        self,
        kernel: str,
        *inputs: Operand | float,
        dtype: str = "float32",
        shape: Any = None,
        **attrs: Any,
    ) -> Tensor:
        """A number among the operands has the result's type."""
        y = self.op.outputs[0]
        output = y.derived(f"part{len(self._ops)}", shape=shape or y.shape, dtype=dtype)
        operands = tuple(literal(x, dtype) if isinstance(x, int | float) else x for x in inputs)
        self._ops.append(Op(kernel, operands, (output,), attrs, nodes=self.op.nodes))
        return output

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        like: Any = {"dtype": x.dtype, "shape": x.shape}
        return self.emit("MAXIMUM", self.emit("MINIMUM", x, high, **like), low, **like)

    def peak(self, kernel: str, x: Tensor, axis: int) -> Tensor:
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return self.emit(kernel, x, vector([axis]), shape=shape, keep_dims=True)

    def finished(self) -> list[Op]:
        *parts, last = self._ops
        return [*parts, last.replace(outputs=self.op.outputs, activation=self.op.activation)]


def deepen_log_softmaxes(lowered: LoweredGraph, extremes: Extremes) -> LoweredGraph:
    """Replaces each LOG_SOFTMAX that would clip anything but a mask."""
    forms = {}
    for op in lowered.ops:
        if op.kernel == "LOG_SOFTMAX":
            form = _Form(op, extremes)
            # The logits' extremes leave out a mask, and the result's do not.
            (low, high), depth = form.ends(form.x), form.ends(op.outputs[0])[0]
            if low - high + DEEPEST < depth < DEEPEST:
                # The largest result is never clipped, and the others lie as far below as logits do.
                last = form.x.rank - 1
                gaps = form.emit("SUB", form.x, form.peak("REDUCE_MAX", form.x, last))
                form.emit("ADD", gaps, form.peak("REDUCE_MAX", form.emit(op.kernel, gaps), last))
                forms[op] = form.finished()
    return lowered.replaced(forms)


def wide_forms(lowered: LoweredGraph, extremes: Extremes, settings: Settings) -> dict[Op, list[Op]]:
    """Returns a form for each op that cannot read 16 bits, if the target has its parts."""
    forms = {}
    for op in lowered.ops:
        is_real = op.tensors and all(x.is_real for x in op.tensors)
        is_free = settings.rule_for(*op.nodes).activation_bits != 8
        if is_real and is_free and op.kernel in _RULES:
            form = _Form(op, extremes)
            _RULES[op.kernel](form)
            if all(KERNELS[part.kernel].widths(settings.target) for part in form.finished()):
                forms[op] = form.finished()
    return forms


def delicate_layers(lowered: LoweredGraph, extremes: Extremes) -> set[Op]:
    """Returns the layers whose weights may need more than 8 bits: those that read the inputs, which
    nothing has normalised, and those that feed a function as steep as a sine of many turns."""
    graph = lowered

    def until_weights(neighbours: Callable[[Op], list[Op]]) -> Callable[[Op], list[Op]]:
        return lambda op: [] if KERNELS[op.kernel].weights else neighbours(op)

    firsts = (op for x in lowered.inputs if x.is_real for op in graph.readers.get(x, ()))
    steep = (op for op in lowered.ops if op.kernel == "LOOKUP" and _Form(op, extremes).is_steep())
    near = closure(firsts, until_weights(_in_turn(graph))) | closure(
        steep, until_weights(graph.before)
    )
    return {op for op in near if KERNELS[op.kernel].weights and not is_scaling(op)}


def _in_turn(graph: LoweredGraph) -> Callable[[Op], list[Op]]:
    """Follows only ops with one operand, or a residual sum would lead to every layer."""
    return lambda op: (
        graph.after(op) if len(set(op.tensors)) == 1 or KERNELS[op.kernel].keeps_range else []
    )


def split_weights(op: Op, values: np.ndarray) -> list[Op]:
    """Returns a layer with weights that 8 bits hold exactly, one with the rest, and their sum."""
    x, weights, bias, *rest = op.inputs
    peaks = np.abs(values).reshape(-1, values.shape[-1]).max(0)
    scales = literal(np.where(peaks > 0, peaks / 127, 1))
    coarse = call("Round", weights / scales) * scales  # type: ignore[operator]
    form = _Form(op, {})
    parts = [
        form.emit(op.kernel, x, *operands, *rest, **op.attrs)
        for operands in ((coarse, bias), (weights - coarse, bias * 0.0))  # type: ignore[operator]
    ]
    form.emit("ADD", *parts)
    return form.finished()


def _hard_swish(form: _Form) -> None:
    gate = form.emit("RELU6", form.emit("ADD", form.x, 3.0))
    form.emit("MUL", form.x, form.emit("MUL", gate, 1 / 6))


def _prelu(form: _Form) -> None:
    below = form.emit("MUL", form.emit("MINIMUM", form.x, 0.0), form.op.inputs[1])
    form.emit("ADD", form.emit("RELU", form.x), below)


def _squared_difference(form: _Form) -> None:
    difference = form.emit("SUB", *form.op.inputs)
    form.emit("MUL", difference, difference)


def _near_zero(form: _Form, x: Tensor) -> Tensor:
    """Clips a difference of which only the sign counts, so that 8 bits resolve its small values."""
    reach = NEAR * max(high - low for low, high in map(form.ends, form.op.tensors))
    # The comparing kernels are exact only for scales between 1/256 and 1.
    return form.emit("MUL", form.clip(x, -reach, reach), 16 / (reach + 1e-20), shape=x.shape)


def _compare(form: _Form) -> None:
    difference = _near_zero(form, form.emit("SUB", *form.op.inputs))
    form.emit(form.op.kernel, difference, 0.0)


def _pick(form: _Form) -> None:
    op, x = form.op, form.x
    (axis,) = op.inputs[1].payload[2]  # type: ignore[union-attr]
    peak = form.peak(op.kernel.replace("ARG", "REDUCE"), x, axis)
    gaps = _near_zero(form, form.emit("SUB", x, peak, shape=x.shape))
    form.emit(op.kernel, gaps, op.inputs[1], **op.attrs)


def _function(form: _Form) -> None:
    """Looks up a value and a slope for each cell of the input's range."""
    (low, high), (least, most) = form.ends(form.x), form.ends(form.op.outputs[0])
    high = max(high, low + 1e-9)

    tolerance = (most - least) * (STEEP_TABLE_ERROR if form.is_steep() else TABLE_ERROR)
    for cells in CELLS:
        width = (high - low) / cells
        first = math.floor(low / width)
        centres = np.arange(first, first + cells + 2) * width
        # The last place is irrational, so that no period can hide between them all.
        places = -0.5, 0, 0.5, 0.2**0.5
        before, values, after, check = (form.results(centres + at * width) for at in places)
        errors = values + (after - before) * places[-1] - check
        if np.abs(errors).max() <= tolerance:
            break
    position = form.emit("MUL", form.x, 1 / width)
    cell = form.emit("FROM_INTEGER", position)
    index = form.emit("CAST", cell, dtype="int32", to="int32")
    index = form.clip(form.emit("ADD", index, -first, dtype="int32"), 0, len(values) - 1)
    value, slope = (
        form.emit("GATHER", literal(table), index, axis=0, batch_dims=0)
        for table in (values, after - before)
    )
    form.emit("ADD", value, form.emit("MUL", slope, form.emit("SUB", position, cell)))


_RULES = {
    "HARD_SWISH": _hard_swish,
    "PRELU": _prelu,
    "SQUARED_DIFFERENCE": _squared_difference,
    **dict.fromkeys(_CLAMPS, lambda form: form.clip(form.x, _CLAMPS[form.op.kernel], 1.0)),
    **dict.fromkeys(["GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"], _compare),
    **dict.fromkeys(["ARG_MAX", "ARG_MIN"], _pick),
    **dict.fromkeys(["LOOKUP", "ELU"], _function),
}
