"""Composes what the kernels lack: 16-bit forms of those that have only 8, and finer weights."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from quantize.analysis.masks import Extremes
from quantize.ir.builder import Rewrite
from quantize.ir.expressions import call, literal
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.table import compute
from quantize.settings import Settings

CELLS = [2**power for power in range(8, 15)]  # The sizes that a function's table may have.
# Of the results' span. A function that oscillates fills that span, and needs far more cells.
TABLE_ERROR, STEEP_TABLE_ERROR = 2.0**-13, 2.0**-9
NEAR = 1 / 256  # The share of their span within which values are told apart finely.
STEEP = 4  # The times that a function crosses the span of its results.
_CLAMPS = {"RELU_0_TO_1": 0.0, "RELU_N1_TO_1": -1.0}


class _Form(Rewrite):
    def __init__(self, op: Op, extremes: Extremes) -> None:
        super().__init__(op, "part")
        self.x = op.tensors[0]
        self._extremes = extremes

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


def split_weights(op: Op, values: np.ndarray) -> list[Op]:
    """Returns a layer with weights that 8 bits hold exactly, one with the rest, and their sum."""
    x, weights, bias, *rest = op.inputs
    peaks = np.abs(values).reshape(-1, values.shape[-1]).max(0)
    scales = literal(np.where(peaks > 0, peaks / 127, 1))
    coarse = call("Round", weights / scales) * scales  # type: ignore[operator]
    form = _Form(op, {})
    parts = [
        form.emit_like(op.replace(activation=None), x, *operands, *rest)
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
    difference = form.emit("SUB", *form.op.inputs, shape=form.op.outputs[0].shape)
    form.emit("MUL", difference, difference)


def _near_zero(form: _Form, x: Tensor) -> Tensor:
    """Clips a difference of which only the sign counts, so that 8 bits resolve its small values."""
    reach = NEAR * max(high - low for low, high in map(form.ends, form.op.tensors))
    # The comparing kernels are exact only for scales between 1/256 and 1.
    return form.emit("MUL", form.clip(x, -reach, reach), 16 / (reach + 1e-20), shape=x.shape)


def _compare(form: _Form) -> None:
    difference = _near_zero(form, form.emit("SUB", *form.op.inputs, shape=form.op.outputs[0].shape))
    form.emit_like(form.op, difference, literal(0.0))


def _pick(form: _Form) -> None:
    op, x = form.op, form.x
    (axis,) = op.inputs[1].payload[2]  # type: ignore[union-attr]
    peak = form.reduce(op.kernel.replace("ARG", "REDUCE"), x, axis)
    gaps = _near_zero(form, form.emit("SUB", x, peak, shape=x.shape))
    form.emit_like(op, gaps, op.inputs[1])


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
    index = form.clip(form.emit("ADD", index, -first), 0, len(values) - 1)
    value, slope = (
        form.emit("GATHER", literal(table), index, dtype="float32", axis=0, batch_dims=0)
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
