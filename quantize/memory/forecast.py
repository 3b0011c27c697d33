"""The footprint that a plan's file will have, found without samples and without writing it."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from graph_transforms.errors import GraphError
from quantize.errors import QuantizeError
from quantize.ir.plan import Plan
from quantize.litert import assembly, converter, legalize, rolling, tidying
from quantize.memory import scheduling
from quantize.memory.footprint import Footprint
from quantize.simulation.executor import Executor
from quantize.simulation.simulator import Simulator
from quantize.targets import TARGETS


def forecast(executor: Executor, shapes: Sequence[Sequence[int]]) -> Footprint | None:
    """Takes a plan's executor, with any ranges. Returns None if no file can be made on zeros."""
    plan, ports = executor.lowered, executor.program.inputs
    assert isinstance(plan, Plan)
    name = plan.settings.target
    try:
        batch = [tf.zeros(shape, port.dtype) for shape, port in zip(shapes, ports)]
        simulator: Simulator = executor.simulator(batch)
        for op in plan.ops:
            simulator.run(op)
        graph = assembly.assemble(simulator)
        tidying.tidy(graph)
        converter.splice(graph, name)
        graph = rolling.roll(graph, TARGETS[name])
        legalize.legalize(graph, name)
    except (tf.errors.InvalidArgumentError, GraphError, QuantizeError):
        return None  # `export` says why, if it fails on real samples too.
    return scheduling.schedule(graph, TARGETS[name], max_arena=None, sample=())[1]
