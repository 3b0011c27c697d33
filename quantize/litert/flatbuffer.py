"""Encodes a file's graph with LiteRT's schema classes."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantize.errors import ExportError
from quantize.kernels import KERNELS
from quantize.litert.operators import ABSENT, FileGraph, FileTensor, Operator

ALIGNMENT = 16
MAX_BYTES = 2**31 - 1
SIGNATURE = "serving_default"
DESCRIPTION = "tf-graph-quantize"
_ENUMS = {
    "padding": schema.Padding,
    "mode": schema.MirrorPadMode,
    "output_type": schema.TensorType,
    "out_type": schema.TensorType,
}


class _Shared:
    """A part of the file that is written once, however many tables point to it."""

    def __init__(self, pack: Callable[[flatbuffers.Builder], int]) -> None:
        self._pack = pack
        self._offset: int | None = None

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self._offset is None:
            self._offset = self._pack(builder)
        return self._offset


class _Aligned:
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self._buffer.data is not None:
            builder.Prep(ALIGNMENT, self._buffer.data.size)
        return self._buffer.Pack(builder)


def _bytes_of(tensor: FileTensor) -> np.ndarray:
    assert tensor.data is not None
    flat = np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8)
    if (bits := {"int4": 4, "int2": 2}.get(tensor.dtype)) is None:
        return flat
    count = 8 // bits
    codes = np.pad(flat & 2**bits - 1, (0, -flat.size % count))
    return np.bitwise_or.reduce([codes[i::count] << i * bits for i in range(count)])


def _blockwise(tensor: FileTensor, numbers: dict[FileTensor, int]) -> Any:
    assert tensor.block_scales is not None
    table, details = schema.QuantizationParametersT(), schema.BlockwiseQuantizationT()
    details.scales, details.zeroPoints = numbers[tensor.block_scales], -1
    details.blockSize = tensor.shape[1] // tensor.block_scales.shape[1]
    table.detailsType, table.details = schema.QuantizationDetails.BlockwiseQuantization, details
    return table


class _Encoder:
    def __init__(self, graphs: list[FileGraph]) -> None:
        self.graphs = graphs
        self.buffers: list[Any] = [schema.BufferT()]
        self.codes: dict[str, Any] = {}
        self._buffer_numbers: dict[bytes, int] = {}
        self._shared: dict[Any, _Shared] = {}

    def _once(self, key: Any, pack: Callable[[flatbuffers.Builder], int]) -> _Shared:
        return self._shared.setdefault(key, _Shared(pack))

    def _vector(self, array: np.ndarray) -> _Shared:
        return self._once((array.dtype, array.tobytes()), lambda b: b.CreateNumpyVector(array))

    def _quantization(self, tensor: FileTensor) -> _Shared:
        """Zero points take 8 bytes a channel and are all alike, so tensors share their vectors."""
        scale = self._vector(tensor.scale.astype(np.float32))
        zero_point = self._vector(np.full(len(tensor.scale), tensor.zero_point, np.int64))

        def pack(builder: flatbuffers.Builder) -> int:
            offsets = scale.Pack(builder), zero_point.Pack(builder)
            schema.QuantizationParametersStart(builder)
            schema.QuantizationParametersAddScale(builder, offsets[0])
            schema.QuantizationParametersAddZeroPoint(builder, offsets[1])
            schema.QuantizationParametersAddQuantizedDimension(builder, tensor.axis)
            return schema.QuantizationParametersEnd(builder)

        return self._once((scale, zero_point, tensor.axis), pack)

    def _buffer(self, tensor: FileTensor) -> int:
        if tensor.data is None:
            return 0
        buffer: Any = schema.BufferT()  # It takes arrays, though it is annotated with lists.
        buffer.data = _bytes_of(tensor)
        digest = hashlib.sha256(buffer.data).digest()
        if self._buffer_numbers.setdefault(digest, len(self.buffers)) == len(self.buffers):
            self.buffers.append(buffer)
        return self._buffer_numbers[digest]

    def metadata(self, name: str, content: bytes) -> Any:
        entry = schema.MetadataT()
        buffer: Any = schema.BufferT()
        buffer.data = np.frombuffer(content, np.uint8)
        entry.name, entry.buffer = name, len(self.buffers)
        self.buffers.append(buffer)
        return entry

    def tensor(self, tensor: FileTensor, name: str) -> Any:
        table = copy.copy(tensor.table) or schema.TensorT()
        table.name, table.buffer = name, self._buffer(tensor)
        if tensor.table:
            return table
        table.shape, table.hasRank = np.array(tensor.shape, np.int32), True
        if tensor.open_axes:
            sizes = [-1 if size is None else size for size in tensor.signature]
            table.shapeSignature = np.array(sizes, np.int32)
        table.type = getattr(schema.TensorType, tensor.dtype.upper())
        table.quantization = self._quantization(tensor) if tensor.is_quantized else None
        return table

    def operator(self, op: Operator, numbers: dict[FileTensor, int]) -> Any:
        code = self.codes.setdefault(op.code, schema.OperatorCodeT())
        if op.tables and op.tables[0].customCode:
            code.builtinCode, code.customCode = schema.BuiltinOperator.CUSTOM, op.code
        else:
            code.builtinCode = getattr(schema.BuiltinOperator, op.code)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = max(code.version, op.version)
        table = copy.deepcopy(op.tables[1]) if op.tables else schema.OperatorT()
        table.opcodeIndex = list(self.codes).index(op.code)
        table.inputs = np.array([-1 if x is ABSENT else numbers[x] for x in op.inputs], np.int32)
        table.outputs = np.array([numbers[y] for y in op.outputs], np.int32)
        for option, callee in op.calls.items():
            setattr(
                table.builtinOptions or table.builtinOptions2, option, self.graphs.index(callee)
            )
        if not op.tables and (name := "Shape" if op.code == "SHAPE" else KERNELS[op.code].options):
            table.builtinOptionsType = getattr(schema.BuiltinOptions, f"{name}Options")
            key = (name, op.activation, op.is_wide, repr(op.attrs))
            table.builtinOptions = self._once(key, _options(op, name).Pack)
        return table

    def subgraph(self, graph: FileGraph) -> Any:
        names, numbers = _unique_names(graph), {x: i for i, x in enumerate(graph.tensors)}
        table = schema.SubGraphT()
        table.name = f"subgraph{place}" if (place := self.graphs.index(graph)) else "main"
        table.tensors = [self.tensor(tensor, names[tensor]) for tensor in numbers]
        for tensor in (x for x in numbers if x.block_scales):
            table.tensors[numbers[tensor]].quantization = _blockwise(tensor, numbers)
        table.operators = [self.operator(op, numbers) for op in graph.operators]
        table.inputs = [numbers[x] for x in graph.inputs]
        table.outputs = [numbers[y] for y in graph.outputs]
        return table


def _options(op: Operator, name: str) -> Any:
    options = getattr(schema, f"{name}OptionsT")()
    for key, value in op.attrs.items():
        field = re.sub("_(.)", lambda match: match[1].upper(), key)
        if hasattr(options, field):
            setattr(options, field, getattr(_ENUMS[key], value.upper()) if key in _ENUMS else value)
    if op.activation:
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, op.activation)
    if hasattr(options, "potScaleInt16") and op.is_wide:
        options.potScaleInt16 = False
    return options


def _unique_names(graph: FileGraph) -> dict[FileTensor, str]:
    names = {tensor: tensor.alias or tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    taken = set(names.values())
    for number, tensor in enumerate(graph.tensors):
        if tensor not in names:
            names[tensor] = f"{tensor.name}@{number}" if tensor.name in taken else tensor.name
            taken.add(names[tensor])
    return names


def _signature(key: str, graph: FileGraph, number: int, table: Any) -> Any:
    def entries(tensors: list[FileTensor], numbers: list[int]) -> list[Any]:
        made = [schema.TensorMapT() for _ in tensors]
        for entry, tensor, index in zip(made, tensors, numbers):
            entry.name, entry.tensorIndex = tensor.name.removeprefix(f"{key}/"), index
        return made

    signature = schema.SignatureDefT()
    signature.signatureKey, signature.subgraphIndex = key, number
    signature.inputs = entries(graph.inputs, table.inputs)
    signature.outputs = entries(graph.outputs, table.outputs)
    return signature


def encode(graph: FileGraph, signatures: Mapping[str, FileGraph] | None = None) -> bytes:
    """With `signatures`, those parts of the graph are written in its place."""
    signatures = signatures or {SIGNATURE: graph}
    called = (callee for part in signatures.values() for callee in part.subgraphs)
    encoder = _Encoder(list(dict.fromkeys([*signatures.values(), *called])))
    model = schema.ModelT()
    model.version, model.description = 3, DESCRIPTION
    model.subgraphs = list(map(encoder.subgraph, encoder.graphs))
    model.metadata = [encoder.metadata(*entry) for entry in graph.metadata.items()] or None
    model.buffers, model.operatorCodes = encoder.buffers, list(encoder.codes.values())
    model.signatureDefs = [
        _signature(key, part, i, model.subgraphs[i])
        for i, (key, part) in enumerate(signatures.items())
    ]
    return pack(model)


def pack(model: Any) -> bytes:
    """Returns the bytes of the schema's model, with its buffers aligned."""
    size = sum(buffer.data.size for buffer in model.buffers if buffer.data is not None)
    size += 1024 * sum(len(subgraph.tensors) for subgraph in model.subgraphs)
    if size > MAX_BYTES:
        raise ExportError("The file would pass the format's limit of 2 GB. Use 4-bit weights.")
    model = copy.copy(model)
    model.buffers = list(map(_Aligned, model.buffers))
    builder = flatbuffers.Builder(size)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])
