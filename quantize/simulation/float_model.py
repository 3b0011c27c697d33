"""A program's own graph as a function: the float model, untouched by lowering or any pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from graph_transforms.cpu_kernels import use_portable_kernels
from graph_transforms.graph import Graph
from quantize.ir.program import Program
from quantize.simulation import importing
from quantize.simulation.executor import Batch, input_tensors, output_tensors


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Some of the ops that TensorFlow fuses for oneDNN crash the process, as in BlazeFace."""
    before = tf.config.optimizer.get_experimental_options().get("remapping")
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": before})


class FloatModel:
    """Runs as an `Executor` does, but in one call of TensorFlow, and shows only the outputs."""

    def __init__(self, program: Program, weights: Mapping[str, Any] | None = None) -> None:
        """`weights` replace the source's, by the names of their tensors."""
        self._program = program
        self.state = [state.initial for state in program.states]
        self._weights = [
            tf.convert_to_tensor(weights[v.tensor] if weights else v.value)
            for v in program.variables
        ]
        outputs = output_tensors(program)
        fed = [*input_tensors(program), *(variable.tensor for variable in program.variables)]
        view = Graph(program.graph_def, outputs)
        use_portable_kernels(view)

        def run(values: list[tf.Tensor]) -> list[tf.Tensor]:
            graph = importing.import_view(view, dict(zip(fed, values)))
            return list(map(graph.get_tensor_by_name, outputs))

        specs = [tf.TensorSpec(port.shape, port.dtype) for port in program.inputs]
        specs += [tf.TensorSpec(x.shape, x.dtype) for x in (*self.state, *self._weights)]
        self._run = importing.trace(run, specs)

    def run(self, batch: Batch) -> list[tf.Tensor]:
        """Returns the outputs, and moves the state on."""
        with _unfused():
            outputs = self._run([*map(tf.convert_to_tensor, (*batch, *self.state)), *self._weights])
        count = len(self._program.outputs)
        self.state = outputs[count:]
        return outputs[:count]
