"""Constants that grow with an open sequence length: tables of positions, and causal masks.

The file holds each at the greatest length, on one scale, and cuts out what a call needs.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph
from quantize import sources
from quantize.errors import ModelError
from quantize.ir.expressions import Expr
from quantize.ir.ops import Op
from quantize.ir.program import Program
from quantize.kernels import KERNELS
from quantize.litert.operators import FileTensor
from quantize.simulation.executor import Executor
from quantize.simulation.simulator import Simulator

MAX_LENGTH = 2048  # Unless the model's own table ends sooner, or the samples are longer.


@dataclasses.dataclass(frozen=True)
class Tables:
    length: int = 0
    arrays: Sequence[np.ndarray] = ()
    # For each real operand, by op and slot, a tensor with the scale of its whole table.
    scales: dict[tuple[Op, int], FileTensor] = dataclasses.field(default_factory=dict)

    def round_alike(self, simulator: Simulator) -> None:
        """Puts a run's own parts of the tables on the scales that the file will have."""
        for (op, slot), whole in self.scales.items():
            constants = simulator.constants(op)
            values = whole.decode(whole.encode(simulator.evaluate(_operand(op, slot)).numpy()))
            constants[slot] = constants[slot]._replace(
                values=tf.constant(values), scale=whole.scale[0], zero_point=whole.zero_point
            )


def find(executor: Executor, runs: Sequence[Simulator], shapes: Sequence[Shape]) -> Tables:
    """Returns what grows from one of two runs to the other. `shapes` has None for a length."""
    growing = [
        (op, slot)
        for op in executor.lowered.ops
        for slot, operand in enumerate(op.inputs)
        if isinstance(operand, Expr)
        and not KERNELS[op.kernel].weights
        and _grows(*(np.asarray(run.evaluate(operand)) for run in runs))
    ]
    lengths = [
        size
        for run in runs
        for x, shape in zip(executor.lowered.inputs, shapes)
        for size, fixed in zip(run.values[x.name].shape, shape)
        if fixed is None
    ]
    if not growing or not lengths or any(shape.count(None) > 1 for shape in shapes):
        return Tables()

    @functools.cache
    def at(length: int) -> Tables | None:
        ports = executor.program.inputs
        batch = [np.zeros([n or length for n in s], p.dtype) for s, p in zip(shapes, ports)]
        try:
            sources.specialize(executor.program, [x.shape for x in batch])  # Do the shapes fit?
            return _tables(executor.simulator(batch), growing, length)
        except (tf.errors.InvalidArgumentError, GraphError, ModelError, KeyError):
            return None

    tried = _likely_limits(executor.program, max(lengths))
    count = len(tried) if at(tried[-1]) else bisect.bisect(tried, False, key=lambda n: not at(n))
    return at(tried[max(count - 1, 0)]) or Tables()


def _operand(op: Op, slot: int) -> Any:
    return op.inputs[slot]


def _grows(first: np.ndarray, second: np.ndarray) -> bool:
    """What only repeats along the axes that differ needs no table."""
    axes = [axis for axis, (a, b) in enumerate(zip(first.shape, second.shape)) if a != b]
    return not all(repeats_along(array, axis) for array in (first, second) for axis in axes)


def repeats_along(array: np.ndarray, axis: int) -> bool:
    return bool(np.all(array == array.take([0], axis))) if array.size else True


def _likely_limits(program: Program, least: int) -> list[int]:
    """A table of positions ends at one of its sizes, or two before: some start at row 2."""
    most = max(MAX_LENGTH, least)
    constants = (node.output().shape or () for node in Graph(program.graph_def))
    shapes = (*constants, *(variable.value.shape for variable in program.variables))
    sizes = {size - skipped for shape in shapes for size in shape if size for skipped in (0, 1, 2)}
    return sorted({least, most, *(size for size in sizes if least < size < most)})


def _tables(simulator: Simulator, growing: Sequence[tuple[Op, int]], length: int) -> Tables:
    arrays = {x: np.asarray(simulator.evaluate(x)) for x in (_operand(*use) for use in growing)}
    scales = {
        (op, slot): FileTensor("", (), f"int{op.bits}", np.ravel(q.scale), int(q.zero_point))
        for op, slot in growing
        if (q := simulator.constants(op).get(slot)) is not None
    }
    return Tables(length, list(arrays.values()), scales)


def diagonals(table: np.ndarray) -> np.ndarray | None:
    """Returns a value for each diagonal of the last two axes, from the lowest, if that is all."""
    if not np.array_equal(table[..., 1:, 1:], table[..., :-1, :-1]):
        return None
    return np.concatenate([table[..., :0:-1, 0], table[..., 0, :]], -1)
