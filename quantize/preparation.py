"""`prepare`: from any model and some samples to a calibrated, trainable simulation."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from graph_transforms import shapes
from graph_transforms.files import PathLike
from graph_transforms.graph import Graph
from quantize import pipeline, resuming, sources
from quantize.analysis.batch_mixing import as_deployed
from quantize.analysis.waveforms import with_louder_sounds
from quantize.calibration import imported_ranges
from quantize.calibration.screening import screen
from quantize.data import Samples, collect
from quantize.data.examples import hold_out
from quantize.eager import eager_mode
from quantize.errors import QuantizeError
from quantize.ir.graph import LoweredGraph
from quantize.ir.program import Program
from quantize.litert.building import rehearse
from quantize.litert.converter import refuse_unconvertible
from quantize.passes.compilation import Compilation
from quantize.passes.initial_states import lower_with_initial_states
from quantize.passes.lowering.lower import refuse_floats
from quantize.settings import Rules, Settings, check_choice, read_rules
from quantize.simulation.executor import input_tensors, output_tensors
from quantize.simulation.model import QuantizedModel
from quantize.targets import TARGETS


@eager_mode()
def prepare(
    model: Any,
    data: Any = None,
    *,
    weight_bits: int = 8,
    activation_bits: int | str = 8,
    block_size: int | None = None,
    per_channel: bool = True,
    target: str = "litert",
    effort: str = "best",
    rules: Rules = (),
    inputs: Sequence[str] | None = None,
    input_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    feeds: Mapping[str, Any] | None = None,
    signature: str | Sequence[str] | None = None,
    allow_float: bool = False,
    max_samples: int = 1024,
    custom_objects: Mapping[str, Any] | None = None,
    schedule: Any = None,
    resume: PathLike | None = None,
) -> QuantizedModel:
    """Returns a Keras model that simulates `model` in integers, calibrated on `data`.

    The result can be exported as it is, or trained first. `model` is not changed.
    docs/reference.md describes the arguments.
    """
    check_choice("effort", effort, ["best", "fast"])
    settings = Settings(
        weight_bits,
        activation_bits,
        per_channel,
        target,
        read_rules(rules),
        allow_float,
        block_size=block_size,
    )
    if not isinstance(signature, str | None) and not TARGETS[target].has_signatures:
        raise QuantizeError(
            f"The target {target!r} runs one function of a file. Give one name as `signature`, "
            "and export a file for each."
        )
    collected = None if data is None else collect(data, max_samples)
    loading: dict[str, Any] = {
        "inputs": inputs,
        "input_shapes": input_shapes,
        "outputs": outputs,
        "feeds": feeds,
        "signature": signature,
        "custom_objects": custom_objects,
    }
    if resume is not None:
        return resuming.resume(model, resume, settings, collected, schedule, **loading)
    specs = None if collected is None else collected.guess_specs()
    program = sources.load(model, data_specs=specs, **loading)
    if collected is None:
        program, lowered = lower_program(program, settings)
        refuse_floats(lowered.floats, settings)
        plan, bounds, tuning = pipeline.without_data(program, lowered, settings)
        sizes = imported_ranges.sample_shapes(program)
        qmodel = QuantizedModel(program, plan, bounds, sizes, tuning)
    else:
        samples = collected.fit_to(program.inputs, program.batch_size)
        program, lowered = lower_program(program, settings, [x.shape[1:] for x in samples.inputs])
        refuse_floats(lowered.floats, settings)
        refuse_unconvertible(program, lowered, settings, samples)
        qmodel = calibrate(program, lowered, settings, samples, effort, schedule is not None)
    rehearse(qmodel)
    if qmodel.plan.warning:
        warnings.warn(qmodel.plan.warning, stacklevel=2)
    if schedule is not None:
        qmodel.schedule = schedule
    return qmodel


def lower_program(
    program: Program, settings: Settings, sample_shapes: Sequence[tuple[int, ...]] | None = None
) -> tuple[Program, LoweredGraph]:
    """Covers a program. Open sizes stay open, unless binding them leaves less in float."""
    graph = Graph(program.graph_def)
    shapes.infer(graph)
    ends = input_tensors(program), output_tensors(program)
    lowered = lower_with_initial_states(graph, *ends, settings, len(program.states))
    is_open = any(None in port.shape[1:] for port in program.inputs)
    if sample_shapes and is_open and not all(node.is_requested for node in lowered.floats):
        bound = lower_program(sources.specialize(program, sample_shapes), settings)
        if len(bound[1].floats) < len(lowered.floats):
            return bound
    return program, lowered


def calibrate(
    program: Program,
    lowered: LoweredGraph,
    settings: Settings,
    samples: Samples,
    effort: str = "best",
    from_scratch: bool = False,
) -> QuantizedModel:
    """Plans a graph, and sets its ranges from the samples. The best effort also tunes weights."""
    deployed = as_deployed(program, lowered)
    samples = with_louder_sounds(lowered, screen(deployed, lowered, samples))
    if settings.has_float_activations:
        passes = pipeline.weight_passes_for(effort, from_scratch)
    else:
        passes = pipeline.passes_for(lowered, effort, from_scratch)
    result = Compilation(lowered, settings, deployed, samples).run(passes)
    examples = hold_out(samples, effort, bool(program.states), result.extreme_rows)
    sample_shapes = [x.shape[1:] for x in samples.inputs]
    return QuantizedModel(
        program, result.plan, result.bounds, sample_shapes, result.tuning.variables, examples
    )
