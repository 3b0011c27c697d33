"""`export`: from a simulation to a checked file."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.files import write_atomically
from quantize.calibration.limits import within_limits
from quantize.errors import ExportError
from quantize.litert import assembly, checking, flatbuffer, interface, tidying
from quantize.planning.cover import FloatNode
from quantize.settings import check_choice
from quantize.simulation.model import QuantizedModel
from quantize.simulation.runner import Runner

# Enough that rounding in float32 cannot carry a ratio of scales past a kernel's limit.
_LIMIT_MARGIN = 1.01


@dataclasses.dataclass(frozen=True)
class ExportReport:
    path: str
    bytes: int
    ops: Mapping[str, int]  # How many of each operator the file has.
    # The most steps by which one op was from the simulation, given the same integer inputs.
    mismatch: int
    # The mean steps by which the outputs were from it, from end to end.
    output_mismatch: float
    floats: tuple[FloatNode, ...] = ()  # What stayed float, and why.

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {name}" for name, count in self.ops.items())
        kind = f"{len(self.floats)} ops in float" if self.floats else "fully integer"
        lines = [
            f"{self.path}: {self.bytes:,} bytes, {kind}",
            f"  ops: {ops}",
            f"  steps from the simulation: at most {self.mismatch} for one op, "
            f"{self.output_mismatch:.2f} on average at the outputs",
            *(f"  float: {node.op} at {node.name}: {node.reason}" for node in self.floats),
        ]
        return "\n".join(lines)


def export(
    qmodel: QuantizedModel,
    path: str | os.PathLike[str],
    *,
    input_type: Any = None,
    output_type: Any = None,
    batch_size: int = 1,
    input_shapes: Any = None,
) -> ExportReport:
    """Writes the model as a `.tflite` file, once LiteRT has run it and agreed with the simulation.

    docs/reference.md describes the arguments.
    """
    if not isinstance(qmodel, QuantizedModel):
        raise ExportError(
            f"`export` takes the result of `quantize.prepare`, not a {type(qmodel).__name__}."
        )
    types = [
        None if t is None else getattr(t, "name", None) or np.dtype(t).name
        for t in (input_type, output_type)
    ]
    check_choice("input_type", types[0], interface.TYPES)
    check_choice("output_type", types[1], interface.TYPES)
    program, plan = qmodel.program, qmodel.plan
    variables, bounds = qmodel.parameter_values(), qmodel.bounds().numpy()
    _refuse_divergence(qmodel)
    batch = _example(qmodel, _shapes(qmodel, batch_size, input_shapes), bounds)
    runner = Runner(program, plan, variables, bounds)
    simulator = runner.simulator(batch)
    for step in plan.steps:
        simulator.run(step)
    legal = within_limits(plan, bounds, simulator.evaluate, _LIMIT_MARGIN)
    if not np.array_equal(legal, bounds):
        simulator = Runner(program, plan, variables, legal).simulator(batch)
        for step in plan.steps:
            simulator.run(step)

    graph = assembly.assemble(simulator)
    tidying.tidy(graph)
    states = [state.name for state in program.states]
    for set_ports, ports, dtype, suffix in (
        (interface.set_inputs, program.inputs, types[0], ""),
        (interface.set_outputs, program.outputs, types[1], "_next"),
    ):
        names = [*(port.name for port in ports), *(name + suffix for name in states)]
        set_ports(graph, names, [dtype] * len(ports) + [None] * len(states))
    content = flatbuffer.encode(graph)
    mismatch, output_mismatch = checking.check(content, graph, simulator)
    write_atomically(path, content)
    ops = dict(collections.Counter(op.code for op in graph.operators).most_common())
    return ExportReport(os.fspath(path), len(content), ops, mismatch, output_mismatch, plan.floats)


def _refuse_divergence(qmodel: QuantizedModel) -> None:
    named = {v.name: v for v in qmodel.parameters if "float" in v.dtype}
    for name, value in {**named, "the ranges": qmodel.bounds()}.items():
        # A mask may hold -inf from the start; only training makes NaN.
        array = np.asarray(value)
        if not np.isfinite(array).all():
            raise ExportError(
                f"Training diverged: there is NaN or infinity in {name}. "
                "Prepare the model again, and train it with a lower learning rate."
            )


def _shapes(qmodel: QuantizedModel, batch_size: int, asked: Any) -> list[tuple[int, ...]]:
    """Returns the full shape of each of the file's inputs."""
    ports, baked = qmodel.program.inputs, qmodel.program.batch_size
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ExportError(f"batch_size is {batch_size!r}, but must be a positive integer.")
    leading = (batch_size,) if baked is None else (baked,) if baked else ()
    shapes = {p.name: (*leading, *shape) for p, shape in zip(ports, qmodel.sample_shapes)}
    if asked is not None and not isinstance(asked, Mapping):
        asked = [asked] if not isinstance(asked[0], Sequence) else asked
        if len(asked) != len(ports):
            raise ExportError(f"input_shapes has {len(asked)} shapes for {len(ports)} inputs.")
        asked = dict(zip(shapes, asked))
    for name, shape in (asked or {}).items():
        check_choice("A name in input_shapes", name, shapes)
        shapes[name] = tuple(shape)
    for port in ports:
        if not tf.TensorShape(port.shape).is_compatible_with(shapes[port.name]):
            raise ExportError(
                f"The input {port.name!r} has the shape {port.shape}, so it cannot be exported as "
                f"{shapes[port.name]}. Leave those sizes as None in the model, or in "
                "`input_shapes` of `prepare`."
            )
    return list(shapes.values())


def _example(
    qmodel: QuantizedModel, shapes: Sequence[tuple[int, ...]], bounds: np.ndarray
) -> list[np.ndarray]:
    """Returns inputs to check the file on: calibration samples, or else noise in their range."""
    if qmodel.examples is not None:
        return [np.resize(x, shape) for x, shape in zip(qmodel.examples.inputs, shapes)]
    random, batch = np.random.default_rng(0), []
    for tensor, port, shape in zip(qmodel.plan.inputs, qmodel.program.inputs, shapes):
        ends = bounds[qmodel.plan.range_numbers[tensor.name]] if tensor.is_real else (0, 2)
        batch.append(random.uniform(*ends, shape).astype(port.dtype))
    return batch
