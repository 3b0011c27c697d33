"""`prepare`: from any model and some samples to a calibrated, trainable simulation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from graph_transforms import shapes
from graph_transforms.graph import Graph
from quantize import sources
from quantize.calibration import limits, observation
from quantize.data import Samples, collect
from quantize.planning.cover import Cover, cover, refuse_floats
from quantize.planning.plan import make_plan
from quantize.program import Program
from quantize.settings import Rules, Settings, check_choice, read_rules
from quantize.simulation.model import QuantizedModel
from quantize.simulation.runner import Runner, batches, input_tensors, output_tensors

EXAMPLES = 4
# How far inside the kernels' limits scales start, so that training has room to move them.
LIMIT_MARGIN = 2.0


def prepare(
    model: Any,
    data: Any,
    *,
    weight_bits: int = 8,
    activation_bits: int = 8,
    per_channel: bool = True,
    target: str = "litert",
    effort: str = "best",
    rules: Rules = (),
    inputs: Sequence[str] | None = None,
    input_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    feeds: Mapping[str, Any] | None = None,
    signature: str | None = None,
    allow_float: bool = False,
    max_samples: int = 1024,
    custom_objects: Mapping[str, Any] | None = None,
    schedule: Any = None,
) -> QuantizedModel:
    """Returns a Keras model that simulates `model` in integers, calibrated on `data`.

    The result can be exported as it is, or trained first. `model` is not changed.
    docs/reference.md describes the arguments.
    """
    check_choice("effort", effort, ["best", "fast"])
    settings = Settings(
        weight_bits, activation_bits, per_channel, target, read_rules(rules), allow_float
    )
    collected = collect(data, max_samples)
    program = sources.load(
        model,
        data_specs=collected.guess_specs(),
        inputs=inputs,
        input_shapes=input_shapes,
        outputs=outputs,
        feeds=feeds,
        signature=signature,
        custom_objects=custom_objects,
    )
    samples = collected.fit_to(program.inputs, program.batch_size)
    program, steps = cover_program(program, settings, [x.shape[1:] for x in samples.inputs])
    refuse_floats(steps.floats, settings)
    # Weights that are about to be trained from scratch need no tuning.
    qmodel = calibrate(program, steps, settings, samples, effort if schedule is None else "fast")
    if schedule is not None:
        qmodel.schedule = schedule
    return qmodel


def cover_program(
    program: Program, settings: Settings, sample_shapes: Sequence[Sequence[int]] | None = None
) -> tuple[Program, Cover]:
    """Covers a program. Open sizes stay open, unless binding them leaves less in float."""
    graph = Graph(program.graph_def)
    shapes.infer(graph)
    ends = input_tensors(program), output_tensors(program)
    steps = cover(graph, *ends, settings, len(program.states))
    is_open = any(None in port.shape[1:] for port in program.inputs)
    if sample_shapes and is_open and not all(node.is_requested for node in steps.floats):
        bound = cover_program(sources.specialize(program, sample_shapes), settings)
        if len(bound[1].floats) < len(steps.floats):
            return bound
    return program, steps


def calibrate(
    program: Program, steps: Cover, settings: Settings, samples: Samples, effort: str = "best"
) -> QuantizedModel:
    samples = samples if program.states else observation.without_outliers(samples)
    runner = Runner(program, steps, {v.tensor: v.value for v in program.variables})
    extremes = observation.observe(runner, samples)
    plan = make_plan(steps, settings, observation.spans(extremes))
    evaluate = runner.simulator(next(batches(program, samples))).evaluate
    bounds = observation.bounds_of(plan, extremes)
    bounds = limits.within_limits(plan, bounds, evaluate, LIMIT_MARGIN)
    examples = dataclasses.replace(
        samples, inputs=tuple(x[:EXAMPLES].copy() for x in samples.inputs), labels=None
    )
    return QuantizedModel(
        program, plan, bounds, [x.shape[1:] for x in samples.inputs], (), examples
    )
