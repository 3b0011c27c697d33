"""Reads and runs a `.tflite` file, whichever tool wrote it."""

from __future__ import annotations

import collections
import math
import os
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from graph_transforms.commands import silenced_stderr
from graph_transforms.files import user_path
from quantize.errors import ModelError
from quantize.litert.operators import FileTensor, Operator
from quantize.litert.signatures import joined

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items()}
_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if code}
_IDENTIFIER = b"TFL3"
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")


def is_tflite(model: Any) -> bool:
    if not isinstance(model, str | os.PathLike):
        return isinstance(model, bytes | bytearray)
    path = user_path(model)
    if path.suffix == ".tflite" or not path.is_file():
        return path.suffix == ".tflite"
    with path.open("rb") as file:
        return file.read(8)[4:] == _IDENTIFIER


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def bits_of(tensor: FileTensor) -> int:
    return int("".join(filter(str.isdigit, tensor.dtype)) or 8)


def is_float(tensor: FileTensor) -> bool:
    return "float" in tensor.dtype or "complex" in tensor.dtype


def weights_of(op: Operator) -> FileTensor | None:
    is_weighted = op.code in _WEIGHTED and op.inputs[1].data is not None
    return op.inputs[1] if is_weighted else None


def weight_bits(weights: FileTensor) -> int:
    """Returns the width that weights use, which may be less than they are stored in."""
    assert weights.data is not None
    if weights.dtype not in ("int8", "int4"):
        return bits_of(weights)
    codes = weights.data.view(np.int8)
    if weights.dtype == "int4":
        codes = np.concatenate([codes >> 4, codes << 4 >> 4])
    return max(2, max(int(codes.max()), -1 - int(codes.min())).bit_length() + 1)


def kernel_of(op: Operator) -> str:
    return "+".join(filter(None, [op.code, op.activation]))


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _listed(vector: Any) -> list[Any]:
    return [] if vector is None else list(vector)


class File:
    """The main graph of a file. A constant's `data` is its bytes as they are stored."""

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        """Takes a path, or a file's content."""
        if isinstance(source, bytes | bytearray):
            self.path, self.content = "<content>", bytes(source)
        elif not isinstance(source, str | os.PathLike):
            raise ModelError(
                f"A {type(source).__name__} is not a .tflite file. Give the path that "
                "`quantize.export` wrote, or the file's content."
            )
        else:
            self.path = os.fspath(source)
            self.content = user_path(source).read_bytes()
        try:
            if self.content[4:8] != _IDENTIFIER:
                raise ValueError("no identifier")
            self.runnable = joined(self.content)  # One call of it runs every signature.
            self._read(schema.ModelT.InitFromPackedBuf(self.runnable, 0))
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise ModelError(
                f"{self.path} is not a .tflite file: it is truncated or of another format. "
                "Export it again."
            ) from error

    def _read(self, model: Any) -> None:
        def operators(graph: Any, tensors: list[FileTensor]) -> list[Operator]:
            return [_operator(model, op, tensors) for op in _listed(graph.operators)]

        every = [[self._tensor(model, t) for t in graph.tensors] for graph in model.subgraphs]
        main, self.tensors = model.subgraphs[0], every[0]
        self.operators = operators(main, self.tensors)
        # The bodies of loops and branches.
        self.nested = [
            op for pair in zip(model.subgraphs[1:], every[1:]) for op in operators(*pair)
        ]
        self.inputs = [self.tensors[i] for i in _listed(main.inputs)]
        self.outputs = [self.tensors[i] for i in _listed(main.outputs)]
        self.numbers = {tensor: i for i, tensor in enumerate(self.tensors)}
        self.open_shapes = {
            tensor: tuple(None if n < 0 else int(n) for n in _listed(table.shapeSignature))
            or tensor.shape
            for tensor, table in zip(self.tensors, main.tensors)
        }
        # What callers know the inputs and outputs by.
        self.names = {tensor: tensor.name for tensor in (*self.inputs, *self.outputs)}
        for signature in [s for s in _listed(model.signatureDefs) if not s.subgraphIndex][:1]:
            for entry in (*_listed(signature.inputs), *_listed(signature.outputs)):
                self.names[self.tensors[entry.tensorIndex]] = _text(entry.name)
        self.producers = {y: op for op in self.operators for y in op.outputs}
        self.readers = collections.defaultdict(list)
        for op in self.operators:
            for x in dict.fromkeys(op.inputs):
                self.readers[x].append(op)

    def _tensor(self, model: Any, table: Any) -> FileTensor:
        shape = tuple(map(int, _listed(table.shape)))
        tensor = FileTensor(_text(table.name), shape, _TYPES[table.type])
        if table.quantization and _listed(table.quantization.scale):
            tensor.scale = np.asarray(table.quantization.scale, np.float32)
            tensor.zero_point = int([*_listed(table.quantization.zeroPoint), 0][0])
        buffer = model.buffers[table.buffer]
        if buffer.offset > 1:  # Stored after the flatbuffer.
            tensor.data = np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        elif buffer.data is not None and len(buffer.data):
            tensor.data = buffer.data
        return tensor

    def takes(self, tensor: FileTensor, shape: Sequence[int]) -> bool:
        """Says whether a tensor has this shape but for axes of size 1, or can be resized to it."""
        allowed = self.open_shapes[tensor]
        is_open = len(shape) == len(allowed) and all(a in (None, n) for a, n in zip(allowed, shape))
        return is_open or squeezed(shape) == squeezed(tensor.shape)

    def before_dequantize(self, tensor: FileTensor) -> FileTensor:
        op = self.producers.get(tensor)
        return op.inputs[0] if op and op.code == "DEQUANTIZE" else tensor

    def float_operators(self) -> list[Operator]:
        """Returns the operators that compute in float. Converting at its ends is not computing."""
        return [
            op
            for op in (*self.operators, *self.nested)
            if op.code not in ("QUANTIZE", "DEQUANTIZE")
            and any(map(is_float, (*op.inputs, *op.outputs)))
        ]

    def peak_bytes(self) -> int:
        """Returns the most bytes of activations that are in use at once."""
        born = dict.fromkeys(self.inputs, 0)
        last = dict(born)
        for i, op in enumerate(self.operators):
            born.update(dict.fromkeys(op.outputs, i))
            last.update(dict.fromkeys((*op.inputs, *op.outputs), i))
        last.update(dict.fromkeys(self.outputs, len(self.operators)))
        changes = np.zeros(len(self.operators) + 2, np.int64)
        for tensor, start in born.items():
            size = math.prod(tensor.shape) * bits_of(tensor) // 8
            changes[start] += size
            changes[last[tensor] + 1] -= size
        return int(changes.cumsum().max())


