"""From a simulation to the bytes of a file: assemble, rewrite, encode and check."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.importing import first_line
from quantize.errors import ExportError, UnsupportedError
from quantize.litert import (
    assembly,
    checking,
    converter,
    examples,
    flatbuffer,
    interface,
    legalize,
    metadata,
    open_sizes,
    sequences,
    tidying,
)
from quantize.litert.examples import Sizes
from quantize.litert.interface import FilePort
from quantize.litert.operators import FileGraph
from quantize.litert.report import ExportReport
from quantize.memory import fitting, scheduling
from quantize.passes.scale_limits import within_limits
from quantize.simulation.executor import Executor
from quantize.simulation.model import QuantizedModel
from quantize.simulation.simulator import Simulator
from quantize.targets import TARGETS

# Enough that rounding in float32 cannot carry a ratio of scales past a kernel's limit.
_LIMIT_MARGIN = 1.01
# What a decoder does with its cache of six axes. LiteRT has a form for each.
_STACKING = frozenset({"IDENTITY", "RESHAPE", "PACK", "PAD", "GATHER_ND", "DYNAMIC_UPDATE_SLICE"})


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The arguments of `export` that change the file."""

    input_type: Any = None
    output_type: Any = None
    batch_size: int | None = 1
    input_shapes: Any = None
    labels: Any = None
    normalization: Any = None
    max_arena: int | str | None = None
    stream_frames: int | None = None


class BuiltFile(NamedTuple):
    content: bytes
    report: ExportReport  # With no path, and nothing that is measured against the float model.
    graph: FileGraph
    sample: list[np.ndarray]  # The codes of each input, in the run that was checked.


def build(qmodel: QuantizedModel, **keywords: Any) -> BuiltFile:
    """Returns a file that LiteRT has run in agreement with the simulation. Takes `FileOptions`."""
    if not isinstance(qmodel, QuantizedModel):
        raise ExportError(
            f"`export` takes the result of `quantize.prepare`, not a {type(qmodel).__name__}."
        )
    options, program, plan = FileOptions(**keywords), qmodel.program, qmodel.plan
    described = metadata.describe(program, options.labels, options.normalization)
    # Metadata is for MediaPipe Tasks, which takes no int8 inputs or outputs.
    default = "float32" if described and TARGETS[plan.settings.target].runs_mediapipe else None
    input_types = interface.read_types("input_type", options.input_type or default, program.inputs)
    output_types = interface.read_types(
        "output_type", options.output_type or default, program.outputs
    )
    shapes = examples.file_shapes(qmodel, options.batch_size, options.input_shapes)
    fitting.check_budget(options.max_arena, has_signatures=bool(program.signatures))
    _refuse_divergence(qmodel)

    graph, simulators = _assemble(qmodel, shapes)

    converter.splice(graph, plan.settings.target)
    interface.connect(graph, program, input_types, output_types)
    plain = graph.copy()
    legalize.legalize(graph, plan.settings.target)

    content = flatbuffer.encode(graph)
    gaps = [checking.check(content, graph, run, qmodel.examples) for run in simulators]
    values, footprint = simulators[0].values, None
    sample = [x.encode(values[t.name].numpy()) for x, t in zip(graph.inputs, plan.inputs)]
    if final := sequences.rewritten(plain, graph, sample, qmodel, options.stream_frames):
        graph, sample = final
    release = legalize.record_oldest_release(graph, plan.settings.target)
    if not program.signatures:
        target = TARGETS[plan.settings.target]
        graph, footprint = scheduling.schedule(graph, target, options.max_arena, sample)
    content = metadata.encode(graph, program, described)  # With the signatures apart.

    codes = (op.code for subgraph in graph.subgraphs for op in subgraph.operators)
    report = ExportReport(
        path="",
        bytes=len(content),
        ops=dict(collections.Counter(codes).most_common()),
        mismatch=max(worst for worst, _ in gaps),
        output_mismatch=max(mean for _, mean in gaps),
        floats=plan.floats,
        oldest_release=release,
        footprint=footprint,
        scheme=plan.settings.scheme,
        inputs=tuple(map(FilePort.of, graph.inputs)),
        outputs=tuple(map(FilePort.of, graph.outputs)),
        notes=(*(qmodel.examples.notes if qmodel.examples else ()), *plan.notes(), *graph.notes),
    )
    return BuiltFile(content, report, graph, sample)


def rehearse(qmodel: QuantizedModel) -> None:
    """Raises at once what `build` would for the model's ops or shapes, before anyone trains it.

    LiteRT has every form of up to four axes, and samples let `prepare` try the float ops itself.
    """
    plan = qmodel.plan
    has_untried_floats = bool(plan.floats) and qmodel.examples is None
    ops = (op for op in plan.ops if op.kernel not in _STACKING)
    has_many_axes = any(x.rank > 4 for op in ops for x in (*op.tensors, *op.outputs))
    lacks_kernels = TARGETS[plan.settings.target].kernels is not None
    if lacks_kernels or has_many_axes or has_untried_floats:
        try:
            graph, _ = _assemble(qmodel, examples.usual_shapes(qmodel))
            converter.splice(graph, plan.settings.target)
            legalize.legalize(graph, plan.settings.target)
        except ExportError as error:
            raise UnsupportedError(str(error)) from None


def _assemble(qmodel: QuantizedModel, shapes: Sequence[Shape]) -> tuple[FileGraph, list[Simulator]]:
    """Returns the plan's operators, and runs of the simulation to check them against."""
    usual = [
        tuple(size or default for size, default in zip(*pair))
        for pair in zip(shapes, examples.usual_shapes(qmodel))
    ]
    bounds = qmodel.bounds().numpy()
    simulator = _simulate(qmodel, bounds, usual)
    legal = within_limits(qmodel.plan, bounds, simulator.evaluate, _LIMIT_MARGIN)
    if not np.array_equal(legal, bounds):
        simulator = _simulate(qmodel, legal, usual)
    if shapes != usual:
        executor = Executor(qmodel.program, qmodel.plan, qmodel.parameter_values(), legal)
        simulate = functools.partial(_simulate, qmodel, legal)
        graph, unprobed = open_sizes.for_any_size(executor, simulate, simulator, shapes)
        return graph, [simulator, unprobed]
    graph = assembly.assemble(simulator)
    tidying.tidy(graph)
    return graph, [simulator]


def _refuse_divergence(qmodel: QuantizedModel) -> None:
    named = [(v.name, v) for v in qmodel.parameters if "float" in v.dtype]
    for name, value in (*named, ("the ranges", qmodel.bounds())):
        if not np.isfinite(np.asarray(value)).all():
            raise ExportError(
                f"Training diverged: there is NaN or infinity in {name}. "
                "Prepare the model again, and train it with a lower learning rate."
            )


def _simulate(qmodel: QuantizedModel, bounds: np.ndarray, shapes: Sequence[Sizes]) -> Simulator:
    """Returns a simulator that holds every tensor of one run."""
    executor = Executor(qmodel.program, qmodel.plan, qmodel.parameter_values(), bounds)
    causes = []
    for batch in examples.candidates(qmodel, shapes):
        try:
            simulator: Simulator = executor.simulator(batch)
            for op in qmodel.plan.ops:
                simulator.run(op)
            return simulator
        except (tf.errors.InvalidArgumentError, GraphError) as error:
            causes.append(first_line(error))
    raise ExportError(
        f"The model does not run on inputs of the shapes {', '.join(map(str, shapes))}: "
        f"{causes[0]} Give sizes that it takes in `input_shapes`."
    )
