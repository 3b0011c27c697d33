"""Runs a float model and a file on the same samples, with their inputs and outputs paired."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantize.analysis.batch_mixing import mixes_samples
from quantize.analysis.selections import selected_tensors
from quantize.data import Samples
from quantize.errors import DataError, ModelError
from quantize.inspection.tflite import File, squeezed
from quantize.ir.graph import LoweredGraph
from quantize.ir.program import Program
from quantize.litert.operators import FileTensor
from quantize.litert.runtime import Runtime, RuntimeFailure
from quantize.simulation.executor import BATCH_VALUES, MAX_BATCH, Executor
from quantize.simulation.float_model import FloatModel

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: np.ndarray  # The samples' positions. Repeats may follow them, to fill the batch.
    inputs: list[np.ndarray]  # As the graph takes them.
    calls: int  # How many runs of the file that takes.


class Execution:
    """A file in the interpreter: as users run it, or on the built-in kernels with all kept."""

    def __init__(self, file: File, shapes: Mapping[FileTensor, Shape], keep_all: bool) -> None:
        """`shapes` has the inputs, in the order of `run`."""
        self._file, self._shapes = file, shapes
        self._runtime = Runtime(file.runnable, "builtin" if keep_all else "default")
        self.seconds = self._runtime.seconds
        self.state: list[np.ndarray] | None = None  # What the last call passes on to the next.

    def run(
        self, calls: Sequence[Sequence[np.ndarray]], tensors: Sequence[FileTensor]
    ) -> list[list[np.ndarray]]:
        """Runs each call on real values, and returns the tensors' codes after it."""
        numbers, shapes = self._file.numbers, self._shapes.items()
        encoded = [
            {numbers[x]: x.encode(np.reshape(v, shape)) for (x, shape), v in zip(shapes, values)}
            for values in calls
        ]
        with self._naming_the_file():
            return self._runtime.run(encoded, [numbers[tensor] for tensor in tensors])

    def codes(self, tensor: FileTensor) -> np.ndarray:
        with self._naming_the_file():
            return self._runtime.read([self._file.numbers[tensor]])[0]

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except RuntimeFailure as error:
            raise ModelError(f"LiteRT cannot run {self._file.path}: {error}") from None