def _operator(model: Any, table: Any, tensors: Sequence[FileTensor]) -> Operator:
    code = model.operatorCodes[table.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return Operator(
        _text(code.customCode) or _OPERATORS.get(number, f"OPERATOR_{number}"),
        [tensors[i] for i in _listed(table.inputs) if i >= 0],
        [tensors[i] for i in _listed(table.outputs)],
        activation=_ACTIVATIONS.get(getattr(table.builtinOptions, "fusedActivationFunction", 0)),
    )


class Execution:
    """A file in the interpreter: as users run it, or on the built-in kernels with all kept."""

    def __init__(
        self, file: File, shapes: Mapping[FileTensor, Sequence[int]], keep_all: bool = False
    ) -> None:
        self.file = file
        self.seconds: list[float] = []
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            with silenced_stderr():  # XNNPACK announces itself.
                self._interpreter = Interpreter(
                    model_content=file.runnable,
                    num_threads=1,
                    experimental_op_resolver_type=plain if keep_all else OpResolverType.AUTO,
                    experimental_preserve_all_tensors=keep_all,
                )
                for tensor, shape in shapes.items():
                    if tuple(shape) != tensor.shape:
                        self._interpreter.resize_tensor_input(file.numbers[tensor], shape)
                self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> ModelError:
        return ModelError(f"LiteRT cannot run {self.file.path}: {error}")

    def run(self, inputs: Mapping[FileTensor, np.ndarray]) -> None:
        """Runs the file on real values."""
        try:
            for tensor, value in inputs.items():
                self._interpreter.set_tensor(self.file.numbers[tensor], tensor.encode(value))
            start = time.perf_counter()
            self._interpreter.invoke()
            self.seconds.append(time.perf_counter() - start)
        except (RuntimeError, ValueError) as error:
            raise self._refusal(error) from error

    def codes(self, tensor: FileTensor) -> np.ndarray:
        return self._interpreter.get_tensor(self.file.numbers[tensor])
