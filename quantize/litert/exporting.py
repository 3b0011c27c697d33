"""`export`: from a simulation to a checked file."""

from __future__ import annotations

import collections
import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.files import PathLike, user_path, write_atomically
from graph_transforms.importing import first_line
from quantize.errors import ExportError
from quantize.ir.graph import FloatNode
from quantize.litert import (
    assembly,
    checking,
    converter,
    dynamic,
    examples,
    flatbuffer,
    interface,
    tidying,
)
from quantize.litert import c_array as c_source
from quantize.litert.examples import Sizes
from quantize.litert.interface import FilePort
from quantize.litert.operators import FileGraph
from quantize.passes.lowering.lower import float_lines
from quantize.passes.scale_limits import within_limits
from quantize.simulation.executor import Executor
from quantize.simulation.model import QuantizedModel
from quantize.simulation.simulator import Simulator

# Enough that rounding in float32 cannot carry a ratio of scales past a kernel's limit.
_LIMIT_MARGIN = 1.01
_SOURCE_SUFFIXES = (".pb", ".keras", ".h5", ".hdf5", ".meta", ".index", ".data-", ".npy", ".npz")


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
    inputs: tuple[FilePort, ...] = ()
    outputs: tuple[FilePort, ...] = ()
    notes: tuple[str, ...] = ()  # What calibration widened to 16 bits, or could not mend.

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {name}" for name, count in self.ops.items())
        kind = f"{len(self.floats)} ops in float" if self.floats else "fully integer"
        lines = [
            f"{self.path}: {self.bytes:,} bytes, {kind}",
            *(f"  input {port}" for port in self.inputs),
            *(f"  output {port}" for port in self.outputs),
            f"  ops: {ops}",
            f"  steps from the simulation: at most {self.mismatch} for one op, "
            f"{self.output_mismatch:.2f} on average at the outputs",
            *(f"  float: {line}" for line in float_lines(self.floats)),
            *(f"  {note}" for note in self.notes),
        ]
        return "\n".join(lines)


def export(
    qmodel: QuantizedModel,
    path: PathLike,
    *,
    input_type: Any = None,
    output_type: Any = None,
    batch_size: int | None = 1,
    input_shapes: Any = None,
    c_array: PathLike | None = None,
) -> ExportReport:
    """Writes the model as a `.tflite` file, once LiteRT has run it and agreed with the simulation.

    A `path` that ends in .c, .cc, .cpp, .h or .hpp gets the file as a C array, as `c_array` does.
    docs/reference.md describes the arguments.
    """
    files = [_writable(given) for given in (path, c_array) if given is not None]
    if len({file.resolve() for file in files}) < len(files):
        raise ExportError(f"c_array is {files[0]}, the model's own path. Give it another.")
    content, report = build(
        qmodel,
        input_type=input_type,
        output_type=output_type,
        batch_size=batch_size,
        input_shapes=input_shapes,
    )
    for file in reversed(files):
        if file is files[0] and file.suffix.lower() not in c_source.SUFFIXES:
            write_atomically(file, content)
        else:
            write_atomically(file, c_source.source(content, file, report.inputs, report.outputs))
    return dataclasses.replace(report, path=os.fspath(path))


def _writable(path: PathLike) -> pathlib.Path:
    file = user_path(path)
    if file.is_dir() or os.fspath(path).endswith(os.sep):
        raise ExportError(
            f"{path} is a folder. Give a file's name, such as {file / 'model.tflite'}."
        )
    if file.exists() and file.suffix.lower().startswith(_SOURCE_SUFFIXES):
        raise ExportError(
            f"{path} holds a model or data, which export would destroy. Give another name, such "
            f"as {file.with_suffix('.tflite')}."
        )
    folder = file.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {folder} does not exist.")
    # A regular file is replaced through its folder; a pipe or a device is written as it is.
    needed = [file] if file.exists() else []
    needed += [folder] if file.is_file() or not needed else []
    if not all(os.access(place, os.W_OK) for place in needed):
        raise ExportError(f"Cannot write {path}: it or its folder is read-only. Give another path.")
    return file


def build(
    qmodel: QuantizedModel,
    *,
    input_type: Any = None,
    output_type: Any = None,
    batch_size: int | None = 1,
    input_shapes: Any = None,
) -> tuple[bytes, ExportReport]:
    """Returns the checked file that `export` would write, and its report with no path."""
    if not isinstance(qmodel, QuantizedModel):
        raise ExportError(
            f"`export` takes the result of `quantize.prepare`, not a {type(qmodel).__name__}."
        )
    program, plan = qmodel.program, qmodel.plan
    input_types = interface.read_types("input_type", input_type, program.inputs)
    output_types = interface.read_types("output_type", output_type, program.outputs)
    shapes = examples.file_shapes(qmodel, batch_size, input_shapes)
    _refuse_divergence(qmodel)
    usual = [
        tuple(size or default for size, default in zip(*pair))
        for pair in zip(shapes, examples.usual_shapes(qmodel))
    ]
    bounds = qmodel.bounds().numpy()
    simulators = [_simulate(qmodel, bounds, usual)]
    legal = within_limits(plan, bounds, simulators[0].evaluate, _LIMIT_MARGIN)
    if not np.array_equal(legal, bounds):
        simulators = [_simulate(qmodel, legal, usual)]
    if shapes == usual:
        graph = assembly.assemble(simulators[0])
        tidying.tidy(graph)
    else:
        graph, unprobed = _for_any_size(qmodel, legal, shapes, usual)
        simulators.append(unprobed)
    converter.splice(graph, plan.settings.target)
    interface.connect(graph, program, input_types, output_types)
    content = flatbuffer.encode(graph)
    gaps = [checking.check(content, graph, simulator) for simulator in simulators]
    codes = (op.code for subgraph in graph.subgraphs for op in subgraph.operators)
    return content, ExportReport(
        path="",
        bytes=len(content),
        ops=dict(collections.Counter(codes).most_common()),
        mismatch=max(worst for worst, _ in gaps),
        output_mismatch=max(mean for _, mean in gaps),
        floats=plan.floats,
        inputs=tuple(map(FilePort.of, graph.inputs)),
        outputs=tuple(map(FilePort.of, graph.outputs)),
        notes=tuple(plan.notes()),
    )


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


def _for_any_size(
    qmodel: QuantizedModel, bounds: np.ndarray, shapes: Sequence[Shape], usual: Sequence[Sizes]
) -> tuple[FileGraph, Simulator]:
    """Returns a graph with open sizes, and a run at a size that played no part in making it."""
    has_batch = qmodel.program.batch_size is None
    failures = []
    for *probes, last in dynamic.probes(shapes, usual, has_batch):
        try:
            graphs = [assembly.assemble(_simulate(qmodel, bounds, probe)) for probe in probes]
            unprobed = _simulate(qmodel, bounds, last)
        except ExportError as error:
            failures.append(error)
            continue
        # Tidying turns on the remainders of an image's sizes, but a batch's has no such effect.
        if has_batch and not any(None in shape[1:] for shape in shapes):
            tidied = [graph.copy() for graph in graphs]
            for graph in tidied:
                tidying.tidy(graph)
            graphs = tidied if dynamic.are_alike(tidied) else graphs
        return dynamic.generalise(graphs, usual), unprobed
    raise ExportError(f"The sizes cannot be left open. {failures[0]}")