class PairedRun:
    def __init__(
        self,
        program: Program,
        lowered: LoweredGraph,
        file: File,
        samples: Samples,
        executor: Executor | FloatModel | None = None,
    ) -> None:
        """`executor` is what the file is compared with, if not `lowered` run in float."""
        variables = {variable.tensor: variable.value for variable in program.variables}
        self._runner: Any = executor or Executor(program, lowered, variables)
        self.program, self.lowered, self.file, self.samples = program, lowered, file, samples
        self.input_names = [x.name for x in program.inputs] + [s.name for s in program.states]
        self.inputs = self._pair_inputs()
        first = self.inputs[0]
        is_free = program.batch_size is None and first.shape[:1] and file.open_shapes[first][0]
        # How many samples one run of the file takes.
        self.call_size = first.shape[0] if is_free else program.batch_size or 1
        self.selected = selected_tensors(program.graph_def)
        # The positions of the outputs whose rows come in no fixed order or number.
        self.selections = [i for i, y in enumerate(program.outputs) if y.tensor in self.selected]
        batch = next(self.batches(np.arange(len(samples)), 1))
        given = [*batch.inputs, *(state.initial for state in program.states)]
        self._input_shapes = {x: self._shape(x, v.shape) for x, v in zip(self.inputs, given)}
        # The shape of each of the graph's tensors in one such run.
        self.shapes: dict[str, Shape] = {}
        probe = self.executor()
        if isinstance(probe, FloatModel):
            outputs = probe.run(batch.inputs)
        else:
            outputs = probe.run(
                batch.inputs, lambda t, v: self.shapes.update({t.name: (*v.shape,)})
            )
        results = list(map(np.asarray, [*outputs, *probe.state]))
        self.shapes.update((y.name, x.shape) for y, x in zip(lowered.outputs, results))
        self.outputs = self._pair_outputs(given, results)
        self.selections += [
            i
            for i, y in enumerate(self.outputs[: len(outputs)])
            if i not in self.selections and self._has_size_of_its_own(y)
        ]

    def _has_size_of_its_own(self, output: FileTensor) -> bool:
        """Says whether a size is open for another reason than that the inputs' are."""
        shapes = self.file.open_shapes
        return None in shapes[output] and not any(None in shapes[x] for x in self.inputs)

    def executor(self) -> Any:
        """Returns the one executor, back at its first state: it keeps what it derived."""
        self._runner.state = [state.initial for state in self.program.states]
        return self._runner

    def execution(self, keep_all: bool = False) -> Execution:
        return Execution(self.file, self._input_shapes, keep_all)

    def _by_name(
        self, names: Sequence[str], tensors: Sequence[FileTensor], kind: str
    ) -> list[FileTensor] | None:
        known = {self.file.names[t].removesuffix(":0"): t for t in tensors}
        if len(names) != len(tensors):
            raise ModelError(
                f"{self.file.path} has the {kind} {list(known)}, but the model has {names}. Give "
                f"the model that the file was made from, with the same `{kind}`."
            )
        names = [name.removesuffix(":0") for name in names]
        return [known[name] for name in names] if set(names) == set(known) else None

    def _pair_inputs(self) -> list[FileTensor]:
        """Pairs by name, or else by shape, with those of one shape in the order of their names."""
        file = self.file
        if named := self._by_name(self.input_names, file.inputs, "inputs"):
            return named
        left = sorted(file.inputs, key=lambda t: (len(file.names[t]), file.names[t]))
        paired = []
        for x in self.samples.inputs:
            fits = (t for t in left if squeezed(t.shape[1:]) == squeezed(x.shape[1:]))
            paired.append(next(fits, left[0]))
            left.remove(paired[-1])
        return paired + left

    def _shape(self, tensor: FileTensor, given: Shape) -> Shape:
        allowed = self.file.open_shapes[tensor]
        if self.file.takes(tensor, given):
            return tensor.shape if squeezed(tensor.shape) == squeezed(given) else given
        raise DataError(
            f"The input {self.file.names[tensor]!r} of {self.file.path} has the shape {allowed}, "
            f"but the samples give {given}. Give samples of the file's size, and the model that "
            "the file was made from."
        )

    def _pair_outputs(self, given: list[np.ndarray], wanted: list[np.ndarray]) -> list[FileTensor]:
        """Pairs by name, or else by values: the converter renames and reorders outputs."""
        program, execution = self.program, self.execution()
        names = [*(y.name for y in program.outputs), *(f"{s.name}_next" for s in program.states)]
        named = self._by_name(names, self.file.outputs, "outputs")
        if named and (self.selections or any(map(self._has_size_of_its_own, named))):
            return named
        (codes,) = execution.run([given], self.file.outputs)
        left = {y: y.decode(x) for y, x in zip(self.file.outputs, codes)}
        paired = []
        for i, value in enumerate(wanted):
            gaps = {
                y: np.abs(np.subtract(x.ravel(), value.ravel(), dtype=np.float64)).sum()
                for y, x in left.items()
                if x.size == value.size and (not named or y is named[i])
            }
            if not gaps and i in self.selections:
                alike = (y for y, x in left.items() if x.shape[1:] == value.shape[1:])
                gaps = {y: (left[y].dtype.kind == "f") != (value.dtype.kind == "f") for y in alike}
            if not gaps:
                raise ModelError(
                    f"The model's output {names[i]!r} has the shape {value.shape}, but those of "
                    f"{self.file.path} have {[x.shape for x in left.values()]}. Give the model "
                    "that the file was made from, with the same `outputs`."
                )
            paired.append(min(gaps, key=gaps.__getitem__))
            del left[paired[-1]]
        return paired

    def batches(self, rows: np.ndarray, most_calls: int = MAX_BATCH) -> Iterator[Batch]:
        program, inputs = self.program, self.samples.inputs
        calls = BATCH_VALUES // (self.call_size * sum(x[0].size for x in inputs))
        # TensorFlow is quick enough to take just the file's calls, which no batch can then mislead.
        is_single = (
            isinstance(self._runner, FloatModel)
            or program.batch_size is not None
            or program.states
            or self.selections
            or any(None not in y.shape for y in program.outputs)
            or mixes_samples(self.lowered)
        )
        needed = math.ceil(len(rows) / self.call_size)
        count = math.ceil(needed / (1 if is_single else max(1, min(calls, most_calls))))
        size = self.call_size * math.ceil(needed / count)  # Each new size is derived anew.
        for start in range(0, len(rows), size):
            own = rows[start : start + size]
            calls = math.ceil(len(own) / self.call_size)
            filled = own[0] if program.batch_size == 0 else np.resize(own, calls * self.call_size)
            yield Batch(own, [x[filled] for x in inputs], calls)

    def run_file(
        self, execution: Execution, batch: Batch, tensors: Sequence[FileTensor]
    ) -> list[list[np.ndarray]]:
        """Returns each tensor's codes from each call. A state goes on from the call before."""
        pieces = [np.split(x, batch.calls) if batch.calls > 1 else [x] for x in batch.inputs]
        state = execution.state or [state.initial for state in self.program.states]
        ends = self.outputs[len(self.program.outputs) :]  # With any, a batch is a single call.
        results = execution.run([[*inputs, *state] for inputs in zip(*pieces)], [*ends, *tensors])
        execution.state = [y.decode(codes) for y, codes in zip(ends, results[-1])]
        return list(map(list, zip(*results)))[len(ends) :]

    def joined(self, name: str, parts: Sequence[np.ndarray], whole: Sequence[int]) -> np.ndarray:
        """Joins a tensor's values from each call, along whichever axis counts samples."""
        one = self.shapes[name]
        axis = next((i for i, (a, b) in enumerate(zip(one, whole)) if a != b), 0)
        if sum(part.size for part in parts) != math.prod(whole):
            raise ModelError(
                f"The size of {name!r} depends on the input's values, or it mixes samples, so it "
                "cannot be compared. End the model before it with `outputs`."
            )
        if axis == 0:
            return np.concatenate(parts, axis=None).reshape(whole)
        return np.concatenate([part.reshape(one) for part in parts], axis)
